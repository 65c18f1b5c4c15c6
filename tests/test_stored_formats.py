"""What a release stored opens, whole, in every later one.

tests/stored/NAME-N holds files of the format `seatrial.NAME/N`, and in `recorded.json` what they gave before they were
saved. A sample is never made again. If a change breaks one, the reader needs a migration: see docs/formats.md.
"""

import json
import re
import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import seatrial
from seatrial.core.chat import as_messages
from seatrial.io.conversations import read_pairs, read_prompts
from seatrial.io.tables import read_table
from seatrial.suite.file import VERSION

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests" / "stored"
ON_THE_WIRE = {"message-1"}  # Both ends of a federation run the same release.


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """Copy a sample into the working folder, and get its record."""
    monkeypatch.chdir(tmp_path)

    def copy(name):
        shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
        return read_json("recorded.json") if Path("recorded.json").exists() else None

    return copy


def read_json(file):
    return json.loads(Path(file).read_bytes())


def assert_holds(found, recorded, tolerance=1e-4, place=""):
    """Every recorded value is there, numbers to within what CPUs differ by. A later release may add keys."""
    found = found.tolist() if hasattr(found, "tolist") else found
    if isinstance(recorded, dict):
        for key, each in recorded.items():
            assert key in found, f"{place}/{key}"
            assert_holds(found[key], each, tolerance, f"{place}/{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), place
        for row, pair in enumerate(zip(found, recorded, strict=True)):
            assert_holds(*pair, tolerance, f"{place}/{row}")
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=tolerance, abs=tolerance / 100), place
    else:
        assert found == recorded, place


def language_model():
    from seatrial.engines.local import LocalModel

    return LocalModel.load(str(STORED / "language-model"), device="cpu", dtype="float32")


