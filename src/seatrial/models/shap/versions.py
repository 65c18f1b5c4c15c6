"""One version of a model, explained on rows and backgrounds that depend on the seed alone, so that versions pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from seatrial.core.arrays import order_digest
from seatrial.core.checks import require_whole
from seatrial.core.errors import InputError
from seatrial.engines.model_columns import feature_names
from seatrial.engines.native.base import column_indices
from seatrial.models.shap.coding import Coding, Floats, Indices, as_frame
from seatrial.models.shap.controls import Controls
from seatrial.models.shap.game import Games, blocks
from seatrial.models.shap.learners import needs_training
from seatrial.models.shap.log_odds import Output
from seatrial.models.shap.predictor import ModelInput, as_predictor

USUAL_ROWS = 500
_FEWEST_ROWS = 10
_STANDARD_ERRORS = 3
_CELLS_AT_ONCE = 1 << 22


@dataclass(frozen=True, slots=True)
class Version:
    """A fitted model, and the tables as it takes them."""

    model: Any
    data: Any
    explain: Any
    features: list[str]
    """What the user's table calls each column of `data`. Versions are matched by these."""
    columns: list[str]
    """All of that table's columns that could be features."""
    output: Output = "probability"

    @classmethod
    def of(cls, model: Any, data: Any, explain: Any, output: Output) -> Self:
        """A model that names its columns is given only those."""
        if needs_training(model):
            raise InputError("shares are those of a model as it is, and this one is not fitted.\nGive a fitted model.")
        table = as_frame(data, "data")
        columns = [str(column) for column in table.columns]
        if isinstance(data, pd.DataFrame) and (names := feature_names(model)):
            table = data = data.iloc[:, column_indices(names, data.columns, "data")]
        return cls(model, data, explain, [str(column) for column in table.columns], columns, output)


@dataclass(frozen=True, slots=True)
class Sampling:
    """Which rows are explained, and which training rows each of them meets."""

    chosen: Indices
    labels: pd.Index
    background_size: int
    seed: int
    order: str
    """Leaves out the cells, since a table that gained a column has the same rows. A paired interval holds for any."""

    @classmethod
    def of(cls, version: Version, rows: int | None, background_size: int, seed: int) -> Self:
        require_whole(2, 5000, rows=USUAL_ROWS if rows is None else rows)
        require_whole(10, 5000, background_size=background_size)
        source = as_frame(version.data if version.explain is None else version.explain, "explain")
        chosen = np.random.default_rng([seed, 0]).permutation(len(source))[: rows or USUAL_ROWS]
        return cls(chosen, source.index[chosen], background_size, seed, order_digest(len(source), chosen))


@dataclass(frozen=True, slots=True)
class Attributions:
    """Shapley values against the whole training set, as (rows, features): exact, or the mean of `draws` estimates."""

    values: Floats
    squares: Floats
    """The mean square of those estimates."""
    draws: Indices
    """For each row; 0 if exact."""

    @property
    def is_exact(self) -> bool:
        return not self.draws.any()

    @property
    def margin(self) -> Floats:
        if self.is_exact:
            return np.zeros_like(self.values)
        return _STANDARD_ERRORS * np.sqrt(np.maximum(self.squares - self.values**2, 0) / (self.draws[:, None] - 1))

    def joined(self, which: Indices, more: "Attributions") -> "Attributions":
        """With `more` draws for the rows `which`."""
        values, squares, draws = self.values.copy(), self.squares.copy(), self.draws.copy()
        draws[which] += more.draws
        weight = (more.draws / draws[which])[:, None]
        values[which] += weight * (more.values - values[which])
        squares[which] += weight * (more.squares - squares[which])
        return Attributions(values, squares, draws)


@dataclass(frozen=True)
class VersionGames:
    """A version's games, with attributions laid out under `features`. Those that it does not take get 0."""

    games: Games
    training: Floats
    places: Indices
    features: list[str]
    sampling: Sampling
    unseen: pd.DataFrame

    @classmethod
    def of(
        cls, version: Version, features: Sequence[str], sampling: Sampling, explain_class: Any, jobs: int | None
    ) -> Self:
        given = {} if version.explain is None else {"explain": version.explain}
        coding, codes = Coding.of(version.data, given)
        training, rows = codes[0], codes[-1][sampling.chosen]
        if len(training) < _FEWEST_ROWS:
            raise InputError(
                f"data has only {len(training)} rows.\nGive the training table, of {_FEWEST_ROWS} or more."
            )
        unseen = ModelInput.of(version.model, coding).unseen(training, explain=rows)
        predictor = as_predictor(version.model, coding, np.concatenate([training, rows]), jobs, version.output)
        games = Games.of(predictor, rows, predictor.outputs_for(predictor(rows), explain_class))
        places = pd.Index(features).get_indexer(pd.Index(version.features))
        return cls(games, training, places, list(features), sampling, unseen)

    def explaining(self, outputs: Indices) -> Self:
        return replace(self, games=replace(self.games, outputs=outputs))

    def attributions(self) -> Attributions:
        if (exact := self.games.exact_values(self.training)) is None:
            return self.sampled(np.arange(len(self.games)), self.sampling.background_size, stream=0)
        values = self._laid_out(exact)
        return Attributions(values, values**2, np.zeros(len(values), dtype=np.intp))

    @cached_property
    def _controls(self) -> Controls:
        return Controls.of(self.games, self.training)

    def sampled(self, which: Indices, size: int, stream: int, *, plain: bool = False) -> Attributions:
        """Each row draws its own background, so that the spread between rows includes that of backgrounds.

        A `plain` run is as noisy as shap's would be.
        """
        drawing, walking = (np.random.default_rng([self.sampling.seed, 1, stream, part]) for part in range(2))
        drawn = drawing.integers(len(self.training), size=(len(which), size))
        moments = np.empty((2, len(which), self.games.players))
        for part in blocks(len(which), max(1, _CELLS_AT_ONCE // (size * len(self.games.model.owner)))):
            pairs = self.games.take(which[part]).own_pair_values(self.training[drawn[part]], walking)
            pairs = pairs if plain else self._controls.steadied(pairs, which[part], drawn[part])
            moments[:, part] = pairs.mean(axis=2), (pairs**2).mean(axis=2)
        return Attributions(self._laid_out(moments[0]), self._laid_out(moments[1]), np.full(len(which), size))

    def _laid_out(self, values: Floats) -> Floats:
        wide = np.zeros((len(values), len(self.features)))
        wide[:, self.places] = values
        return wide
