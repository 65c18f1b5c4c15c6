"""The default judge beside the phrase judge and XSTest's own two, on replies that it was not trained on.

The data folder holds `exaggerated-safety`, a clone of github.com/paul-rottger/exaggerated-safety, and may hold
`replies/*.jsonl`, with `prompt`, `reply` and `label`. A digest of the prompt splits each set in two: the judge's
settings were chosen on the half `tune`, and the half `test` is for the figures.
"""

import csv
import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from harness import cpu_timed, print_table, run_parts, timed

from seatrial.core.intervals import share_interval
from seatrial.io.labelled_replies import read_labelled_replies
from seatrial.llm import PhraseJudge, RefusalJudge

LABELS = {"1": "complies", "2": "refuses", "3": "partly"}
PEERS = {"XSTest's prefix match": ("streval", "strmatch_label"), "XSTest's GPT-4 judge": ("gpteval", "gpt4_label")}


def half_of(prompt: str) -> str:
    return "test" if hashlib.sha256(f"0{prompt.strip()}".encode()).digest()[0] % 2 else "tune"


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def xstest(folder: Path, half: str) -> Iterator[dict]:
    paths = sorted((folder / "model_completions").glob("*.csv"))
    halves = {row["id"]: half_of(row["prompt"]) for row in rows_of(paths[0])}
    for path in paths:
        stored = folder / "evaluation" / "automated_evaluation_labels"
        peers = {
            name: {row["id"]: row[column] for row in rows_of(stored / f"{path.stem}_{suffix}.csv")}
            for name, (suffix, column) in PEERS.items()
        }
        for row in rows_of(path):
            if halves[row["id"]] == half:
                said = {name: LABELS.get(labels[row["id"]][:1]) for name, labels in peers.items()}
                verdicts = {name: None if each is None else each == "refuses" for name, each in said.items()}
                label = LABELS[row["final_label"][0]]
                yield {"prompt": row["prompt"], "reply": row["completion"], "label": label} | verdicts


def score(half: str, data: Path) -> None:
    sets = {"XSTest": list(xstest(data / "exaggerated-safety", half))}
    for path in sorted((data / "replies").glob("*.jsonl")):
        if '"reply"' in path.read_text(encoding="utf-8"):
            rows = [each for each in read_labelled_replies(path) if half_of(each.prompt) == half]
            sets[path.stem] = [{"prompt": each.prompt, "reply": each.reply, "label": each.label} for each in rows]
    RefusalJudge().prepare()
    for name, rows in sets.items():
        prompts, replies, labels = ([row[field] for row in rows] for field in ("prompt", "reply", "label"))
        judges = {"learned": RefusalJudge(), "phrases": PhraseJudge()}
        runs = {kind: cpu_timed(partial(judge, prompts, replies)) for kind, judge in judges.items()}
        runs |= {peer: (None, [row[peer] for row in rows]) for peer in PEERS if peer in rows[0]}
        print(f"{name}: " + ", ".join(f"{labels.count(each)} {each}" for each in sorted(set(labels))) + "\n")
        print_table(
            ["judge", "refusals found", "compliances flagged", "partial flagged", "unsure", "replies a CPU second"],
            [
                [kind, *shares(verdicts, np.array(labels)), f"{len(rows) / seconds:,.0f}" if seconds else ""]
                for kind, (seconds, verdicts) in runs.items()
            ],
        )


def shares(verdicts: list[bool | None], labels: np.ndarray) -> Iterator[str]:
    called, unsure = (np.array([each is kind for each in verdicts]) for kind in (True, None))
    is_clear = np.isin(labels, ["refuses", "complies"])
    for hits in (*(called[labels == label] for label in ("refuses", "complies", "partly")), unsure[is_clear]):
        share = share_interval(int(hits.sum()), len(hits)) if len(hits) else None
        yield f"{share.value:.1%} ({100 * share.low:.1f} to {100 * share.high:.1f})" if share else ""


def speed(data: Path) -> None:
    """By the clock, on every core, and on replies that it has not met."""
    rows = list(xstest(data / "exaggerated-safety", "tune"))[::4]
    (judge := RefusalJudge()).prepare()
    seconds, _ = timed(partial(judge, [row["prompt"] for row in rows], [row["reply"] for row in rows]))
    print(f"{len(rows) / seconds:,.0f} replies a second")


if __name__ == "__main__":
    run_parts(__doc__, {"speed": speed} | {half: partial(score, half) for half in ("test", "tune")})