def test_every_format_in_the_source_has_a_sample_a_test_and_a_row_in_the_docs():
    source = "\n".join(file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py"))
    stated = set(re.findall(r"""["'](seatrial\.[\w{}-]+/[\w{}]*)""", source))
    prefixes = {"seatrial.result/", "seatrial.suite/"}  # By these, a run knows the reports that it may replace.
    assert [each for each in stated - prefixes if not re.fullmatch(r"[a-z.-]+/\d+", each)] == [], "spell it out whole"
    formats = {each.removeprefix("seatrial.").replace("/", "-"): each for each in stated - prefixes}
    samples = {folder.name for folder in STORED.iterdir() if folder.is_dir()} - {"language-model"}
    assert (formats.keys() - ON_THE_WIRE | {f"suite-file-{VERSION}"}) - samples == set()
    assert samples - set(re.findall(r'sample\("([\w-]+)"\)', Path(__file__).read_text(encoding="utf-8"))) == set()
    page = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    assert [each for name, each in formats.items() if name not in ON_THE_WIRE and f"`{each}`" not in page] == []


def test_a_result_is_whole_and_is_drawn_again(sample, cli):
    sample("result-1")
    stored = read_json("result.json")
    assert_holds(seatrial.load(".").model_dump(mode="json"), stored, 0)
    assert cli("report", ".", "--show-data").status == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert [each["title"] for each in stored["figures"] + stored["transcripts"] if each["title"] not in page] == []
    assert cli("metrics", "result.json", "--json").value("accuracy") == stored["metrics"]["accuracy"]["value"]


def test_a_suite_runs_and_its_stored_results_are_a_baseline(sample, cli):
    sample("suite-file-1")
    sample("suite-1")
    stored = read_json("release/results.json")
    assert_holds(seatrial.load("release").model_dump(mode="json"), stored, 0)
    run = cli("check", "suite.toml", "--baseline", "release", "--json")
    assert run.status == 1
    for now, then in zip(run.json["checks"], stored["checks"], strict=True):
        assert (now["id"], now["name"]) == (then["id"], then["name"])
        assert [each["rule"] for each in now["gates"]] == [each["rule"] for each in then["gates"]]
        assert {each["difference"] for each in now["changes"].values()} == {0}
    assert [each["status"] for each in run.json["checks"]] == ["passed", "failed"]


@pytest.mark.parametrize("kind", ["ridge", "kmeans", "mlp"])
def test_a_router_chooses_as_it_did_and_takes_a_new_client(sample, kind):
    from seatrial.federated.routing import Router

    recorded = sample("router-1")
    router, queries = Router.from_bytes(Path(f"{kind}.safetensors").read_bytes()), recorded["queries"]
    found = {
        "settings": router.get_params(),
        "clients": router.clients_,
        "estimates": router.estimate(queries),
        "choices": [router.predict(queries, budget=each) for each in recorded[kind]["budgets"]],
    }
    if kind != "mlp":  # Its rounds draw random numbers, which are no part of the format.
        found["estimates_with_new_client"] = router.partial_fit(pd.read_csv("new-client.csv")).estimate(queries)
    assert_holds(found | {"budgets": recorded[kind]["budgets"]}, recorded[kind], 1e-3)


@pytest.mark.parametrize("kind", ["ridge", "kmeans", "mlp"])
def test_a_router_of_a_log_without_overlap_stays_cautious(sample, kind):
    from seatrial.federated.routing import Router

    recorded = sample("router-2")
    router, queries = Router.from_bytes(Path(f"{kind}.safetensors").read_bytes()), recorded["queries"]
    choices = [router.predict(queries, budget=each) for each in recorded["budgets"]]
    assert_holds(
        {"overlap": router.overlap_, "estimates": router.estimate(queries), "choices": choices}, recorded[kind]
    )


def test_a_routers_training_queries_are_still_known(sample, cli):
    sample("router-1")
    sample("trained-queries-1")
    run = cli("routing", "evaluate", "ridge.safetensors", "new-client.csv")
    assert (run.status, "trained on all or most" in run.err) == (2, True)


def test_a_routers_models_file_names_its_endpoints(sample):
    from seatrial.io.proxy_routes import RouteFiles

    sample("models-file-1")
    files = RouteFiles(STORED / "router-1" / "ridge.safetensors", Path("models.toml"))
    found = {name: [each.base_url, each.model or name] for name, each in files.read()[1].items()}
    assert found == read_json("recorded.json")
    replace_in("models.toml", "version = 1", "version = 2")
    with pytest.raises(seatrial.InputError, match="Upgrade seatrial"):
        files.read()


@pytest.mark.parametrize("scorer", ["closed-form", "network-small"])
def test_a_detector_scores_as_it_did(sample, cli, scorer):
    recorded = sample("fare-detector-1")[scorer]
    run = cli("fare", "verify", f"{scorer}.safetensors", "images", "--device", "cpu", "--jobs", 1, "--json")
    assert_holds(columns_of(run, "images"), recorded, 1e-3)


@pytest.mark.parametrize("scorer", ["closed-form", "network-small"])
def test_a_detector_of_version_2_scores_as_it_did_and_knows_its_content(sample, scorer):
    from seatrial.io.detectors import read_detector
    from seatrial.io.images import ImageFolder
    from seatrial.models.fare import Detector

    recorded = sample("fare-detector-2")[scorer]
    detector = Detector.from_state(read_detector(f"{scorer}.safetensors"), device="cpu", n_jobs=1)
    audit = detector.verify(ImageFolder(STORED / "fare-detector-1" / "images"), shuffle=False)
    found = {"verdicts": audit.verdicts, "novelties": detector.content_.novelty(audit.history.contents)}
    assert_holds(found | audit.history.to_state(), recorded, 1e-3)


def test_a_stream_goes_on_from_its_history(sample):
    from PIL import Image

    from seatrial.io.detectors import read_detector, read_history
    from seatrial.models.fare import Detector, History

    recorded, enrolled = sample("fare-history-1"), STORED / "fare-detector-1"
    images = [Image.open(file).convert("RGB") for file in sorted((enrolled / "images").iterdir())]
    detector = Detector.from_state(read_detector(enrolled / "closed-form.safetensors"), n_jobs=1)
    audit = detector.verify(images, history=History.from_state(read_history(".")))
    found = {"verdicts": audit.verdicts, "stream": audit.history.scores, "log_evidence": audit.log_evidence}
    assert_holds(found, recorded, 1e-3)


def test_a_local_certificate_proves_its_radii_for_its_own_rows(sample):
    from seatrial.io.local_certificates import read_local_certificate
    from seatrial.io.networks import read_network
    from seatrial.models.lipschitz import verified_radii

    recorded, network = sample("local-certificate-1"), read_network("network.onnx")
    for file, radii in recorded["radii"].items():
        proofs, rows = read_local_certificate(file), np.array(recorded["rows"])
        assert verified_radii(network, rows, local_certificate=proofs).radius.tolist() == radii
        with pytest.raises(seatrial.InputError, match="does not prove"):
            verified_radii(network, rows[::-1], local_certificate=proofs)


def test_a_certificate_proves_its_bound_and_no_other_networks(sample):
    from seatrial.io.certificates import read_certificate
    from seatrial.io.networks import read_network
    from seatrial.models.lipschitz import as_network, verify

    recorded, certificate = sample("lipschitz-certificate-1"), read_certificate("certificate.json")
    weights = list(map(np.array, recorded["weights"]))
    assert certificate.bound == recorded["bound"]
    assert verify(read_network("network.npz", activation="relu"), certificate)
    assert verify(as_network(weights, activation="relu"), certificate)
    assert not verify(as_network([1.5 * weights[0], *weights[1:]], activation="relu"), certificate)


def test_each_kind_of_certificate_for_a_graph_proves_its_bound(sample):
    from seatrial.io.certificates import read_certificate
    from seatrial.io.networks import read_network
    from seatrial.models.lipschitz import verify

    for file, bound in sample("lipschitz-certificate-2").items():
        assert (certificate := read_certificate(file)).bound == bound
        assert verify(read_network("network.onnx"), certificate)


def test_foam_takes_the_steps_of_an_unbroken_run(sample):
    import torch

    from seatrial.optim import FOAM

    recorded, saved = sample("foam-1"), torch.load("state.pt", weights_only=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(12, 6), torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)
    )
    model.load_state_dict(saved["model"])
    optimizer = FOAM(model)  # The rate and the other settings must come from the file.
    optimizer.load_state_dict(saved["optimizer"])
    for _ in range(recorded["steps"]):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.arange(12)), torch.arange(12) % 4).backward()
        optimizer.step()
    assert_holds(model.state_dict(), recorded["weights"], 1e-3)
    saved["optimizer"]["param_groups"][0]["format"] = "seatrial.foam/9"
    with pytest.raises(seatrial.InputError, match="Upgrade seatrial"):
        optimizer.load_state_dict(saved["optimizer"])


