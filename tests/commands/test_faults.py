import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from seatrial.datasets import make_language_model
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.tiny import byte_tokenizer
from seatrial.models.faults import Damage, Faults

TEXT = "".join(f"the {number} quick brown foxes jump over the lazy dog.\n" for number in range(99))
MEASURE = ("faults", "measure", "model", "--text", "text.txt", "--windows", 12, "--site-windows", 4, "--json")
HARDEN = ("faults", "harden", *MEASURE[2:], "--steps", 3, "--batch-size", 4, "--rate", 0.1)


@pytest.fixture(scope="module")
def trained():
    return make_language_model(TEXT, steps=60, batch_size=4, layers=1, width=32)[0]


@pytest.fixture(autouse=True)
def _inputs(trained, tmp_path):
    save_language_model(trained, byte_tokenizer(), tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT)


def column(run, table, name):
    found = run.json["tables"][table]
    return [row[found["columns"].index(name)] for row in found["rows"]]


def test_measure_reports_by_site_and_rate_whatever_the_batch_size_and_jobs(cli):
    run = cli(*MEASURE, "--rate", 0.2, "--out", "out")
    again = cli(*MEASURE, "--rate", 0.2, "--batch-size", 1, "--jobs", 1)
    assert run.value("degradation") == pytest.approx(again.value("degradation"), abs=1e-6)
    assert run.value("degradation") == pytest.approx(math.expm1(run.value("loss_increase")))
    assert run.json["metrics"]["degradation"]["low"] > 0
    assert column(run, "rates", "rate") == [0.001, 0.005, 0.02, 0.2]
    assert column(run, "sites", "kl") == sorted(column(run, "sites", "kl"), reverse=True)
    assert len(column(run, "sites", "site")) == 4
    assert Path("out/report.html").exists()


def test_hardening_is_advised_only_where_it_can_reach_the_tolerance(cli):
    words = (*MEASURE, "--rate", 0.2, "--sweep", 0.2)
    degradation = cli(*words).value("degradation")
    near, far = (cli(*words, "--tolerance", degradation / fold).json["remedy"] for fold in (1.3, 10))
    assert ("faults harden" in near, "faults harden" in far, "--checksums recompute" in far) == (True, False, True)


def test_recomputing_is_not_advised_where_it_is_on_already(cli):
    exact = cli(*MEASURE, "--rate", 0.2, "--checksums", "recompute")
    assert exact.value("degradation") < 1e-6 < 0.01 < exact.json["metrics"]["degradation"]["high"]
    assert "Raise `--windows`" in exact.json["remedy"]
    unseen = Damage(Faults(), *np.array([[1.0, 1.0], [1.2, 1.3], [0.1, 0.1]]), 999, 99, 0, 0, True, is_recomputed=True)
    assert "recompute" not in unseen.report().remedy


def test_a_rejected_model_is_advised_only_what_its_objective_can_change(cli):
    wrecking = (*HARDEN, "--learning-rate", 3, "--out", "out", "--objective")
    default, distilled = (cli(*wrecking, objective).json for objective in ("output-kl", "distill"))
    assert ["distill" in default["remedy"], "--weight" in default["remedy"]] == [True, True]
    assert ["distill" in distilled["remedy"], "--weight" in str([distilled["remedy"], distilled["warnings"]])] == [0, 0]


def test_nan_fails_the_threshold_and_checksums_pass_it(cli):
    flips = (*MEASURE, "--kind", "bitflip", "--rate", 0.8, "--require", "degradation < 0.01")
    bare, checked = cli(*flips, "--out", "out"), cli(*flips, "--checksums", "recompute", "--dtype", "bfloat16")
    assert (bare.status, bare.value("degradation")) == (1, None)
    assert bare.value("nonfinite_share") > 0
    assert "--checksums" in bare.json["remedy"]
    assert (checked.status, checked.value("false_alarms")) == (0, 0)


def test_a_rate_too_low_to_meet_a_fault_passes_no_threshold(cli):
    run = cli(*MEASURE, "--rate", 1e-9, "--require", "degradation < 0.01")
    assert run.status == 1
    assert "raise `windows`" in run.json["metrics"]["degradation"]["reason"]


def test_a_rate_of_zero_passes_no_threshold(cli):
    run = cli(*MEASURE, "--rate", 0, "--require", "degradation <= 0.01")
    assert (run.status, run.value("degradation"), run.value("nonfinite_share")) == (1, None, None)


def test_a_few_harmless_flips_do_not_rule_out_a_fatal_one(cli):
    flips = (*MEASURE, "--kind", "bitflip", "--rate", 0.01, "--draws", 8, "--require", "degradation <= 100")
    bare, checked = cli(*flips), cli(*flips, "--checksums", "strip")
    assert (bare.status, bare.value("nonfinite_share"), checked.status) == (1, 0, 0)
    assert bare.value("degradation") < 100
    assert "no upper end" in " ".join(bare.json["warnings"])


