import numpy as np
import pandas as pd
import pytest

from seatrial.core.errors import SeatrialWarning
from seatrial.federated.routing import Router

TRUTH = {("code", "large"): 0.85, ("code", "small"): 0.5, ("maths", "large"): 0.97, ("maths", "small"): 0.95}


def log_of(queries, choose, seed=0):
    rng, records = np.random.default_rng(seed), []
    for _ in range(queries):
        topic = rng.choice(["code", "maths"])
        text, model = " ".join(topic + letter for letter in rng.choice(list("abcdefghijklmnop"), 8)), choose(topic, rng)
        records.append((text, model, rng.random() < TRUTH[topic, model], 10 if model == "large" else 1, topic))
    return pd.DataFrame(records, columns=["query", "model", "quality", "cost", "topic"])


def by_rule(topic, _):
    return "large" if topic == "code" else "small"


@pytest.mark.parametrize(
    ("kind", "way"), [("ridge", "one log"), ("kmeans", "two clients"), ("mlp", "one log"), ("ridge", "added later")]
)
def test_a_model_gets_no_credit_for_a_kind_of_query_that_it_never_met(kind, way):
    log, fresh = log_of(400, by_rule), log_of(100, by_rule, seed=1)
    router, code = Router(kind, rounds=3), fresh.query("topic == 'code'")
    if way == "added later":
        router.fit(log.query("topic == 'maths'"))
        log = log.query("topic == 'code'")
    with pytest.warns(SeatrialWarning, match='lack overlap: "large", "small"'):
        router.partial_fit(log.assign(client=log["topic"]) if way == "two clients" else log)
    router = Router.from_bytes(router.to_bytes())
    assert router.overlap_ == pytest.approx([0.5, 0.5], abs=0.06)
    assert router.predict(fresh).tolist() == fresh["model"].tolist()
    assert set(router.predict(code, budget=router.operating_points_["budget"].min())) == {"small"}


@pytest.mark.parametrize(("queries", "rare"), [(40, 0.5), (400, 0.5), (400, 0.02)])
def test_models_that_were_picked_at_random_overlap_however_few_their_records(queries, rare):
    for seed in range(3):
        log = log_of(queries, lambda _, rng: "large" if rng.random() < rare else "small", seed)
        assert Router("kmeans").fit(log).overlap_.tolist() == [1, 1]