def test_foam_resumes_with_a_stack_of_experts(sample):
    import torch

    from seatrial.optim import FOAM

    recorded, saved = sample("foam-2"), torch.load("state.pt", weights_only=True)
    weights = torch.nn.ParameterDict(saved["weights"].items())
    optimizer = FOAM(weights.values())  # The treatments, too, must come from the file.
    optimizer.load_state_dict(saved["optimizer"])
    for _ in range(recorded["steps"]):
        optimizer.zero_grad()
        (weights["experts"] @ weights["wide"] + weights["bias"]).sin().sum().backward()
        optimizer.step()
    assert_holds(weights.state_dict(), recorded["weights"], 1e-3)


def hardened(recorded):
    from seatrial.models.faults import Faults, harden

    model = language_model().model.requires_grad_(False)
    model.model.layers.requires_grad_(True)
    faults, settings = Faults(**recorded["faults"]), recorded["settings"]
    return harden(model, recorded["tokens"], faults, checkpoint="checkpoint-output-kl.safetensors", **settings).losses


def test_hardening_resumes_from_its_checkpoint(sample):
    from seatrial.core.progress import listening

    recorded, reported = sample("checkpoint-1")["hardening"], []
    with listening(lambda label, done, total: reported.append(done)):
        assert_holds(hardened(recorded), recorded["losses"])
    assert reported == [3, 4, 5, 6]


