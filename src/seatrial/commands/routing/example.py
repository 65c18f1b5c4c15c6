"""Made-up logs of three teams and five models, in which the best model for each topic is known."""

from pathlib import Path

import numpy as np
import pandas as pd

from seatrial.core.files import write_text

_COMMON = "please the a this my for with and in of help me how what can you quickly today"
TOPICS = {
    "code": "python function bug loop compile array test class import error thread refactor",
    "maths": "solve equation integral prove prime matrix sum probability triangle limit root factor",
    "law": "contract clause liability court tenant appeal statute damages licence breach notice claim",
    "chat": "hello thanks birthday recipe weekend joke film holiday gift weather song garden",
}
# Each model's cost for a typical query, and its chance of a good answer on each topic.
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


def team_log(team: str, queries: int, rng: np.random.Generator, *, every_model: bool = False) -> pd.DataFrame:
    """Each query is answered by one of the team's own models, or by every model."""
    (mix, own), names, records = _TEAMS[team], list(TOPICS), []
    for topic in rng.choice(len(names), queries, p=mix):
        own_words = rng.choice(TOPICS[names[topic]].split(), rng.integers(4, 9))
        words = [*own_words, *rng.choice(_COMMON.split(), rng.integers(3, 12))]
        query = " ".join(rng.permutation(words))
        for model in MODELS if every_model else [own[rng.integers(len(own))]]:
            price, chances = MODELS[model]
            cost = round(price * len(query) / 75 * rng.lognormal(0, 0.25), 7)
            records.append((query, model, int(rng.random() < chances[topic]), cost, team))
    return pd.DataFrame(records, columns=["query", "model", "quality", "cost", "client"])


def write_example(folder: Path, seed: int) -> list[Path]:
    """The teams' logs, which are returned, and `test.csv`."""
    rng = np.random.default_rng(seed)
    for team in _TEAMS:
        write_text(folder / f"{team}.csv", team_log(team, 1_000, rng).drop(columns="client").to_csv(index=False))
    test = pd.concat([team_log(team, 200, rng, every_model=True) for team in _TEAMS])
    write_text(folder / "test.csv", test.to_csv(index=False))
    return [folder / f"{team}.csv" for team in _TEAMS]
