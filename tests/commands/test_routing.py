import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seatrial.datasets.federated import TOPICS, team_log
from seatrial.federated.routing import Router

LOGS = ("engineering.csv", "research.csv", "support.csv")
QUICK = ("--kind", "kmeans", "--no-comparisons", "--json")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    """Where a federation on one machine keeps its secret."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture
def files(cli):
    rng, teams = np.random.default_rng(0), [Path(name).stem for name in LOGS]
    for team in teams:
        team_log(team, 150, rng).drop(columns="client").to_csv(f"{team}.csv", index=False)
    pd.concat([team_log(team, 40, rng, every_model=True) for team in teams]).to_csv("test.csv", index=False)


def stored(folder):
    return Router.from_bytes(Path(folder, "router.safetensors").read_bytes())


def test_demo_gains_from_reading_and_from_joining(cli):
    run = cli("demo", "routing", "--json")
    metrics, tables = run.json["metrics"], run.json["tables"]
    assert metrics["gain_over_blind"]["low"] > 0.05
    assert metrics["federation_gain"]["low"] > 0.05
    for name in ("federation_gain", "log_cost_auc", "local_auc", "pooled_auc"):
        assert metrics[name]["low"] < run.value(name) < metrics[name]["high"]
    assert run.value("federation_gain") == pytest.approx(run.value("frontier_auc") - run.value("local_auc"))
    assert run.value("overlap") == 1
    assert run.value("pooled_auc") == pytest.approx(run.value("frontier_auc"), abs=0.02)
    assert run.value("bytes_up") == sum(row[2] for row in tables["clients"]["rows"])
    assert tables["learning"]["rows"][0][2] > tables["learning"]["rows"][-1][2]


def test_evaluate_repeats_trains_figures_whatever_the_jobs(cli, files):
    trained = cli("routing", "train", *LOGS, "--test", "test.csv", "--budget", 1, "--out", "r", "--jobs", 1, *QUICK)
    again = cli("routing", "train", *LOGS, "--test", "test.csv", "--budget", 1, "--out", "r", "--jobs", 2, *QUICK)
    evaluated = cli("routing", "evaluate", "r", "test.csv", "--budget", 1, "--json")
    for name in evaluated.json["metrics"]:
        assert trained.value(name) == pytest.approx(evaluated.value(name)) == pytest.approx(again.value(name))
    assert evaluated.json["warnings"] == []


def test_an_untested_router_is_kept_but_passes_no_gate_and_grows_by_a_base(cli, files):
    run = cli("routing", "train", *LOGS[:2], "--out", "r", "--require", "frontier_auc >= 0", *QUICK)
    assert (run.status, run.value("frontier_auc")) == (1, None)
    grown = cli("routing", "train", LOGS[2], "--base", "r", "--out", "grown", "--test", "test.csv", "--json")
    assert (grown.status, run.value("parties"), grown.value("parties")) == (0, 2, 3)
    assert (stored("grown").kind, stored("grown").clients_) == ("kmeans", ["engineering", "research", "support"])
    assert "cannot change" in cli("routing", "train", LOGS[2], "--base", "r", "--kind", "mlp", "--out", "x").err


def test_a_log_that_may_have_grown_is_added_only_if_its_records_are_said_to_be_new(cli, files):
    cli("routing", "train", *LOGS[:2], "--out", "r", *QUICK)
    team_log("research", 50, np.random.default_rng(5)).to_csv(LOGS[1], index=False)
    words = ("routing", "train", LOGS[1], "--base", "r", "--out", "grown", "--json")
    assert "--new-records" in cli(*words).err
    assert [row[1] for row in cli(*words, "--new-records").json["tables"]["clients"]["rows"]] == [150, 200]


def test_a_lack_of_overlap_is_reported_and_can_be_gated(cli):
    log = team_log("engineering", 300, np.random.default_rng(0), every_model=True)
    code = log["query"].str.contains("|".join(TOPICS["code"].split()))
    log[log["model"] == np.where(code, "large", "tiny")].to_csv("rule.csv", index=False)
    run = cli("routing", "train", "rule.csv", "--out", "r", "--require", "overlap >= 0.9", "--json")
    assert run.status == 1
    assert run.value("overlap") == pytest.approx(1 - code.mean(), abs=0.03)
    assert "lack overlap" in run.json["warnings"][0]
    assert "random few hundred" in run.json["remedy"]


def test_a_complete_log_is_split_by_query_and_testing_on_it_again_is_refused(cli, files):
    run = cli("routing", "train", "test.csv", "--out", "r", *QUICK)
    assert run.json["metrics"]["frontier_auc"]["n"] == 30
    assert [row[1] for row in run.json["tables"]["models"]["rows"]] == [90] * 5
    again = cli("routing", "evaluate", "r", "test.csv")
    assert (again.status, "flatter" in again.err) == (2, True)
    simulated = cli("routing", "train", "test.csv", "--simulate", 2, "--out", "s", *QUICK)
    assert sum(row[1] for row in simulated.json["tables"]["models"]["rows"]) <= 90
    leaking = cli("routing", "train", *LOGS, "test.csv", "--test", "test.csv", "--out", "l", *QUICK)
    assert sum(row[1] for row in leaking.json["tables"]["models"]["rows"]) == 450


def test_a_budget_that_cannot_be_met_fails_its_gate_and_keeps_the_router(cli, files):
    gate = ("--budget", 0.001, "--require", "budget_cost <= 5")
    run = cli("routing", "train", *LOGS, "--test", "test.csv", "--out", "r", *gate, *QUICK)
    assert run.status == 1
    assert "too low" in run.json["metrics"]["budget_cost"]["reason"]
    assert len(stored("r").models_) == 5


def test_own_vectors_as_lists_or_as_their_text(cli, files):
    log = pd.read_csv("test.csv")
    log["e"] = [[float(word in query) for word in ("python", "solve", "court")] for query in log["query"]]
    log.to_parquet("v.parquet")
    log.to_csv("v.csv", index=False)
    areas = [cli("routing", "train", name, "--vectors", "e", "--out", "r", *QUICK) for name in ("v.csv", "v.parquet")]
    assert areas[0].value("frontier_auc") == areas[1].value("frontier_auc")
    assert "--vectors" in cli("routing", "evaluate", "r", "v.csv").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("train", LOGS[0]), "would be lost"),
        (("train", "--out", "r"), "LOG is required"),
        (("train", LOGS[0], LOGS[0], "--out", "r"), "given twice"),
        (("train", "bad.csv", "--out", "r"), r'bad.csv, row 1 \(line 3\), column "quality".*found 85'),
        (("train", "twins.csv", "--out", "r"), "twins.csv.*differ only in letter case"),
        (("train", LOGS[0], "--exclude", "codr", "--out", "r"), 'Did you mean "coder"'),
        (("train", LOGS[0], "--test", LOGS[1], "--out", "r"), "research.csv has no record of"),
        (("train", "test.csv", "--test", "test.csv", "--out", "r"), "also a test query"),
        (("train", LOGS[0], "--vectors", "query", "--out", "r"), "expected a list of finite numbers"),
        (("evaluate", ".", "test.csv"), "holds no router.safetensors"),
        (("evaluate", "test.csv", "test.csv"), "not a router"),
        (("serve", "."), "where the models are"),
        (("serve", ".", "--base-url", "http://me:word@127.0.0.1/v1"), "holds a password"),
    ],
)
def test_bad_input_names_its_cause(cli, files, words, message):
    Path("bad.csv").write_text("query,model,quality,cost\na,m,1,1\nb,m,85,1\n")
    Path("twins.csv").write_text("query,model,quality,cost\na,m,1,1\nb,M,1,1\n")
    run = cli("routing", *words)
    assert run.status == 2
    assert re.search(message, run.err), run.err


@pytest.mark.slow
def test_the_default_router_needs_no_torch_and_opens_no_socket(files):
    script = (
        "import sys\nfrom seatrial.cli import main\n"
        "def refuse(event, _):\n    assert event not in ('socket.connect', 'socket.getaddrinfo')\n"
        "sys.addaudithook(refuse)\n"
        "assert main(['routing', 'train', 'test.csv', '--out', 'r']) == 0\n"
        "assert not {'torch', 'transformers', 'flwr', 'httpx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.slow
def test_a_sentence_encoder_is_stored_by_its_folder_and_checked(cli, files):
    import torch
    from transformers import BertConfig, BertModel

    from seatrial.engines.tiny import byte_tokenizer

    def write_encoder(seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        BertModel(BertConfig(vocab_size=300, **sizes)).save_pretrained(f"encoder-{seed}")
        byte_tokenizer().save_pretrained(f"encoder-{seed}")
        return f"encoder-{seed}"

    trained = cli("routing", "train", *LOGS, "--test", "test.csv", "--encoder", write_encoder(0), "--out", "r", *QUICK)
    assert cli("routing", "evaluate", "r", "test.csv", "--json").value("frontier_auc") == trained.value("frontier_auc")
    assert "does not give the vectors" in cli("routing", "evaluate", "r", "test.csv", "--encoder", write_encoder(1)).err


def started(*words):
    return subprocess.Popen(
        [sys.executable, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


# A party that is killed as it is asked to train.
DYING = (
    "import os, sys\nfrom seatrial.cli import main\nfrom seatrial.federated.routing.party import Party\n"
    "Party.sums = lambda *_: os._exit(9)\nmain(sys.argv[1:])"
)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dies"), [("ridge", False), ("kmeans", True), ("mlp", False)])
def test_real_flower_processes_give_the_in_process_router(cli, files, kind, dies):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings, seatrial = ("--kind", kind, "--rounds", 3, "--json"), ("-m", "seatrial")
    server = ("--listen", port, "--parties", 2 + dies, "--allow-lost-parties")
    processes = [started(*seatrial, "routing", "train", *server, "--out", "far", *settings)]
    for log in LOGS[: 2 + dies]:
        program = ("-c", DYING) if log == LOGS[2] else seatrial
        processes.append(
            started(
                *program, "routing", "join", log, "--server", port, "--test", "test.csv", "--out", log[:3], "--json"
            )
        )
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes[:3]] == [0] * 3, outputs
    server, party = (json.loads(out) for out, _ in outputs[:2])
    assert party["metrics"]["federation_gain"]["value"] is not None
    queries = pd.read_csv("test.csv")["query"][::5]
    assert np.array_equal(stored("eng").estimate(queries), stored("far").estimate(queries))
    assert stored("far").clients_ == ["engineering", "research"]
    if dies:
        assert any('"support" was lost' in warning for warning in server["warnings"])
    else:
        here = cli("routing", "train", *LOGS[:2], "--out", "here", *settings)
        assert np.allclose(stored("far").estimate(queries), stored("here").estimate(queries), rtol=1e-5, atol=0)
        assert server["metrics"]["bytes_up"]["value"] == here.value("bytes_up")


def test_training_queries_are_known_in_any_file_and_after_a_later_log(cli, files):
    log = pd.read_csv("test.csv").drop(columns="client")
    queries = np.random.default_rng(0).permutation(log["query"].unique())
    old, new = (log[log["query"].isin(part)] for part in (queries[:40], queries[40:]))
    old.to_csv("old.csv", index=False)
    assert cli("routing", "train", "old.csv", "--held-out-share", 0, "--out", "first", *QUICK).status == 0
    assert cli("routing", "train", "support.csv", "--base", "first", "--out", "r", *QUICK).status == 0
    old[::-1].assign(query=old["query"] + " ").to_parquet("resaved.parquet")
    again = cli("routing", "evaluate", "r", "resaved.parquet")
    assert (again.status, "flatter" in again.err) == (2, True)
    new.to_csv("new.csv", index=False)
    grown, alone = (cli("routing", "evaluate", "r", name, "--json") for name in ("test.csv", "new.csv"))
    assert grown.json["metrics"] == alone.json["metrics"]
    assert any("trained on them" in each for each in grown.json["warnings"])
