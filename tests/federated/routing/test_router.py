import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.engines.federation import Client, InProcess
from seatrial.engines.federation.transport import decode
from seatrial.federated.routing import Router, measure_frontier
from seatrial.federated.routing.log import as_log
from seatrial.federated.routing.party import clients_of

every_kind = pytest.mark.parametrize("kind", ["ridge", "kmeans", "mlp"])
QUERIES = ["python bug loop compile please", "court tenant appeal statute", "solve equation integral prime"]


def planted(queries, seed, every_model):
    rng, records = np.random.default_rng(seed), []
    for number in range(queries):
        topic = rng.integers(4)
        text = (
            " ".join(f"{'wxyz'[topic]}{letter}" for letter in rng.choice(list("abcdefghij"), 6)) + f" {seed}-{number}"
        )
        for model in range(4) if every_model else [rng.integers(4)]:
            good = rng.random() < (0.9 if model == topic else 0.4)
            records.append((text, f"m{model}", good, 1.0, f"c{number % 3}", model == topic))
    return pd.DataFrame(records, columns=["query", "model", "quality", "cost", "client", "expert"])


@every_kind
def test_planted_experts_are_found_and_shuffled_queries_teach_nothing(kind):
    train, test = planted(1200, 0, False), planted(400, 1, True)
    assert Router(kind).fit(train).score(test) > test.query("expert")["quality"].mean() - 0.03
    shuffled = train.assign(query=np.random.default_rng(0).permutation(train["query"]))
    # Chance may still send a topic to its expert, which gains 0.125, but not all four.
    assert measure_frontier(Router(kind).fit(shuffled), test).gain_over_blind.value < 0.2


@every_kind
def test_neither_the_unit_of_cost_nor_the_order_of_rows_matters(kind, logs, test_log):
    def in_other_units(log):
        return log.assign(cost=1000 * log["cost"]).sample(frac=1, random_state=0)

    other = Router(kind, rounds=3).fit(in_other_units(logs)).score(in_other_units(test_log))
    assert Router(kind, rounds=3).fit(logs).score(test_log) == pytest.approx(other, abs=1e-6)


@every_kind
def test_a_stored_router_routes_alike_and_takes_a_new_client_with_a_new_model(kind, logs, test_log):
    first = Router(kind).fit(logs.query("client != 'research'"))
    content = first.to_bytes()
    router = Router.from_bytes(content)
    assert router.get_params() == first.get_params()
    assert np.array_equal(router.estimate(QUERIES), first.estimate(QUERIES))
    assert b"python" not in content

    router.partial_fit(logs.query("client == 'research'"))
    assert router.clients_ == ["engineering", "support", "research"]
    assert router.predict(QUERIES, budget=1).tolist()[::2] == ["coder", "solver"]
    assert router.score(test_log) > first.score(test_log)
    with pytest.raises(InputError, match="already learnt from exactly these"):
        router.partial_fit(logs.query("client == 'research'").assign(client="renamed"))


def test_the_records_of_clients_too_small_to_stand_alone_still_count(logs):
    for few, clients in (
        (2, ["engineering", "research", "support"]),
        (9, ["engineering", "research", "small clients"]),
    ):
        log = logs.copy()
        log.loc[: few - 1, "client"] = [f"user {number}" for number in range(few)]
        with pytest.warns(SeatrialWarning, match='Counted with other clients.*"user 0"'):
            router = Router("kmeans").fit(log)
        assert router.clients_[:3] == clients
        assert sum(each.records for each in router._checked().contributions) == len(log)


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in leaves(each)]
    return [value]


