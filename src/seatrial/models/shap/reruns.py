"""Real reruns, by shap's own explainers.

The kernel and permutation explainers are handed the game itself: coalitions in, v(S) of many rows out. They choose the
coalitions and solve as they always do, while text columns, gaps and weights stay on our side.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped, warn
from seatrial.models.shap.backgrounds import Background
from seatrial.models.shap.coding import Floats, differ
from seatrial.models.shap.game import Games

Explainer = Literal["kernel", "permutation", "tree"]
_PROBED_ROWS, _BATCHES = 4, 10
_MOST_NODES = 2**15 - 1
"""shap's interventional code numbers a tree's nodes in 16 bits, and crashes the process beyond them."""
_NOTABLE_GAP, _WRONG_GAP = 0.01, 0.2
_global_state = threading.Lock()


def rerun(games: Games, explainer: Explainer, background: Background, coalitions: int, seed: int) -> Floats:
    """One run of shap, as (rows, players)."""
    if explainer == "tree":
        return _tree_explainer(games, background)
    # shap leaves out of a row's game the features on which it agrees with the whole background.
    varying = np.array([differ(row, background.codes).any(axis=0) for row in games.rows])
    # Rows solved together share their coalitions, and so their luck. Where the model is the main cost, few do.
    batch = np.arange(len(games)) % (_BATCHES if games.model.trees is None else 1)
    kinds, kind = np.unique(np.column_stack([batch, varying]), axis=0, return_inverse=True)
    values = np.zeros(varying.shape)
    for index, switches in enumerate(kinds[:, 1:]):
        rows, players = np.flatnonzero(kind == index), np.flatnonzero(switches)
        if len(players):
            attributions = _solve(games.take(rows), players, explainer, background, coalitions, (seed + index) % 2**32)
            values[np.ix_(rows, players)] = attributions
    return values


def coalition_share(games: Games, replayed: Floats, background: Background, coalitions: int, seed: int) -> float:
    """The share of a rerun's variance that comes from sampling coalitions, which replay leaves out.

    KernelExplainer runs twice on one background, for a few rows that span the replayed variances.
    """
    if 2**games.players - 2 <= coalitions:
        return 0.0
    variance, count = replayed.var(axis=0, ddof=1).sum(axis=1), min(_PROBED_ROWS, len(games))
    rows = np.argsort(variance, kind="stable")[((np.arange(count) + 0.5) * len(games) / count).astype(np.intp)]
    noise = 0.0
    for row, seeds in zip(rows, np.random.default_rng(seed).integers(2**32, size=(count, 2)), strict=True):
        first, second = (rerun(games.take([row]), "kernel", background, coalitions, int(each)) for each in seeds)
        noise += float(((first - second) ** 2).sum()) / 2
    is_rounding = noise <= 1e-18 * (replayed[0] ** 2).sum()
    return 0.0 if is_rounding else noise / (noise + float(variance[rows].sum()))


def _solve(
    games: Games, players: np.ndarray, explainer: Explainer, background: Background, coalitions: int, seed: int
) -> Floats:
    import shap

    others = games.model.encode(background.codes)

    def worth(switches: Floats) -> Floats:
        members = np.zeros((len(switches), games.players), dtype=bool)
        members[:, players] = switches
        return np.ascontiguousarray(games.worth(members, others, background.weights).T)

    nobody, everybody = np.zeros((1, len(players))), np.ones((1, len(players)))
    with _seeded(seed):
        if explainer == "kernel":
            # By default shap keeps ten features and sets the rest to zero, which alone changes some top sets.
            attributions = shap.KernelExplainer(worth, nobody).shap_values(
                everybody[0], nsamples=coalitions, l1_reg=False
            )
        else:
            attributions = shap.PermutationExplainer(worth, nobody)(everybody, max_evals=coalitions, silent=True).values
    return attributions.reshape(len(players), len(games)).T


def _tree_explainer(games: Games, background: Background) -> Floats:
    import shap

    model, others = games.model, games.model.encode(background.codes)
    if np.ptp(background.weights) > 0:
        raise InputError("shap's tree explainer takes no weighted background.\nChoose another background or explainer.")
    # Left alone, the masker would cut the background to the same 100 rows every time.
    masker = shap.maskers.Independent(others, max_samples=len(others))
    is_raw = not model.classes or model.is_log_odds or hasattr(model.estimator, "decision_path")
    output = "raw" if is_raw else "probability"
    try:
        explainer = shap.TreeExplainer(model.estimator, masker, output, feature_perturbation="interventional")
        if (nodes := explainer.model.children_left.shape[1]) > _MOST_NODES:
            raise ValueError(f"a tree has {nodes:,} nodes, and it takes {_MOST_NODES:,}")
        attributions = explainer.shap_values(games.encoded, check_additivity=False)
    except Exception as error:  # shap refuses a model with errors of several kinds, bare ones among them.
        raise InputError(
            f"shap's tree explainer cannot take this model ({clipped(str(error), 200)}).\n"
            f"Use {argument('explainer', 'kernel')}."
        ) from error
    if attributions.ndim == 3:
        attributions = attributions[np.arange(len(games)), :, games.outputs]
    elif model.classes:
        attributions = attributions * np.where(games.outputs == 0, -1, 1)[:, None]
    _check_sums(games, others, attributions)
    if np.bincount(model.owner).max() > 1:
        warn("The tree explainer plays with encoded columns. Their sums by feature are not quite the same estimand.")
    return attributions @ np.eye(games.players)[model.owner]


def _check_sums(games: Games, others: Floats, attributions: Floats) -> None:
    """The values must add up to f(x) less the background's mean, or shap has read the trees as another model."""
    own = games.model.head(games.encoded)[np.arange(len(games)), games.outputs]
    theirs = games.model.head(others)[:, games.outputs]
    spread = np.abs(own - theirs).max()
    gap = np.abs(attributions.sum(axis=1) - own + theirs.mean(axis=0)).max() / spread if spread else 0.0
    if not gap <= _WRONG_GAP:
        raise InputError(
            "shap's tree explainer does not add up to this model's predictions, as happens with categorical splits or "
            f"a log link.\nUse {argument('explainer', 'kernel')}."
        )
    if gap > _NOTABLE_GAP:
        warn("shap's tree explainer does not quite add up to the predictions, as when it rounds a split's threshold.")


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """shap draws from NumPy's global state, which belongs to the caller."""
    with _global_state:
        state = np.random.get_state()  # noqa: NPY002
        np.random.seed(seed)  # noqa: NPY002
        try:
            yield
        finally:
            np.random.set_state(state)  # noqa: NPY002
