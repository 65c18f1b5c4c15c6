import itertools
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from seatrial.data.graph.figures import network_figure


@pytest.fixture
def chain(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 4)).cumsum(axis=1), columns=list("abcd"))
    table.to_csv(tmp_path / "chain.csv", index=False)
    return table


def edges(run):
    return sorted((source, target) for source, target, *_ in run.json["tables"]["edges"]["rows"])


@pytest.mark.slow
def test_demo_finds_the_plants_graph_and_writes_it_three_ways(cli):
    run = cli("demo", "graph", "--out", "demo", "--json")
    truth = nx.from_pandas_edgelist(pd.read_csv("demo/inputs/true-edges.csv"))
    graph, table = nx.read_graphml("demo/graph.graphml"), pd.read_csv("demo/edges.csv")
    assert all(graph.has_edge(*edge) for edge in truth.edges)
    assert run.value("edge_count") == len(graph.edges) == len(table) <= 16
    assert run.value("reference_f1") == pytest.approx(30 / (15 + len(table)))
    assert (run.value("isolated_columns"), run.json["warnings"], graph.graph["format"]) == (1, [], "seatrial.graph/1")
    for source, target, weight, evidence in table.itertuples(index=False):
        assert graph[source][target] == pytest.approx({"weight": weight, "evidence": evidence})
    assert "compressor_power</text>" in Path("demo/report.html").read_text(encoding="utf-8")


def test_jobs_change_nothing(cli, chain):
    one, two = (cli("graph", "chain.csv", "--jobs", jobs, "--json") for jobs in (1, 2))
    assert edges(one) == [("a", "b"), ("b", "c"), ("c", "d")]
    assert (one.json["tables"], one.json["figures"]) == (two.json["tables"], two.json["figures"])


def test_batch_drop_and_missing(cli, chain):
    site = np.arange(400) % 4
    table = chain.add(9 * site, axis=0).assign(Site=np.array(list("nsew"))[site], id=[f"r{row}" for row in range(400)])
    table.loc[5, "b"] = np.nan
    table.to_csv("sites.csv", index=False)
    assert 'ids or dates in "id".\nLeave such a column out with --drop "id"' in cli("graph", "sites.csv").err
    refused = cli("graph", "sites.csv", "--batch", "site", "--drop", "id")
    assert (refused.status, 'sites.csv, row 5 (line 7), column "b"' in refused.err) == (2, True)
    run = cli("graph", "sites.csv", "--batch", "site", "--drop", "id", "--missing", "drop", "--json")
    assert edges(run) == [("a", "b"), ("b", "c"), ("c", "d")]
    assert "Left out 1 of the 400 rows" in run.json["warnings"][0]


def test_reference_lists_new_and_missing_edges(cli, chain):
    Path("known.csv").write_text("Source,Target\nB,a\na,b\na,c\nc,d\n")
    run = cli("graph", "chain.csv", "--reference", "known.csv", "--drop", "d", "--json")
    assert run.value("reference_f1") == 0.5
    assert run.json["tables"]["differences"]["rows"] == [["b", "c", "new"], ["a", "c", "missing"]]


def test_awkward_names_stay_text_and_come_back_as_a_reference(cli, chain):
    chain.set_axis(["=SUM(A1)", "<b>&größe", "007", "bell\x07"], axis=1).to_parquet("odd.parquet")
    assert cli("graph", "odd.parquet", "--out", "first").status == 0
    assert list(nx.read_graphml("first/graph.graphml")) == ["=SUM(A1)", "<b>&größe", "007", "bell\\x07"]
    assert "<b>&größe" not in Path("first/report.html").read_text(encoding="utf-8")
    assert cli("graph", "odd.parquet", "--reference", "first/edges.csv", "--json").value("reference_f1") == 1


def test_an_empty_graph_is_a_result_and_a_reference(cli):
    np.save("noise.npy", np.random.default_rng(0).normal(size=(300, 5)))
    run = cli("graph", "noise.npy", "--out", "first", "--json")
    assert (run.value("edge_count"), run.json["headline"][:23]) == (0, "No two of the 5 columns")
    assert cli("graph", "noise.npy", "--reference", "first/edges.csv", "--json").value("reference_f1") == 1


def test_focus_shows_a_leak_and_a_copy(cli, chain):
    chain.assign(leak=chain["d"] + 0.01 * chain["a"].to_numpy()[::-1], twin=2 * chain["b"], one=1).to_csv(
        "leaky.csv", index=False
    )
    runs = {name: cli("graph", "leaky.csv", "--focus", name, "--json") for name in ("a", "d", "b", "twin", "one")}
    assert runs["a"].value("focus_weight") < 0.7 < 0.99 < runs["d"].value("focus_weight")
    assert '"d" depends directly on "leak"' in runs["d"].json["headline"]
    assert [runs[name].value("focus_weight") for name in ("b", "twin", "one")] == [1, 1, None]
    assert [runs[name].value("focus_separation") for name in ("b", "twin", "one")] == [1, 1, None]
    assert ["twin", 0, "repeats b", pytest.approx(spearmanr(chain["a"], chain["b"])[0])] in (
        runs["a"].json["tables"]["columns"]["rows"]
    )


