import numpy as np
import pandas as pd
import pytest

from seatrial.datasets.federated import team_log

TEAMS = ("engineering", "research", "support")


@pytest.fixture(scope="session")
def logs():
    rng = np.random.default_rng(0)
    return pd.concat([team_log(team, 400, rng) for team in TEAMS], ignore_index=True)


@pytest.fixture(scope="session")
def test_log():
    rng = np.random.default_rng(1)
    return pd.concat([team_log(team, 100, rng, every_model=True) for team in TEAMS], ignore_index=True)
