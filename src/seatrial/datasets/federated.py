"""Several parties' data, for the federated methods."""

import numpy as np
import pandas as pd

_MACHINES, _HIDDEN, _WITH_SERIAL = 1500, 5, 200
_SHARES = (0.26, 0.2, 0.17, 0.15, 0.12, 0.1)
_PARTIES = {"vibration": (1500, 24), "acoustic": (1200, 32), "oil": (900, 16)}
_COMMON = "please the a this my for with and in of help me how what can you quickly today"
TOPICS = {
    "code": "python function bug loop compile array test class import error thread refactor",
    "maths": "solve equation integral prove prime matrix sum probability triangle limit root factor",
    "law": "contract clause liability court tenant appeal statute damages licence breach notice claim",
    "chat": "hello thanks birthday recipe weekend joke film holiday gift weather song garden",
}
# Each model's cost for a typical query, and its probability of a good answer on each topic.
MODELS = {
    "tiny": (0.0001, (0.30, 0.25, 0.35, 0.90)),
    "coder": (0.0004, (0.90, 0.55, 0.35, 0.70)),
    "solver": (0.0005, (0.55, 0.90, 0.35, 0.60)),
    "medium": (0.0010, (0.65, 0.60, 0.62, 0.88)),
    "large": (0.0040, (0.80, 0.78, 0.92, 0.91)),
}
_TEAMS = {
    "engineering": ((0.55, 0.25, 0.05, 0.15), ("coder", "large")),
    "research": ((0.15, 0.55, 0.15, 0.15), ("solver", "medium")),
    "support": ((0.1, 0.1, 0.35, 0.45), ("tiny", "large")),
}


def make_machine_views(seed: int = 0) -> dict[str, pd.DataFrame]:
    """Three parties' readings of machines in six states of wear, drawn from `seed`. Two know some `serial` numbers."""
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(3).normal(size=(len(_SHARES), _HIDDEN)) * 2.6
    hidden = centres[rng.choice(len(_SHARES), _MACHINES, p=_SHARES)] + rng.normal(size=(_MACHINES, _HIDDEN))
    views = {}
    for party, (rows, columns) in _PARTIES.items():
        seen = rng.permutation(_MACHINES)[:rows]
        mix = np.linalg.qr(rng.normal(size=(columns, _HIDDEN)))[0].T
        readings = hidden[seen] @ mix + rng.normal(scale=0.6, size=(rows, columns))
        table = pd.DataFrame(readings.round(3), columns=[f"{party}_{column}" for column in range(columns)])
        table.insert(0, "serial", [f"M{one:04d}" if one < _WITH_SERIAL and party != "oil" else "" for one in seen])
        views[party] = table
    return views


def make_routing_logs(seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Three teams' log, in which each uses two of five models, and a test log that all answered, drawn from `seed`."""
    rng = np.random.default_rng(seed)
    log = pd.concat([team_log(team, 1_000, rng) for team in _TEAMS], ignore_index=True)
    return log, pd.concat([team_log(team, 200, rng, every_model=True) for team in _TEAMS], ignore_index=True)


def team_log(team: str, queries: int, rng: np.random.Generator, *, every_model: bool = False) -> pd.DataFrame:
    """Each query is answered by one of the team's own models, or by every model."""
    (mix, own), names, records = _TEAMS[team], list(TOPICS), []
    for topic in rng.choice(len(names), queries, p=mix):
        own_words = rng.choice(TOPICS[names[topic]].split(), rng.integers(4, 9))
        words = [*own_words, *rng.choice(_COMMON.split(), rng.integers(3, 12))]
        query = " ".join(rng.permutation(words))
        for model in MODELS if every_model else [own[rng.integers(len(own))]]:
            price, probabilities = MODELS[model]
            cost = round(price * len(query) / 75 * rng.lognormal(0, 0.25), 7)
            records.append((query, model, int(rng.random() < probabilities[topic]), cost, team))
    return pd.DataFrame(records, columns=["query", "model", "quality", "cost", "client"])