def test_a_few_failed_tiles_pass_no_threshold(cli):
    words = (*MEASURE, "--rate", 0.01, "--require", "degradation <= 100")
    few, many = cli(*words), cli(*words, "--draws", 8)
    assert 0 < few.value("failed_tiles") < 30 <= many.value("failed_tiles")
    assert (few.status, many.status) == (1, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_hardened_model_loads_and_measures_as_reported(cli, dtype):
    Path("held.txt").write_text(TEXT.replace("dog", "fox"))
    extras = ("--compare", "plain", "--probe", "--dtype", dtype, "--precision", dtype, "--keep-worse")
    run = cli(*HARDEN, "--held-out", "held.txt", *extras, "--out", "out")
    assert sorted(column(run, "objectives", "objective")) == ["before", "output-kl", "plain"]
    assert column(run, "objectives", "faulty_perplexity") == sorted(column(run, "objectives", "faulty_perplexity"))
    assert len(column(run, "probe", "cosine")) == 3
    assert not list(Path("out").glob("checkpoint*"))
    assert AutoModelForCausalLM.from_pretrained(Path("out/model").absolute()).dtype == getattr(torch, dtype)
    assert AutoTokenizer.from_pretrained("out/model")("ab")["input_ids"] == [97, 98]
    for model, metric in ((["out/model"], "degradation"), (["model", "--dtype", dtype], "degradation_before")):
        same = ("--text", "held.txt", "--rate", 0.1, "--windows", 12, "--batch-size", 4, "--json")
        assert cli("faults", "measure", *model, *same).value("degradation") == pytest.approx(
            run.value(metric), abs=1e-6
        )


def test_a_wrecked_model_is_not_saved_replaces_nothing_and_is_not_resumed(cli):
    assert cli(*HARDEN, "--learning-rate", 1e-4, "--out", "out").status == 0
    earlier = Path("out/model/model.safetensors").read_bytes()
    wrecking = (*HARDEN, "--learning-rate", 0.3, "--out", "out")
    run = cli(*wrecking, "--require", "degradation < 100")
    assert (run.status, run.json["artifacts"]) == (1, {})
    assert run.json["rejected"].startswith("its clean perplexity rose")
    assert "No model was saved, because its clean" in Path("out/report.html").read_text()
    said = " ".join(run.json["warnings"])
    assert all(part in said for part in ("flatters the degradation", "an earlier run's"))
    assert Path("out/model/model.safetensors").read_bytes() == earlier
    assert not list(Path("out").glob("checkpoint*"))
    assert cli(*wrecking, "--keep-worse").status == 0
    assert Path("out/model/model.safetensors").read_bytes() != earlier
    assert not list(Path("out").glob("*kept*"))


def test_training_that_changes_nothing_is_an_error(cli):
    run = cli(*HARDEN, "--learning-rate", 1e-60, "--out", "out")
    assert (run.status, "changed no weight" in run.err) == (2, True)
    assert not [*Path("out").glob("checkpoint*"), *Path("out").glob("model")]


def test_no_budget_is_given_below_the_measured_rates(cli):
    budget = cli(*MEASURE, "--rate", 0.2, "--sweep", 0.1, "--tolerance", 1e-4).json["metrics"]["fault_budget"]
    assert (budget["value"], "even at 0.1" in budget["reason"]) == (None, True)


def test_a_model_that_faults_reach_only_in_part_gets_no_figure_of_its_own(cli):
    config = AutoConfig.for_model("mamba", vocab_size=300, hidden_size=16, num_hidden_layers=1)
    save_language_model(AutoModelForCausalLM.from_config(config), byte_tokenizer(), Path("model"))
    whole, part = cli(*MEASURE, "--context", 8), cli(*MEASURE, "--context", 8, "--site", "*.out_proj")
    assert (whole.status, "dt_proj" in whole.err, "--site" in whole.err) == (2, True, True)
    assert "at the chosen sites" in part.json["headline"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (HARDEN, "--out"),
        ((*HARDEN, "--out", "."), "is an input"),
        ((*HARDEN[:-1], 0, "--out", "out"), "nothing to harden against"),
        ((*MEASURE, "--site", "*conv*"), "matches no matrix product"),
        ((*MEASURE, "--context", 64), "over the model's 32 positions"),
        ((*MEASURE[:4], "short.txt"), "short.txt has 5 tokens"),
    ],
)
def test_bad_input_is_explained(cli, words, message):
    Path("short.txt").write_text("short")
    run = cli(*words)
    assert run.status == 2
    assert message in run.err


@pytest.mark.slow
def test_the_demo_cuts_the_degradation(cli):
    run = cli("demo", "faults", "--json")
    assert run.json["metrics"]["degradation"]["high"] < run.value("degradation_before")
    assert run.json["metrics"]["faulty_change"]["high"] < 0
    assert column(run, "objectives", "objective")[0] == "output-kl"
