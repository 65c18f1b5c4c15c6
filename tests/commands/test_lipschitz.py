import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import numpy_helper
from sklearn.neural_network import MLPRegressor

from seatrial.io.estimators import read_estimator

RANDOM = np.random.default_rng(0)
WEIGHTS = {"W1": RANDOM.normal(size=(8, 3)), "W2": RANDOM.normal(size=(8, 8)), "W3": RANDOM.normal(size=(2, 8))}


@pytest.fixture
def net(tmp_path):
    np.savez(tmp_path / "net.npz", **WEIGHTS)
    (tmp_path / "rows.csv").write_text("id,a,b,c,kind\n1,0.5,1,2,cat\n2,-1,0,3,dog\n")
    return "net.npz", "--activation", "relu"


def test_weights_file_gives_ordered_bounds_and_states_its_assumptions(cli, net):
    run = cli("lipschitz", *net, "--json")
    assert 0 < run.value("lower_bound") <= run.value("upper_bound") < run.value("product_bound")
    assert run.value("product_bound") == pytest.approx(np.prod([np.linalg.norm(each, 2) for each in WEIGHTS.values()]))
    assert '"1" → relu → "2" → relu → "3"' in run.json["warnings"][0]
    assert float(run.json["headline"].split("at most ")[1].split()[0]) >= run.value("upper_bound")
    assert cli("lipschitz", *net, "--json", "--no-refine").value("upper_bound") > run.value("upper_bound")
    squashed = cli("lipschitz", "net.npz", "--json", "--activation", "sigmoid")
    assert squashed.value("upper_bound") == pytest.approx(run.value("upper_bound") / 16, rel=1e-3)


def test_result_does_not_depend_on_jobs(cli, net):
    assert (
        cli("lipschitz", *net, "--json", "--jobs", 1).json["metrics"]
        == cli("lipschitz", *net, "--json").json["metrics"]
    )


def test_saved_certificate_verifies_until_the_bound_or_the_network_changes(cli, net):
    upper = cli("lipschitz", *net, "--out", "out", "--json").value("upper_bound")
    assert cli("lipschitz", *net, "--verify", "out/certificate.json", "--json").value("upper_bound") == upper
    assert cli("lipschitz", "net.npz", "--verify", "out/certificate.json", "--activation", "gelu").status == 2
    stored = json.loads(Path("out/certificate.json").read_text())
    Path("lower.json").write_text(json.dumps(stored | {"bound": upper * 0.999}))
    run = cli("lipschitz", *net, "--verify", "lower.json")
    assert (run.status, "does not prove its bound" in run.err) == (2, True)


def test_the_certificate_records_what_was_stated_and_one_without_it_proves_nothing_alone(cli):
    np.savez("net.npz", **{"dense/kernel": [[0, 10], [0.1, 0]], "dense_1/kernel": [[0.1, 0], [0, 10]]})
    assert cli("lipschitz", "net.npz").status == cli("lipschitz", "net.npz", "--activation", "relu").status == 2
    stated = ("lipschitz", "net.npz", "--activation", "relu", "--json")
    assert cli(*stated, "--no-transposed").value("upper_bound") == pytest.approx(1, rel=1e-3)
    assert cli(*stated, "--transposed", "--out", "out").value("upper_bound") == pytest.approx(100, rel=1e-3)
    stored = json.loads(Path("out/certificate.json").read_text())
    assert stored.pop("stated") == {"activation": ["relu"], "layers": ["dense", "dense_1"], "transposed": True}
    checked = cli("lipschitz", "net.npz", "--verify", "out/certificate.json", "--json")
    assert "as the stated chain of relu layers" in checked.json["headline"]
    Path("released.json").write_text(json.dumps(stored))
    assert "--activation" in cli("lipschitz", "net.npz", "--verify", "released.json").err
    assert cli(*stated, "--transposed", "--verify", "released.json").status == 0


def test_saved_pipeline_is_certified_on_its_own_columns(cli, example):
    table = pd.read_csv("build/test.csv")
    table[table.columns[::-1]].assign(note="x").to_csv("shuffled.csv", index=False)
    words = ["--target", "diagnosis", "--after-scaler", "--radius", 0.5, "--json"]
    run = cli("lipschitz", "build/model.skops", "--data", "shuffled.csv", *words)
    predicted = read_estimator(Path("build/model.skops")).predict(table.drop(columns="diagnosis"))
    radii = pd.DataFrame(run.json["tables"]["radii"]["rows"], columns=run.json["tables"]["radii"]["columns"])
    assert radii["predicted"].tolist() == predicted.tolist()
    assert run.value("accuracy") == (predicted == table["diagnosis"]).mean()
    assert run.value("certified_accuracy") == (radii["correct"] & (radii["radius"] >= 0.5)).mean() > 0.5


def test_external_weights_are_hashed_among_the_inputs(cli):
    def save(scale):
        model = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["": 18]> g (float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, W) }'
        )
        model.graph.initializer.append(numpy_helper.from_array(scale * np.eye(2, dtype="f4"), "W"))
        Path("net.data").unlink(missing_ok=True)
        onnx.save(model, "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)

    runs = []
    for scale in (1, 5):
        save(scale)
        runs.append(cli("lipschitz", "net.onnx", "--json"))
    before, after = (run.json["provenance"]["inputs"] for run in runs)
    assert before["network"] == after["network"]
    assert before["side[0]"] != after["side[0]"]
    assert [run.value("upper_bound") for run in runs] == pytest.approx([1, 5])


@pytest.mark.parametrize("scale", [0.0, 1e-200, 1e200])
def test_extreme_networks_give_strict_json_and_a_report(cli, scale):
    np.savez("net.npz", **{name: scale * each for name, each in WEIGHTS.items()})
    run = cli("lipschitz", "net.npz", "--activation", "relu", "--json", "--out", "out", "--require", "upper_bound <= 1")
    assert (run.status, run.value("upper_bound") is None) == ((1, True) if scale > 1 else (0, False))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_pickle_needs_the_flag(cli):
    Path("model.pkl").write_bytes(
        pickle.dumps(MLPRegressor(hidden_layer_sizes=(2,), max_iter=1).fit(np.eye(3), [1, 2, 3]))
    )
    assert "--allow-pickle" in cli("lipschitz", "model.pkl").err
    assert cli("lipschitz", "model.pkl", "--allow-pickle").status == 0
    assert "own architecture" in cli("lipschitz", "model.pkl", "--allow-pickle", "--activation", "tanh").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--radius 1", "--radius needs --target"),
        ("--no-refine --evaluations 5", "budget of refinement"),
        ("--after-scaler", "does not start with a scaler"),
        ("--data rows.csv --target kind", "4 input columns"),
        ("--data rows.csv --target kind --drop id", 'rows.csv, column "kind": the label "cat" of row 0'),
        ("--data rows.csv --target kind --drop id --classes cat", "has 2 classes"),
    ],
)
def test_bad_usage_is_explained(cli, net, words, message):
    run = cli("lipschitz", *net, *words.split())
    assert (run.status, message in run.err) == (2, True), run.err


def test_demo_certifies_a_trained_classifier(cli):
    run = cli("demo", "lipschitz", "--json")
    assert 1 <= run.value("bound_ratio") < 1.2
    assert 0.1 < run.value("certified_accuracy") < run.value("accuracy")


@pytest.mark.slow
def test_torch_is_not_imported(net, tmp_path):
    code = "import sys, seatrial.cli as c; sys.exit(c.main(['lipschitz', *sys.argv[1:]]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, *net], cwd=tmp_path, capture_output=True).returncode == 0