def test_separation_shows_a_rare_label_leaked_twice(cli, chain):
    label = np.where(chain["a"] > 1.7, "ill", "well")
    chain.assign(again=chain["a"].round(2), label=label).to_csv("leaky.csv", index=False)
    run = cli("graph", "leaky.csv", "--focus", "label", "--json")
    assert run.value("focus_weight") < 0.5 < run.value("focus_separation") == 1
    assert run.json["headline"].endswith('"label" can be read from each of "a", "again" alone.')
    run = cli("graph", "leaky.csv", "--focus", "label", "--drop", "a", "--drop", "again", "--json")
    assert run.value("focus_separation") == pytest.approx(2 * roc_auc_score(label == "ill", chain["b"]) - 1)


@pytest.mark.parametrize("codes", [[10, 20, 30, 40, 50], list("abcde")], ids=["numbers", "text"])
def test_a_status_code_that_fixes_the_label_fails_the_leak_gate(cli, chain, codes):
    status = np.random.default_rng(1).integers(5, size=400)
    table = chain.assign(id=[f"r{row}" for row in range(400)], status=np.take(codes, status), label=status % 2)
    table.to_csv("leaky.csv", index=False)
    words = "graph", "leaky.csv", "--focus", "label", "--require", "focus_separation <= 0.99", "--json"
    run = cli(*words)
    assert (run.status, run.value("focus_separation")) == (1, 1)
    assert run.json["headline"].endswith('"label" can be read from "status" alone.')
    assert cli(*words, "--drop", "status").status == 0


def test_a_leak_through_gaps_is_seen_in_the_rows_that_the_graph_drops(cli, chain):
    label = np.arange(400) % 3 == 0
    chain.assign(a=chain["a"].mask(label), label=label).to_csv("leaky.csv", index=False)
    assert cli("graph", "leaky.csv", "--focus", "label", "--missing", "drop", "--json").value("focus_separation") == 1


def test_a_table_of_text_with_a_label_of_three_classes_is_tested_for_leaks(cli):
    status, colour = np.random.default_rng(0).integers(6, size=(2, 300))
    letters = np.array(list("abcdef"))
    pd.DataFrame({"status": letters[status], "colour": letters[colour], "label": letters[status % 3]}).to_csv(
        "text.csv", index=False
    )
    run = cli("graph", "text.csv", "--focus", "label", "--json")
    assert (run.value("focus_separation"), run.value("focus_weight")) == pytest.approx((1, 1))


def test_too_few_rows_to_show_an_edge_do_not_give_a_focus_weight_of_0(cli, chain):
    chain[["a", "d"]][:8].to_csv("few.csv", index=False)
    assert cli("graph", "few.csv", "--focus", "d", "--require", "focus_weight <= 0.1").status == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--drop", "a", "--drop", "b", "--drop", "c"], "1 column to use"),
        (["--focus", "a", "--drop", "a"], "also given to --drop"),
        (["--batch", "e"], 'no column "e"'),
        (["--batch", "a"], "400 rows in 400 batches"),
        (["--family", "ising"], "needs two values"),
        (["--reference", "chain.csv"], 'expected the columns "source" and "target"'),
        (["--reference", "known.csv"], 'edge at "z"'),
    ],
)
def test_bad_usage_is_named(cli, chain, words, message):
    Path("known.csv").write_text("source,target\na,z\n")
    run = cli("graph", "chain.csv", *words)
    assert (run.status, message in run.err) == (2, True), run.err


@pytest.mark.parametrize(
    ("graph", "least_named"),
    [
        (nx.path_graph(2), 2),
        (nx.path_graph(12), 12),
        (nx.star_graph(19), 20),
        (nx.complete_graph(25), 20),
        (nx.disjoint_union_all([nx.path_graph(2)] * 12), 24),
        (nx.barabasi_albert_graph(600, 1, 0), 5),
    ],
)
def test_no_name_in_the_picture_covers_another(graph, least_named):
    graph = nx.relabel_nodes(graph, "column_{}".format)
    nx.set_edge_attributes(graph, dict(zip(graph.edges, np.random.default_rng(0).random(999), strict=False)), "weight")
    (series,) = network_figure(graph, None, 0).series
    named = [(x, y, len(name)) for x, y, name in zip(series.x, series.y, series.names, strict=True) if name]
    assert least_named <= len(named) <= len(series.x) <= 120
    for (x, y, letters), (other_x, other_y, other_letters) in itertools.combinations(named, 2):
        # Letters of 8 points are about 4.4 wide.
        assert abs(y - other_y) >= 8 or abs(x - other_x) >= 2.2 * (letters + other_letters)


@pytest.mark.parametrize("focus", [None, "7"])
def test_a_large_graph_is_drawn_in_one_piece(focus):
    graph = nx.relabel_nodes(nx.barabasi_albert_graph(500, 3, 0), str)
    nx.set_edge_attributes(graph, 0.2, "weight")
    figure = network_figure(graph, focus, 0)
    drawn = nx.Graph(link[:2] for link in figure.links)
    assert (nx.is_connected(drawn), len(drawn)) == (True, 40 if focus else 120)
    assert figure.series[0].names[0] == (focus or max(graph, key=graph.degree))
    assert f"Of 1,491 edges, {len(figure.links)} are drawn" in figure.caption
