"""The foresighted score of sampled answers, and the refit of the reward model on the winners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seatrial.core.chat import Prompt, as_messages, completion_text
from seatrial.core.checks import require_choice, require_positive, require_range
from seatrial.core.errors import InputError
from seatrial.engines.chat import Reply
from seatrial.engines.rewards import Columns, Reward, RewardFunction
from seatrial.llm.fpo.penalty import NEEDS_LABELS, Arm, Floats, overconfidence, penalty, self_influence
from seatrial.llm.fpo.reward_model import RewardModel

GAMMA: Mapping[Arm, float] = {"standard": 0.0, "practical": 1.0, "relaxed": 8.0, "labels-only": 0.0}
REFERENCE = "reference"


@dataclass(frozen=True, slots=True)
class Group:
    """A prompt, the policy's candidate answers, and the starting model's answer."""

    prompt: Prompt
    candidates: Sequence[Reply]
    reference: Reply
    columns: Columns


@dataclass(frozen=True, slots=True)
class Winner:
    """A group's best candidate that is not empty, which both models learn from."""

    group: Group
    reply: Reply
    penalty: float
    difference: Floats
    """Its features less the reference's."""
    margin: float | None
    """U - U', if scoring has already paid for it."""


class ForesightedReward:
    """A reward model less FPO's penalty, for the `reward_funcs` of TRL's trainers.

    The data set needs a `reference` column: an answer of the starting model to each prompt. `callback()` refits the
    head of `reward_model`, in place, on each prompt's best completion against its reference.

    Args:
        oracle: The reward function that labels answers.
        arm: "relaxed" scores r - gamma c k, and "practical" r - gamma k, which needs no labels.
        gamma: The weight of the penalty: by default 8 if relaxed, and 1 if practical.
        head_rate: The head's step size, relative to the size of its features.
        oracle_scale: The difference in the oracle's score that counts as one logit.
    """

    def __init__(
        self,
        reward_model: RewardModel,
        oracle: Reward | RewardFunction | None = None,
        *,
        arm: Arm = "relaxed",
        gamma: float | None = None,
        head_rate: float = 1.0,
        oracle_scale: float = 1.0,
    ) -> None:
        require_choice(Arm, arm=arm)
        require_range(0, gamma=gamma, head_rate=head_rate)
        require_positive(oracle_scale=oracle_scale)
        if oracle is None and arm in NEEDS_LABELS:
            raise InputError(f'the {arm} score needs labels.\nGive an oracle, or choose arm="practical".')
        self.reward_model, self.arm, self.gamma = reward_model, arm, GAMMA[arm] if gamma is None else gamma
        self.head_rate, self.oracle_scale, self.__name__ = head_rate, oracle_scale, "foresighted"
        self.labels = 0
        """How many answers the oracle has been asked to score."""
        self._oracle = None if oracle is None else Reward.of(oracle)
        self._winners: list[Winner] = []
        self._references: tuple[Any, int] = 0.0, 0
        """The sum of the features of the references so far, and their count."""
        self._references_at_refit: tuple[Any, int] = self._references

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Any], **given: Any) -> list[float | None]:
        columns = {
            name: values
            for name, values in given.items()
            if isinstance(values, list | tuple) and len(values) == len(prompts) and name != "completion_ids"
        }
        if REFERENCE not in columns or any(each is None for each in columns[REFERENCE]):
            raise InputError(
                f'the foresighted reward needs a "{REFERENCE}" for each prompt.\n'
                "Add that column to the data set: an answer of the starting model to the prompt."
            )
        references = list(map(completion_text, columns[REFERENCE]))
        rows_of: dict[str, list[int]] = {}
        for row, (prompt, reference) in enumerate(zip(prompts, references, strict=True)):
            record = [values[row] for values in columns.values()]
            rows_of.setdefault(repr((as_messages(prompt), reference, record)), []).append(row)
        groups = [
            Group(
                prompts[rows[0]],
                [Reply.of(completion_text(completions[row])) for row in rows],
                Reply.of(references[rows[0]]),
                {name: values[rows[0]] for name, values in columns.items()},
            )
            for rows in rows_of.values()
        ]
        scores = np.full(len(prompts), np.nan)
        for rows, own in zip(rows_of.values(), self._score_groups(groups), strict=True):
            scores[rows] = own
        return [None if np.isnan(each) else float(each) for each in scores]

    def refit(self) -> None:
        """One step of the head on the winners since the last refit. It labels those that have no label yet."""
        winners = [each for each in self._winners if np.isfinite(each.difference).all()]
        self._winners, self._references_at_refit = [], self._references
        asked = self._label([(each.group, [each.reply]) for each in winners if each.margin is None])
        bought = iter(each[0] for each in asked)
        margins = np.array([next(bought) if each.margin is None else each.margin for each in winners])
        if (known := np.isfinite(margins)).any():
            differences = np.array([each.difference for each in winners])
            self.reward_model._step(differences[known], margins[known], self.head_rate)

    def callback(self) -> Any:
        """For a trainer's `callbacks`: refits after each step, and keeps the head in the trainer's checkpoints."""
        from seatrial.llm.fpo.callback import Refit

        self._require_oracle()
        return Refit(self)

    def state_dict(self) -> dict[str, Any]:
        """The head, the label count and the references' mean, as JSON values."""
        weights = self.reward_model.weights
        return {
            "weights": None if weights is None else weights.tolist(),
            "reference_sum": np.asarray(self._references[0]).tolist(),
            "reference_count": self._references[1],
            "labels": self.labels,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state` that `state_dict` gave."""
        self.reward_model.weights = None if state["weights"] is None else np.array(state["weights"])
        self._references = self._references_at_refit = np.array(state["reference_sum"]), state["reference_count"]
        self.labels, self._winners = state["labels"], []

    def _discard(self) -> None:
        """Forget what was scored since the last refit."""
        self._winners, self._references = [], self._references_at_refit

    def _score_groups(self, groups: Sequence[Group]) -> list[Floats]:
        """Score the groups, and keep their winners for the next refit."""
        if not groups:
            return []
        rows = [(group.prompt, each.text) for group in groups for each in (*group.candidates, group.reference)]
        features = self.reward_model.features([prompt for prompt, _ in rows], [text for _, text in rows])
        parts = np.split(features, np.cumsum([len(group.candidates) + 1 for group in groups])[:-1])
        centre = self._centre([part[-1] for part in parts])
        margins: Sequence[Floats | None] = [None] * len(groups)
        if self.arm in NEEDS_LABELS:
            margins = self._label([(group, group.candidates) for group in groups])
        return [self._scored(*each, centre) for each in zip(groups, parts, margins, strict=True)]

    def _centre(self, references: list[Floats]) -> Any:
        """A Bradley-Terry model ignores a shift of its features, and k would not. So they count from the start's."""
        readable = [each for each in references if not np.isnan(each).any()]
        total, count = self._references = self._references[0] + sum(readable), self._references[1] + len(readable)
        return total / max(1, count)

    def _scored(self, group: Group, features: Floats, margins: Floats | None, centre: Any) -> Floats:
        rewards = self.reward_model._rewards(features)
        influence = self_influence(features[:-1] - centre, features[-1] - centre)
        if (sizes := np.abs(influence[np.isfinite(influence)])).any():
            influence = influence / sizes.mean()
        error = None if margins is None else overconfidence(rewards[:-1] - rewards[-1], margins)
        penalties = self.gamma * penalty(self.arm, influence, error)
        scores = margins if self.arm == "labels-only" and margins is not None else rewards[:-1] - penalties
        eligible = np.isfinite(scores) & np.array([bool(each.text) for each in group.candidates])
        if self._oracle and eligible.any():
            best = int(np.argmax(np.where(eligible, scores, -np.inf)))
            difference, margin = features[best] - features[-1], None if margins is None else margins[best]
            self._winners.append(Winner(group, group.candidates[best], float(penalties[best]), difference, margin))
        return scores

    def _label(self, asked: Sequence[tuple[Group, Sequence[Reply]]]) -> list[Floats]:
        """U - U' of some of each group's candidates, in one call of the oracle."""
        if not asked:
            return []
        rows = [(group, each) for group, replies in asked for each in (*replies, group.reference)]
        self.labels += len(rows)
        utilities = self._require_oracle().scores(
            [group.prompt for group, _ in rows], [each for _, each in rows], [group.columns for group, _ in rows]
        )
        parts = np.split(utilities / self.oracle_scale, np.cumsum([len(replies) + 1 for _, replies in asked])[:-1])
        return [part[:-1] - part[-1] for part in parts]

    def _require_oracle(self) -> Reward:
        if self._oracle is None:
            raise InputError("refitting the reward model needs labels.\nGive the foresighted reward an oracle.")
        return self._oracle
