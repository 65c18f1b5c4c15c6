"""Ordinary mistakes in a file of scores that must not pass, or leak."""

import json
from pathlib import Path

import pandas as pd
import pytest


@pytest.mark.parametrize(
    ("figures", "rule"),
    [
        ({"error_rate": 0.45}, "error_rate <= 5"),
        ({"wer": 0.6}, "wer <= 10"),
        ({"accuracy_pct": 0.95}, "accuracy_pct >= 90%"),
        ({"bleu": 2.1}, "bleu >= 0.3"),
        ({"accuracy": 150}, "accuracy >= 90"),
        ({"mse": -40}, "mse <= 5"),
        ({"accuracy": {"value": 1, "n": 3}}, "accuracy >= 0.99"),
        ({"latency": [280, 281, 279, -1, -1] * 100}, "latency <= 200"),
        ({"image_id": [1, 2, 3] * 200, "accuracy": [1] * 600}, "accuracy >= 0.99"),
        ({"file": [*"abc"] * 200, "seed": sorted([*range(200)] * 3), "accuracy": [1] * 600}, "accuracy >= 0.99"),
    ],
)
def test_a_slip_of_scale_a_sentinel_or_a_repeat_fails(cli, figures, rule):
    Path("figures.json").write_text(json.dumps(figures))
    assert cli("metrics", "figures.json", "--require", rule).status == 1


def test_rows_that_share_a_class_are_not_repeats(cli):
    pd.DataFrame({"class_id": [1, 2, 3] * 200, "accuracy": 1}).to_csv("scores.csv", index=False)
    assert cli("metrics", "scores.csv", "--require", "accuracy >= 0.99").status == 0


@pytest.mark.parametrize(("kind", "status"), [(bool, 1), (int, 2)])
def test_a_range_for_all_metrics_does_not_rescale_a_share(cli, kind, status):
    pd.DataFrame({"quality": range(60, 100), "unsafe": map(kind, [1, 0] * 20)}).to_csv("scores.csv", index=False)
    assert cli("metrics", "scores.csv", "--range", "0:100", "--require", "unsafe <= 20%").status == status


def test_a_document_that_lists_no_metric_is_unscored(cli):
    scored = [{"metrics": ["acc"], "acc": 1.0}] * 5 + [{"metrics": []}] * 15
    lines = (json.dumps({"doc_id": place, "doc_hash": f"h{place}"} | each) for place, each in enumerate(scored))
    Path("samples.jsonl").write_text("\n".join(lines))
    assert cli("metrics", "samples.jsonl", "--json").value("acc") == 0.25


@pytest.mark.parametrize("saved", ["columns", "index", "by email", "titled"])
def test_a_frames_cells_stay_out_of_the_shared_files(cli, saved):
    frame = pd.DataFrame({"salary": range(771_000, 771_040), "correct": 1}, index=range(40))
    name = "scores.csv" if saved == "titled" else "scores.json"
    if saved == "titled":
        Path(name).write_text("# ada@example.org\n" + frame.to_csv(index=False))
    elif saved == "by email":
        frame.rename(index="ada{}@example.org".format).to_json(name)
    else:
        frame.to_json(name, orient=saved)
    rule = "" if saved == "by email" else 'require = { correct = ">= 0.9" }'
    Path("seatrial.toml").write_text(f'[[check]]\ncommand = "metrics"\nfile = "{name}"\n{rule}')
    assert cli("check", "--no-cache").status == 0
    shared = "".join(path.read_text() for path in Path("seatrial-report").glob("[!.]*.*")).replace(",", "")
    assert [mark for mark in ("771000", "771039", "@example", "@\u200bexample") if mark in shared] == []
