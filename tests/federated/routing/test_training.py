import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, cross_validate

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.engines.federation import InProcess
from seatrial.federated import Server
from seatrial.federated.routing import Router, join_training, measure_frontier, train_router
from seatrial.federated.routing.log import as_log
from seatrial.federated.routing.party import clients_of


def test_a_training_its_frontier_and_its_router_show_their_reports(logs, test_log, displayed):
    training = train_router(logs, test_log, router=Router("kmeans"), budget=1)
    result = displayed(training)
    assert result.metrics["federation_gain"].low > 0.05
    assert result.tables["clients"].column("records") == [400] * 3
    again = displayed(measure_frontier(training.router, test_log, budget=1))
    assert again.metrics == {name: result.metrics[name] for name in again.metrics}
    best = test_log.groupby("model")["quality"].mean().max()
    assert max(again.tables["models"].column("test_quality")) == pytest.approx(best)
    assert "5 models from 1,200 records" in displayed(training.router).headline


def test_no_evaluation_uses_the_queries_that_a_router_was_trained_on(logs, test_log):
    old, new = test_log.iloc[:500], test_log.iloc[500:]
    router = Router("kmeans").fit(old).partial_fit(logs)
    for measure in (
        lambda log: measure_frontier(router, log),
        lambda log: train_router(logs, log, router=router),
    ):
        with pytest.raises(InputError, match="trained on all or most"):
            measure(old.assign(query=old["query"] + " "))
    with pytest.warns(SeatrialWarning, match="trained on them: 100 queries"):
        assert measure_frontier(router, test_log).router.auc == measure_frontier(router, new).router.auc
    assert router.trained_queries_[0].tobytes() not in router.to_bytes()
    assert measure_frontier(router.fit(logs), old).router.auc.value > 0.5


def test_score_takes_training_queries_as_cross_validation_expects(test_log):
    folds = list(GroupKFold(2).split(test_log, groups=test_log["query"]))
    scores = cross_validate(Router("kmeans"), test_log, cv=folds, return_train_score=True, error_score="raise")
    own = test_log.iloc[folds[0][0]]
    stored = Router.from_bytes(Router("kmeans").fit(own).to_bytes())  # It no longer knows its training queries.
    assert scores["train_score"][0] == pytest.approx(measure_frontier(stored, own).router.auc.value)


def test_adding_to_a_router_leaves_the_given_one_as_it_was(logs):
    base = Router("kmeans").fit(logs.query("client != 'support'"))
    grown = train_router(logs.query("client == 'support'"), router=base).router
    assert (len(base.clients_), len(grown.clients_)) == (2, 3)
    assert (len(base.trained_queries_), len(grown.trained_queries_)) == (800, 1_200)
    with pytest.raises(InputError, match="new_records=True"):
        train_router(pd.concat([logs, logs]), router=base)


def test_a_party_that_joins_gets_the_shared_router_and_its_own_gain(logs, test_log, displayed, monkeypatch):
    def answer(_, __, own):
        transport = InProcess([own, *clients_of(as_log(logs.query("client != 'support'"), "hashing"))])
        Router("kmeans").fit(transport)
        return transport.traffic

    monkeypatch.setattr(Server, "answer", answer)
    training = join_training(logs.query("client == 'support'"), Server("9092"), "support", test=test_log)
    assert (len(training.router.models_), len(training.router.trained_queries_)) == (5, 400)
    assert displayed(training).metrics["federation_gain"].low > 0
