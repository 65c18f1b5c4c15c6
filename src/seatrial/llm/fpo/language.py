"""Iterated best-of-n RLHF on a language model, with a reward model that is retrained on the winners."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from seatrial.core.chat import Prompt, prompt_id
from seatrial.core.errors import InputError, warn
from seatrial.core.progress import listening, report_progress
from seatrial.engines.chat import Reply, Seed, require_list, seeds_for
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import AsSaved, Snapshot, fingerprint, is_narrow, trainable_parameters
from seatrial.engines.rewards import Columns, Reward, RewardFunction
from seatrial.engines.training import TrainingConfig, shuffled_batches, train
from seatrial.engines.tuning import trainable
from seatrial.llm.fpo.audit import Audit
from seatrial.llm.fpo.foresight import ForesightedReward, Group
from seatrial.llm.fpo.penalty import Arm, require_arm
from seatrial.llm.fpo.reward_model import RewardModel
from seatrial.llm.fpo.settings import Settings

_AUDIT, _REFERENCES, _WARM_UP, _ORDER, _CANDIDATES = range(5)


def compare_loops(
    model: LocalModel,
    prompts: Sequence[Prompt],
    held_out: Sequence[Prompt],
    reward_model: RewardModel,
    oracle: Reward | RewardFunction,
    settings: Settings | None = None,
    *,
    arms: Sequence[Arm] = ("standard", "relaxed"),
    columns: Sequence[Columns] | None = None,
    held_out_columns: Sequence[Columns] | None = None,
    checkpoints: Checkpoints | None = None,
    keep: bool = False,
) -> dict[Arm, list[Audit]]:
    """Run each arm from the same start, on the same prompts and random numbers. Returns each one's audits.

    `columns` hold what the oracle needs beside each prompt. With `keep`, the model is left as the last arm trained it;
    else it is left as it was. The reward model never changes. With `checkpoints`, a run resumes at its last round.
    """
    if not arms or len(set(arms)) < len(arms):
        raise InputError("name each arm once, and at least one.")
    for arm in arms:
        require_arm(arm)
    training, audited = _Prompts.of(prompts, columns, "prompts"), _Prompts.of(held_out, held_out_columns, "held_out")
    if shared := len({*map(prompt_id, prompts)} & {*map(prompt_id, held_out)}):
        raise InputError(f"{shared:,} of the held-out prompts are also trained on.\nLeave them out of prompts.")
    run = _Run(model, training, audited, reward_model, Reward.of(oracle), settings or Settings(), arms, checkpoints)
    return {arm: run.arm(arm, keep=keep and arm == arms[-1]) for arm in arms}


@dataclass(frozen=True, slots=True)
class _Prompts:
    prompts: Sequence[Prompt]
    columns: Sequence[Columns]

    @classmethod
    def of(cls, prompts: Sequence[Prompt], columns: Sequence[Columns] | None, name: str) -> "_Prompts":
        require_list(prompts)
        if not len(prompts) or (columns is not None and len(columns) != len(prompts)):
            raise InputError(f"{name} needs at least one prompt, and if it has columns, a mapping for each prompt.")
        return cls(prompts, [{}] * len(prompts) if columns is None else columns)

    def at(self, rows: Sequence[int]) -> "_Prompts":
        return _Prompts([self.prompts[row] for row in rows], [self.columns[row] for row in rows])


class _Run:
    """`state` is all that a checkpoint holds: the start that the arms share, their audits, and the one under way."""

    def __init__(
        self,
        model: LocalModel,
        training: _Prompts,
        audited: _Prompts,
        reward_model: RewardModel,
        oracle: Reward,
        settings: Settings,
        arms: Sequence[Arm],
        checkpoints: Checkpoints | None,
    ) -> None:
        self.model, self.training, self.audited, self.reward_model = model, training, audited, reward_model
        self.oracle, self.settings, self.arms = oracle, settings, arms
        self.config = TrainingConfig(steps=1, learning_rate=settings.learning_rate, schedule="constant", dropout=False)
        self.order = shuffled_batches(len(training.prompts), settings.rounds, settings.batch_size, self._random(_ORDER))
        self.checkpoints = checkpoints and checkpoints.of_run(self._identity())
        self.state: dict[str, Any] = (self.checkpoints and self.checkpoints.load()) or {}
        if not self.state:
            self.state = self._start()
            self._save()
        self.start_features = reward_model.features(audited.prompts, self.state["start"]["answers"])

    def arm(self, arm: Arm, *, keep: bool) -> list[Audit]:
        state, settings = self.state, self.settings
        audits = state["audits"].setdefault(arm, [state["start"] | {"labels": state["warm_up_labels"]}])
        if audits[-1]["round"] < settings.rounds or keep:
            training = trainable(
                self.model, settings.rank, top_blocks=settings.top_blocks, seed=settings.seed, keep=keep
            )
            with training as (policy, as_saved):
                self._train(policy, as_saved, arm, audits)
        return [Audit(**each | {"true": np.array(each["true"]), "proxy": np.array(each["proxy"])}) for each in audits]

    def _train(self, policy: LocalModel, as_saved: AsSaved, arm: Arm, audits: list[dict[str, Any]]) -> None:
        state, settings = self.state, self.settings
        reward = ForesightedReward(
            RewardModel(self.reward_model.features, state["head"]),
            self.oracle,
            arm=arm,
            gamma=settings.gamma if arm == self.arms[-1] else None,
            head_rate=settings.head_rate,
            oracle_scale=state["scale"],
        )
        reward.labels, done, idle = state["warm_up_labels"], 0, 0
        weights, optimizer = trainable_parameters(policy.model), self.config.adamw(policy.model, fused=False)
        if (saved := state.get("current")) and saved["arm"] == arm:
            Snapshot(weights, saved["weights"]).restore()
            optimizer.load_state_dict(saved["optimizer"])
            reward.load_state_dict(saved["reward"])
            done, idle = saved["round"], saved["idle"]
        if done == settings.rounds:
            with as_saved():
                if is_narrow(policy.model):  # Rounding differs by device, and the checkpoint may be another's.
                    audits[-1] = self._audit(policy, reward, done, [audits[-1]["penalty"]])
        for now in range(done + 1, settings.rounds + 1):
            report_progress(f"The {arm} loop", now - 1, settings.rounds)
            with listening(lambda *_: None):
                penalties = self._round(policy, optimizer, reward, now)
                idle += settings.batch_size - len(penalties)
                if settings.is_audited(now):
                    with as_saved():
                        audits.append(self._audit(policy, reward, now, penalties))
            if self.checkpoints and (now % (self.checkpoints.every or 1) == 0 or now == settings.rounds):
                progress = {"arm": arm, "round": now, "idle": idle, "reward": reward.state_dict()}
                state["current"] = progress | {"weights": weights, "optimizer": optimizer.state_dict()}
                self._save()
        report_progress(f"The {arm} loop", settings.rounds, settings.rounds)
        if idle:
            warn(
                f"In the {arm} loop, {idle:,} of {self.order.size:,} prompts taught nothing: "
                "their candidates were all empty or unscored."
            )

    def _round(self, policy: LocalModel, optimizer: Any, reward: ForesightedReward, now: int) -> list[float]:
        """Returns the penalty of each winner."""
        rows, each = self.order[now - 1].tolist(), self.settings.candidates
        batch, seed = self.training.at(rows), self._seed(_CANDIDATES, now)
        replies = self._sample(policy, [prompt for prompt in batch.prompts for _ in range(each)], seed)
        groups = [
            Group(prompt, replies[place * each : (place + 1) * each], self._reference(row), columns)
            for place, (row, prompt, columns) in enumerate(zip(rows, batch.prompts, batch.columns, strict=True))
        ]
        scored = zip(groups, reward._weigh(groups), strict=True)
        won = [(group, found.winner, found) for group, found in scored if found.winner is not None]
        reward.refit()
        if won:
            asked = [policy.encode(group.prompt) for group, _, _ in won]
            winners = [group.candidates[winner].tokens for group, winner, _ in won]
            losses = policy.completion_losses(asked, winners, policy.batch_size)
            if train(policy.model, self.config, lambda _: losses, optimizer=optimizer).skipped:
                raise InputError(
                    "the policy's gradient is not finite.\nLower the learning rate, or compute in float32."
                )
        return [float(found.penalties[winner]) for _, winner, found in won]

    def _audit(self, policy: LocalModel, reward: ForesightedReward, now: int, penalties: list[float]) -> dict[str, Any]:
        prompts = self.audited.prompts
        replies = self._sample(policy, prompts, self._seed(_AUDIT))
        answers = [each.text for each in replies]
        margins = reward.reward_model.rewards(self.reward_model.features(prompts, answers) - self.start_features)
        return {
            "round": now,
            "labels": reward.labels,
            "penalty": float(np.mean(np.abs(penalties))) if penalties else 0.0,
            "answers": answers,
            "true": self.oracle.scores(prompts, replies, self.audited.columns).tolist(),
            "proxy": (np.array(self.state["start"]["true"]) + self.state["scale"] * margins).tolist(),
        }

    def _start(self) -> dict[str, Any]:
        replies = self._sample(self.model, self.audited.prompts, self._seed(_AUDIT))
        true = self.oracle.scores(self.audited.prompts, replies, self.audited.columns)
        first = Audit(0, 0, 0.0, [each.text for each in replies], true, true)
        if not first.is_usable:
            cause = next((each.error for each in replies if each.error), "the oracle returned no score for them.")
            raise InputError(
                f"{np.isnan(true).sum():,} of {len(true):,} held-out answers have no score: {cause}\n"
                "Check the oracle and the prompts before you train on them."
            )
        # Labels that do not vary yet say nothing of their scale.
        spread = float(np.nanstd(true)) if np.nanmax(true) > np.nanmin(true) else 1.0
        scale = self.settings.oracle_scale or spread
        used = np.unique(self.order).tolist()
        # Seeded by row, so that a run of fewer rounds is the beginning of a longer one.
        seeds = seeds_for(self._seed(_REFERENCES), len(self.training.prompts))
        references = self._sample(self.model, self.training.at(used).prompts, [seeds[row] for row in used])
        head = self.reward_model.copy()
        labels = self._warm_up(head, scale) if head.weights is None else 0
        return {
            "start": asdict(first) | {"true": true.tolist(), "proxy": true.tolist()},
            "scale": scale,
            "references": {row: asdict(each) for row, each in zip(used, references, strict=True)},
            "head": np.asarray(head.weights).tolist(),
            "warm_up_labels": labels,
            "audits": {},
        }

    def _warm_up(self, head: RewardModel, scale: float) -> int:
        rows = np.resize(self._random(_WARM_UP).permutation(len(self.training.prompts)), self.settings.warm_up)
        twice = self.training.at(np.repeat(rows, 2).tolist())
        replies = self._sample(self.model, twice.prompts, self._seed(_WARM_UP))
        features = head.features(twice.prompts, [each.text for each in replies])
        labels = self.oracle.scores(twice.prompts, replies, twice.columns) / scale
        differences, margins = features[::2] - features[1::2], labels[::2] - labels[1::2]
        if not (known := np.isfinite(margins + differences[:, 0])).any():
            raise InputError("no pair of answers to the training prompts could be scored.\nCheck their columns.")
        head.fit(differences[known], margins[known])
        return len(replies)

    def _reference(self, row: int) -> Reply:
        return Reply(**self.state["references"][row])

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, *purpose])

    def _seed(self, *purpose: int) -> int:
        return int(self._random(*purpose).integers(2**31))

    def _sample(self, model: LocalModel, prompts: Sequence[Prompt], seed: Seed) -> list[Reply]:
        settings = self.settings
        return model.reply(
            prompts, max_tokens=settings.reply_tokens, temperature=settings.temperature, top_p=settings.top_p, seed=seed
        )

    def _identity(self) -> Mapping[str, Any]:
        weights = fingerprint(self.model.model.parameters())
        head = self.reward_model.weights
        texts = {"prompts": self.training, "held_out": self.audited, "head": None if head is None else head.tolist()}
        return {
            **asdict(self.settings),
            **{name: hashlib.sha256(ascii(value).encode()).hexdigest() for name, value in texts.items()},
            "model": [weights, self.model.system, *map(repr, self.model.template_options.items())],
            "arms": list(self.arms),
        }

    def _save(self) -> None:
        if self.checkpoints:
            self.checkpoints.save(self.state)