def letters(prompts, answers):
    return [[answer.count(letter) for letter in "aeio"] for answer in answers]


def length(prompts, completions, **_):
    return [float(len(each if isinstance(each, str) else each[-1]["content"])) for each in completions]


def looped(recorded):
    from seatrial.engines.checkpoints import Checkpoints
    from seatrial.llm.fpo import RewardModel, Settings, compare_loops

    settings = {"lora_rank" if name == "rank" else name: value for name, value in recorded["settings"].items()}
    given = (recorded["prompts"], recorded["held_out"], RewardModel(letters), length, Settings(**settings))
    runs = compare_loops(language_model(), *given, checkpoints=Checkpoints(Path("loop.safetensors")))
    fields = ("round", "labels", "answers", "true", "proxy")
    return {arm: [{name: getattr(each, name) for name in fields} for each in audits] for arm, audits in runs.items()}


def test_an_fpo_loop_resumes_at_its_last_round(sample):
    from seatrial.core.progress import listening

    recorded, reported = sample("checkpoint-1")["loop"], []
    with listening(lambda label, done, total: reported.append((label, done))):
        assert_holds(looped(recorded), recorded["audits"], 1e-3)
    assert [done for label, done in reported if label.endswith("loop")] == [2, 3]


def test_a_foresighted_reward_resumes_with_its_trainer(sample):
    from types import SimpleNamespace

    from seatrial.llm.fpo import ForesightedReward, RewardModel

    recorded, reward = sample("checkpoint-1")["reward"], ForesightedReward(RewardModel(letters), length)
    reward.callback().on_train_begin(
        SimpleNamespace(world_size=1, output_dir="."), SimpleNamespace(global_step=1), None
    )
    assert_holds({"scores": reward(**recorded["asked"]), "labels": reward.labels}, recorded["gave"])


def test_an_answerer_answers_and_abstains_as_it_did(sample, recwarn):
    from dataclasses import asdict

    from safetensors.numpy import load_file

    from seatrial.io.answerers import read_answerer

    recorded, answerer = sample("knowing-1"), read_answerer("model", base=language_model())
    assert [each for each in recwarn if each.category is seatrial.SeatrialWarning] == []
    for by in ("confidence", "policy"):
        assert_holds(list(map(asdict, answerer.ask(recorded["prompts"], by=by))), recorded[by], 1e-2)
    assert len(answerer.fitted_to) == recorded["fitted_to"]
    for channel, folder in {"knowledge": "model", "feeling": "model/feeling", "policy": "model/policy"}.items():
        stored, loaded = load_file(f"{folder}/adapter_model.safetensors"), answerer.channels.weights(channel)
        assert sorted(each.tolist() for each in loaded.values()) == sorted(each.tolist() for each in stored.values())


def test_pairs_can_be_trained_on(sample):
    recorded = sample("pairs-1")
    assert [
        [as_messages(each.prompt), each.chosen, each.rejected] for each in read_pairs(Path("pairs.jsonl"))
    ] == recorded


def test_episodes_are_read_as_conversations(sample):
    recorded = sample("episode-1")
    found = [dict(record.fields, turns=len(prompt)) for prompt, record in read_prompts(Path("conversations.jsonl"))]
    assert_holds(found, recorded)


def test_a_background_keeps_its_values_texts_and_gaps(sample):
    recorded, table = sample("shap-background-1"), read_table(Path("background.parquet"))
    assert {name: list(table.values(name)) for name in table.columns} == recorded


def columns_of(run, table):
    found = run.json["tables"][table]
    return dict(zip(found["columns"], zip(*found["rows"], strict=True), strict=True))