@every_kind
def test_no_query_and_no_querys_vector_leaves_a_client(kind, logs):
    secret = pd.DataFrame([["zebra " * 50, "rare", 1, 0.1, "support"]], columns=logs.columns)
    log = as_log(pd.concat([logs, secret]), "hashing")
    transport = InProcess(clients_of(log), record=True)
    router = Router(kind, rounds=2).fit(transport)
    assert router.bytes_up_ == sum(len(each.reply) for each in transport.exchanges)
    for exchange in transport.exchanges:
        reply = decode(exchange.reply)
        assert {leaf for leaf in leaves(reply) if isinstance(leaf, str)} <= set(log.models)
        assert not any(word in exchange.reply for word in (b"zebra", b"python", b"please"))
        for array in (leaf for leaf in leaves(reply) if np.ndim(leaf) == 2):
            assert not {len(log.queries), 400, 401} & set(array.shape)
            for rows in (each for each in (array, array.T) if each.shape[1] == 513):
                distances = (rows**2).sum(1)[:, None] - 2 * rows @ log.vectors.T + (log.vectors**2).sum(1)
                assert distances.min() > 0.01
        if "grams" in reply and exchange.client == "support":
            assert np.count_nonzero(reply["grams"][1]) == 1  # Of the rare model's one query, only the count.


@every_kind
@pytest.mark.parametrize("fault", ["dies", "sends NaN"])
def test_a_client_that_fails_midway_is_named_and_left_behind(kind, fault, logs):
    *sound, faulty = clients_of(as_log(logs, "hashing"))
    step = "train" if kind == "mlp" else "sums"

    def broken(ask):
        if fault == "dies":
            raise ConnectionError("gone")
        return {key: value * np.nan for key, value in faulty.handlers[step](ask).items()}

    clients = [*sound, Client("support", {**faulty.handlers, step: broken})]
    with pytest.warns(SeatrialWarning, match='"support" was lost'):
        router = Router(kind, rounds=3).fit(InProcess(clients, allow_lost=True))
    assert np.isfinite(router.estimate(QUERIES)).all()
    assert router.clients_ == ["engineering", "research"]
    assert "tiny" not in router.models_


@every_kind
@pytest.mark.parametrize("costs", [(0, 0), (0, 2)], ids=["all free", "one free"])
def test_free_models_perfect_scores_and_identical_vectors(kind, costs):
    records = [
        (n, model, quality, cost, [1.0, 2.0])
        for n in range(30)
        for model, quality, cost in zip("ab", (0, 1), costs, strict=True)
    ]
    log = pd.DataFrame(records, columns=["query", "model", "quality", "cost", "vector"])
    router = Router(kind, embedding="vectors", rounds=2).fit(log)
    assert router.predict([[1, 2]]).tolist() == ["b"]
    assert router.predict([[1, 2]], budget=0).tolist() == ["a" if costs[1] else "b"]
    assert measure_frontier(router, log.assign(query=log["query"] + 30)).router.auc.value == pytest.approx(
        0.5 if costs[1] else 1
    )


def test_it_behaves_as_an_estimator(logs):
    with pytest.raises(NotFittedError):
        Router().predict(QUERIES)
    router = clone(Router("kmeans", cells=5)).fit(logs)
    assert (
        pickle.loads(pickle.dumps(router)).predict(logs.head()).tolist() == router.predict(logs["query"][:5]).tolist()
    )
    assert router.predict([]).shape == (0,)
    for call, message in [
        (lambda: router.predict("one text"), "list of texts"),
        (lambda: router.predict([None]), "row 0: expected text"),
        (lambda: router.predict(QUERIES, budget=0.001), "too low"),
        (lambda: Router("knn").fit(logs), "unknown kind"),
        (lambda: Router(cells=0).fit(logs), "cells must be"),
        (lambda: Router().fit(logs.drop(columns="cost")), 'no column "cost"'),
        (lambda: Router().fit(logs.assign(quality=7)), 'row 0, column "quality"'),
        (lambda: Router().fit(logs.assign(model=None)), "no value"),
        (lambda: Router().fit(logs.replace("coder", "Large")), "differ only in letter case"),
        (lambda: Router().fit(logs.head(4)), "would give them away"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_other_bytes_are_refused_by_their_cause(logs):
    content = Router("kmeans").fit(logs).to_bytes()
    for other, message in [
        (b"", "not a router"),
        (content[:-9], "damaged or cut short"),
        (content.replace(b"seatrial.router/2", b"seatrial.router/3"), "later release"),
        (content.replace(b"cell_cost", b"cell_lost"), "damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            Router.from_bytes(other)
