from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn import datasets
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from seatrial.models.margin import max_margin

COLUMNS = ["a", "b2", "-c", "d"]
WEIGHTS = [-0.5, 1.0, -2.0, -1.0]


@pytest.fixture
def iris(cli):
    features, kinds = datasets.load_iris(return_X_y=True)
    table = pd.DataFrame(features, columns=COLUMNS).assign(kind=np.array(["setosa", "versicolor", "virginica"])[kinds])
    table.to_csv("three.csv", index=False)
    table = table.assign(kind=(kinds == 0) * 1)
    table.to_csv("two.csv", index=False)
    return table


@pytest.fixture
def margin(cli, iris):
    return lambda *words, data="two.csv": cli("margin", data, "--target", "kind", "--steps", 200, "--json", *words)


def rows(run, table):
    return run.json["tables"][table]["rows"]


def test_demo_finds_momentum_far_ahead_of_descent(cli):
    run = cli("demo", "margin", "--json")
    assert run.value("momentum_steps") < 1000 < 1e6 < run.value("steps_to_align")
    assert {row[3] for row in rows(run, "milestones")} >= {"observed", "forecast"}
    assert len(run.json["figures"]) == 5


def test_result_is_the_same_for_any_jobs(margin):
    one, two = margin("--jobs", 1), margin("--jobs", 2)
    assert one.value("max_margin") == pytest.approx(0.5312187633)
    assert one.value("alignment") == pytest.approx(two.value("alignment"))
    assert rows(one, "milestones") == rows(two, "milestones")


def test_overlap_is_an_answer_with_its_proof(margin):
    pd.read_csv("three.csv")[50:].to_csv("overlap.csv", index=False)
    run = margin(data="overlap.csv")
    assert (run.status, run.value("max_margin"), run.value("margin_share")) == (0, 0, None)
    assert "not separable, as 6 rows prove" in run.json["headline"]
    proof, table = pd.DataFrame(rows(run, "conflict"), columns=["row", "kind", "weight"]), pd.read_csv("overlap.csv")
    means = [np.average(table.loc[side.row, COLUMNS], axis=0, weights=side.weight) for _, side in proof.groupby("kind")]
    assert means[0] == pytest.approx(means[1])


def test_partial_separation_names_its_rows_and_columns(margin):
    Path("rare.csv").write_text("x,rare,kind\n1,0,a\n2,0,b\n3,0,a\n4,0,b\n2,1,b\n")
    run = margin("--test", "rare.csv", data="rare.csv")
    assert rows(run, "separable") == [[4, "b"]]
    assert 'the weights of "rare" grow' in run.json["warnings"][0]
    assert run.value("limit_test_error") == pytest.approx(0.4)


def test_rows_that_never_move_descent_give_null_metrics(margin):
    Path("xor.csv").write_text("x,y,kind\n0,0,a\n1,1,a\n0,1,b\n1,0,b\n")
    run = margin(data="xor.csv")
    assert (run.status, run.value("alignment")) == (0, None)


def test_several_classes_report_the_hardest(margin):
    run = margin(data="three.csv")
    assert run.value("max_margin") == 0
    assert rows(run, "classes")[-1] == ["setosa", pytest.approx(0.5312187633), 150]
    assert margin("--positive", "setosa", data="three.csv").value("max_margin") == pytest.approx(0.5312187633)


def test_the_classifier_table_reads_back_as_perfect_weights(margin, iris):
    margin("--out", "first")
    run = margin("--weights", "first/classifier.csv", "--test", "two.csv")
    assert [run.value("weights_alignment"), run.value("weights_margin_share")] == pytest.approx([1, 1])
    assert (run.value("weights_steps_to_align"), run.value("weights_test_error"), run.json["remedy"]) == (0, 0, None)


WAYS_TO_SAVE = {
    "vector.npy": lambda path: np.save(path, [*WEIGHTS, 4]),
    "parts.npz": lambda path: np.savez(path, coef=[WEIGHTS], intercept=[4]),
    "column.txt": lambda path: np.savetxt(path, [*WEIGHTS, 4]),
    "pairs.csv": lambda path: Path(path).write_text("name,w\nIntercept,4\nd,-1\na,-0.5\nb2,1\n-c,-2\n"),
    "turned.csv": lambda path: Path(path).write_text("coef,term,p\n-1,d,0\n-0.5,a,0\n1,b2,0\n-2,-c,0\n4,const,0\n"),
    "numbered.csv": lambda path: Path(path).write_text("w1,w2,w3,w4,bias\n-0.5,1,-2,-1,4\n"),
    "steps.csv": lambda path: Path(path).write_text("step,bias,d,a,b2,-c\n90,4,-1,-0.5,1,-2\n10,0,1,1,1,1\n"),
}


@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_weights_are_read_in_every_layout(margin, iris, name):
    WAYS_TO_SAVE[name](name)
    expected = max_margin(iris[COLUMNS], iris.kind).score(WEIGHTS, 4)
    assert margin("--weights", name).value("weights_alignment") == pytest.approx(expected.alignment)


def test_a_column_that_is_no_weight_is_dropped_by_name(margin, iris):
    Path("log.csv").write_text("loss,bias,d,a,b2,-c\n0.3,4,-1,-0.5,1,-2\n")
    expected = max_margin(iris[COLUMNS], iris.kind).score(WEIGHTS, 4).alignment
    assert margin("--weights", "log.csv", "--drop", "loss").value("weights_alignment") == pytest.approx(expected)