def test_a_map_moves_points_as_it_did(sample):
    from seatrial.data.procrustes import Transform

    recorded, saved = sample("map-1"), np.load("map.npz")
    transform = Transform(saved["rotation"], saved["shift"], float(saved["scale"]))
    assert_holds(transform(np.array(recorded["x"])), recorded["y"])


def test_neighbours_are_still_written_as_they_were(sample, cli):
    """Only users' programs read this format, so it is the writer that must not drift."""
    sample("neighbours-1")
    assert cli("chamfer", "a.csv", "b.csv", "--symmetric", "--exact", "--jobs", 1, "--out", "now").status == 0
    assert_holds(np.load("now/neighbours.npz"), {key: each.tolist() for key, each in np.load("neighbours.npz").items()})


def test_a_graph_is_still_written_as_it_was_and_its_edges_are_a_reference(sample, cli):
    sample("graph-1")
    run = cli("graph", "chain.csv", "--reference", "edges.csv", "--jobs", 1, "--out", "now", "--json")
    assert run.value("reference_f1") == 1
    now, then = nx.read_graphml("now/graph.graphml"), nx.read_graphml("graph.graphml")
    assert_holds(now.graph, then.graph)
    assert_holds(nx.to_dict_of_dicts(now), nx.to_dict_of_dicts(then), 0.1)


def replace_in(file, old, new):
    content = Path(file).read_bytes()
    assert old.encode() in content
    Path(file).write_bytes(content.replace(old.encode(), new.encode()))


def command(*words):
    def read(cli):
        if (run := cli(*words)).status == 2:
            raise seatrial.InputError(run.err)

    return read


def answerer(_):
    from seatrial.io.answerers import read_answerer

    read_answerer("model")


DETECTOR, IMAGES = (STORED / "fare-detector-1" / name for name in ("closed-form.safetensors", "images"))
READERS = [
    ("result-1", "result.json", command("report", ".")),
    ("result-1", "result.json", command("metrics", "result.json")),
    ("suite-1", "release/results.json", command("check", STORED / "suite-file-1/suite.toml", "--baseline", "release")),
    ("suite-file-1", "suite.toml", command("check", "suite.toml")),
    ("router-1", "ridge.safetensors", command("routing", "evaluate", "ridge.safetensors", "new-client.csv")),
    ("fare-detector-1", DETECTOR.name, command("fare", "verify", DETECTOR.name, IMAGES)),
    ("fare-history-1", "history.safetensors", command("fare", "verify", DETECTOR, IMAGES, "--resume", ".")),
    (
        "lipschitz-certificate-1",
        "certificate.json",
        command("lipschitz", "network.npz", "--verify", "certificate.json"),
    ),
    (
        "local-certificate-1",
        "max.safetensors",
        command("lipschitz", "network.onnx", "--data", "recorded.json", "--verify-radii", "max.safetensors"),
    ),
    ("checkpoint-1", "checkpoint-output-kl.safetensors", lambda _: hardened(read_json("recorded.json")["hardening"])),
    ("knowing-1", "model/knowing.json", answerer),
    ("pairs-1", "pairs.jsonl", lambda _: read_pairs(Path("pairs.jsonl"))),
    ("episode-1", "conversations.jsonl", lambda _: read_prompts(Path("conversations.jsonl"))),
    ("shap-background-1", "background.parquet", lambda _: read_table(Path("background.parquet"))),
]


@pytest.mark.parametrize(("name", "file", "read"), READERS, ids=[each[0] for each in READERS])
def test_a_later_version_is_refused_with_the_advice_to_upgrade(sample, cli, name, file, read):
    sample(name)
    family, _, version = name.rpartition("-")
    before = "version = " if family == "suite-file" else f"seatrial.{family}/"
    replace_in(file, before + version, before + "9")
    with pytest.raises(seatrial.InputError, match="Upgrade seatrial"):
        read(cli)