def test_one_score_of_a_softmax_is_not_judged_as_a_classifier(margin, iris):
    table = pd.read_csv("three.csv")
    skops.io.dump(LogisticRegression(C=0.01).fit(table[COLUMNS], table.kind), "model.skops")
    run = margin("--model", "model.skops", "--positive", "setosa", data="three.csv")
    assert run.value("max_margin") > 0
    assert "weights_alignment" not in run.json["metrics"]


def test_arrays_without_names_take_weights_by_place(cli, iris):
    np.save("data.npy", iris[["-c", "d", "kind"]].to_numpy())
    np.save("checkpoints.npy", [[0, 0], [1, 0], [-1, -1]])
    words = ("margin", "data.npy", "--target", 2, "--steps", 10, "--json", "--weights")
    expected = max_margin(iris[["-c", "d"]], iris.kind).score([-1, -1])
    assert cli(*words, "checkpoints.npy").value("weights_alignment") == pytest.approx(expected.alignment)
    Path("named.csv").write_text("name,weight\n1,-1\n0,-1\n(intercept),0\n")
    assert cli(*words, "named.csv").value("weights_alignment") == pytest.approx(expected.alignment)


def test_linear_model_is_matched_by_column_name_and_class(margin, iris):
    backwards = iris[COLUMNS[::-1]]
    skops.io.dump(LinearSVC(C=1e4, tol=1e-9).fit(backwards, iris.kind == 1), "svm.skops")
    for positive in (0, 1):
        run = margin("--model", "svm.skops", "--no-scale", "--positive", positive)
        assert run.value("weights_alignment") == pytest.approx(1, abs=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("head", [LogisticRegression(C=1e-2), MLPClassifier((6, 5), max_iter=30, random_state=0)])
def test_a_pipelines_last_layer_is_judged_on_its_own_features(margin, iris, head):
    table = iris.assign(bed=np.resize(["north", " south", "NA"], len(iris)))
    table.to_csv("beds.csv", index=False)
    table = pd.read_csv("beds.csv")
    steps = make_column_transformer((StandardScaler(), COLUMNS), (OneHotEncoder(), ["bed"]))
    model = make_pipeline(steps, head).fit(table.drop(columns="kind"), table.kind)
    skops.io.dump(model, "model.skops")
    run = margin("--model", "model.skops", "--no-scale", data="beds.csv")
    last = dict(zip(run.json["tables"]["checkpoints"]["columns"], rows(run, "checkpoints")[-1], strict=True))
    log_odds = np.diff(model.predict_log_proba(table))[:, 0] * np.where(table.kind, 1, -1)
    assert last["margin"] * last["norm"] == pytest.approx(log_odds.min())


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        ("x,kind\n1,a\n2,a\n", [], 'column "kind": every row is "a"'),
        ("x,y,kind\n1,,a\n2,3,b\n", [], 'row 0 (line 2), column "y"'),
        ("x,town,kind\n1,Oslo,a\n2,Rome,b\n", [], '--drop "town"'),
        ("x,kind\n1,a\n1,b\n", [], "bad.csv: every column is constant"),
        ("x,kind\n1,yes\n2,Yes\n3,no\n", [], "letter case"),
        ("x,kind\n" + "".join(f"{row},{row / 7}\n" for row in range(200)), [], "200 classes is over the limit"),
        ("x,kind\n1,cat\n2,dog\n", ["--positive", "dgo"], 'has no class "dgo"'),
        ("a,kind\n1,cat\n2,dog\n", ["--test", "three.csv"], 'no training row is "setosa"'),
        ("x,kind\n1,a\n2,b\n3,c\n", ["--weights", "two.csv"], "--positive"),
    ],
)
def test_bad_data_is_explained(margin, content, words, message):
    Path("bad.csv").write_text(content)
    run = margin(*words, data="bad.csv")
    assert run.status == 2
    assert message in run.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.5\n2.5\n", "expected 4 weights"),
        ("a,d,b2\n1,2,3\n", 'no weight for "-c"'),
        ("a,b2,-c,d,offset\n1,2,3,4,5\n", 'no feature is named "offset"'),
        ("north,south,east,west\n1,2,3,4\n", "number the weights"),
        ("a,b2,-c,d\n1,2,3,4\n4,3,2,1\n", "or one for each class"),
        ("name,w\na,1\nz,2\n", '"z" is not a feature'),
        ("name,w\na,1\na,2\n", "has a weight already"),
        ("a,1.5\nb2,2.5\n-c,1\nd,2\n", "name,weight"),
    ],
)
def test_bad_weights_are_explained(margin, content, message):
    Path("weights.csv").write_text(content)
    run = margin("--weights", "weights.csv")
    assert run.status == 2
    assert message in run.err


@pytest.mark.parametrize("model", [DecisionTreeClassifier(), SVC()])
def test_a_model_without_a_linear_last_layer_is_refused(margin, iris, model):
    skops.io.dump(model.fit(iris[COLUMNS], iris.kind), "model.skops")
    assert "linear last layer" in margin("--model", "model.skops").err
    assert "--model" in margin("--weights", "model.skops").err
