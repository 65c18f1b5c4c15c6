"""Iterated best-of-n RLHF on a language model, with a reward model that is retrained on the winners."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.chat import Prompt, prompt_id
from seatrial.core.checks import require_choice, require_positive, require_range, require_within
from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.progress import listening, report_progress
from seatrial.core.wording import count
from seatrial.engines.chat import Reply, Seed, require_list, seeds_for
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.execution import Execution, checkpoints_of, configured
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import AsSaved, fingerprint, is_narrow, trainable_parameters
from seatrial.engines.rewards import Columns, Reward, RewardFunction, as_records
from seatrial.engines.sharding import assign
from seatrial.engines.training import TrainingConfig, restore_optimizer, shuffled_batches, train
from seatrial.engines.tuning import RejectedError, completion_terms, require_room_for, trainable
from seatrial.llm.fpo.audits import Audit, LoopComparison
from seatrial.llm.fpo.foresight import ForesightedReward, Group
from seatrial.llm.fpo.penalty import Arm, Floats
from seatrial.llm.fpo.reward_model import RewardModel

_AUDIT, _REFERENCES, _WARM_UP, _ORDER, _CANDIDATES = range(5)
MAX_ANSWERS, _MOST_HELD_OUT, _PROBES = 10_000_000, 200, 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Each of the `rounds` samples `candidates` answers to each of `batch_size` prompts, and updates both models once.

    Answers have at most `reply_tokens`, and are sampled at this `temperature` and `top_p`, from this `seed`. The policy
    trains with AdamW at this `learning_rate`. `head_rate` is the reward model's step size, relative to its features.
    """

    rounds: int = 125
    batch_size: int = 4
    candidates: int = 8
    reply_tokens: int = 32
    temperature: float = 0.8
    top_p: float = 0.9
    gamma: float | None = None
    """The penalty's weight in the last arm. By default 8 if relaxed, and 1 if practical."""
    learning_rate: float = 2e-4
    lora_rank: int | None = 16
    """The rank of the LoRA adapter. `None` trains every weight."""
    top_blocks: int | None = None
    """Adapt only so many of the top blocks."""
    head_rate: float = 1.0
    oracle_scale: float | None = None
    """The difference in the oracle's score that counts as one logit. By default its spread on the starting model."""
    warm_up: int = 64
    """How many pairs of the starting model's answers an untrained head is first fitted to."""
    audits: int = 10
    """How often the held-out prompts are scored after the start, evenly over the rounds."""
    seed: int = 0

    def __post_init__(self) -> None:
        require_range(0, gamma=self.gamma, head_rate=self.head_rate, seed=self.seed)
        require_range(1, rounds=self.rounds, batch_size=self.batch_size, reply_tokens=self.reply_tokens)
        require_range(1, warm_up=self.warm_up, audits=self.audits, top_blocks=self.top_blocks, lora_rank=self.lora_rank)
        require_range(2, candidates=self.candidates)
        require_positive(temperature=self.temperature, top_p=self.top_p)
        require_positive(learning_rate=self.learning_rate, oracle_scale=self.oracle_scale)
        if self.top_blocks and not self.lora_rank:
            raise InputError(f"{argument('top_blocks')} places adapters, and full fine-tuning has none.\nLeave it out.")
        answers, remedy = self.rounds * self.batch_size * self.candidates, f"Lower {argument('rounds')}"
        require_within(answers, MAX_ANSWERS, where="a loop", unit="answers", remedy=f"{remedy} or the batch size.")


def compare_loops(
    model: LocalModel,
    prompts: Sequence[Prompt],
    held_out: Sequence[Prompt] | None,
    reward_model: RewardModel,
    oracle: Reward | RewardFunction,
    settings: Settings | None = None,
    *,
    arms: Sequence[Arm] = ("standard", "relaxed"),
    columns: Sequence[Columns] | None = None,
    held_out_columns: Sequence[Columns] | None = None,
    checkpoints: Checkpoints | None = None,
    execution: Execution | None = None,
    keep: bool = False,
    keep_worse: bool = False,
) -> LoopComparison:
    """Train `model` in each arm from the same start, on the same `prompts` and random numbers, and audit it as it goes.

    Args:
        held_out: The prompts to audit, which are never trained on. `None` takes a fifth of `prompts`, at most 200.
        reward_model: What each arm retrains a copy of.
        oracle: The reward function that stands for people's judgement.
        settings: The loop's sizes and rates.
        arms: Any of "standard", "practical", "relaxed" and "labels-only". The last is the one under test.
        columns: For each prompt, what else the oracle reads, by name.
        held_out_columns: The same for `held_out`.
        checkpoints: Where to save each round. A run that finds its own checkpoint resumes.
        execution: How to save memory in training. Its checkpoint folder serves if there are no `checkpoints`.
        keep: Leave `model` as the last arm trained it, unless its true reward fell. Else it is left as it was.
        keep_worse: With `keep`, keep the trained weights even then.
    """
    if not arms or len(set(arms)) < len(arms):
        raise InputError("name each arm once, and at least one.")
    for arm in arms:
        require_choice(Arm, arm=arm)
    given = _Prompts.of(prompts, columns, "prompts")
    unseen = given if held_out is None else _Prompts.of(held_out, held_out_columns, "held_out")
    training, audited = map(_Prompts.at, (given, unseen), split_rows(prompts, held_out))
    how = settings or Settings(), arms, checkpoints or checkpoints_of(execution), execution
    run = _Run(model, training, audited, reward_model, Reward.of(oracle), *how)
    audits = {arm: run.arm(arm, keep=keep and arm == arms[-1], keep_worse=keep_worse) for arm in arms}
    return LoopComparison(audits, audited.prompts, keep_worse)


@dataclass(frozen=True, slots=True)
class _Prompts:
    """Stored checkpoints hold a digest of its `repr`, so its name and fields must stay."""

    prompts: Sequence[Prompt]
    columns: Sequence[Columns]

    @classmethod
    def of(cls, prompts: Sequence[Prompt], columns: Sequence[Columns] | None, name: str) -> "_Prompts":
        require_list(prompts)
        if not len(prompts) or (columns is not None and len(columns) != len(prompts)):
            raise InputError(f"{name} needs at least one prompt, and if it has columns, a mapping for each prompt.")
        return cls(list(prompts), as_records(columns, len(prompts)))

    def at(self, rows: Sequence[int]) -> "_Prompts":
        return _Prompts([self.prompts[row] for row in rows], [self.columns[row] for row in rows])


def split_rows(prompts: Sequence[Prompt], held_out: Sequence[Prompt] | None) -> tuple[list[int], list[int]]:
    """The rows to train on, and those to audit: of `held_out`, if any. None is on both sides, or audited twice."""
    rows = {prompt_id(prompt): row for row, prompt in enumerate(prompts if held_out is None else held_out)}
    if held_out is None:
        rows = {key: rows[key] for key in sorted(rows)[: min(_MOST_HELD_OUT, len(rows) // 5)]}
    training = [row for row, prompt in enumerate(prompts) if prompt_id(prompt) not in rows]
    if len(rows) < 2 or not training:
        raise InputError(
            f"prompts: that leaves {len(training):,} to train on and {len(rows):,} to audit.\n"
            f"Give at least 10 distinct prompts, or at least 2 others with {argument('held_out')}."
        )
    if held_out is not None and (shared := len(prompts) - len(training)):
        warn(f"{shared:,} prompts are also held out, and were not trained on.")
    if held_out is not None and (repeats := len(held_out) - len(rows)):
        warn(f"Not audited, since another held-out prompt has the same request: {count(repeats, 'prompt')}.")
    return training, list(rows.values())


def _restored(audit: dict[str, Any]) -> Audit:
    return replace(Audit(**audit), true=np.array(audit["true"]), proxy=np.array(audit["proxy"]))


@dataclass
class _Run:
    """`state` is all that a checkpoint holds: the start that the arms share, their audits, and the one under way."""

    model: LocalModel
    training: _Prompts
    audited: _Prompts
    reward_model: RewardModel
    oracle: Reward
    settings: Settings
    arms: Sequence[Arm]
    checkpoints: Checkpoints | None
    execution: Execution | None

    def __post_init__(self) -> None:
        settings, size = self.settings, len(self.training.prompts)
        sizes: dict[str, Any] = {"batch_size": settings.batch_size, "learning_rate": settings.learning_rate}
        config = configured(TrainingConfig(steps=1, schedule="constant", dropout=False, **sizes), self.execution)
        self.config = replace(config, micro_batch_size=config.micro_batch_size or self.model.batch_size)
        self.order = shuffled_batches(size, settings.rounds, settings.batch_size, self._random(_ORDER))
        self.checkpoints = self.checkpoints and self.checkpoints.of_run(self._identity())
        self.state: dict[str, Any] = (self.checkpoints and self.checkpoints.load()) or {}
        if not self.state:
            self.state = self._start()
        self.start_features = self.reward_model.features(self.audited.prompts, self.state["start"]["answers"])
        if self.checkpoints:
            self._require_same_scorers(self.checkpoints)

    def _require_same_scorers(self, checkpoints: Checkpoints) -> None:
        """Functions have no identity to store, so the checkpoint keeps what they make of some of the first answers."""
        first = self.audited.at(range(min(_PROBES, len(self.audited.prompts))))
        replies = list(map(Reply.of, self.state["start"]["answers"][:_PROBES]))

        def probed() -> Floats:
            scores = self.oracle.scores(first.prompts, replies, first.columns)
            return np.array([scores, np.abs(self.start_features[:_PROBES]).sum(axis=1)])

        def differs(now: Floats, before: Floats) -> Any:
            slack = 0.01 * np.nan_to_num(np.abs(before)).max(axis=1, keepdims=True)  # Devices round differently.
            return ~np.isclose(now, before, rtol=0, atol=slack, equal_nan=True)

        now = probed()
        if "probes" not in self.state:
            self.state["probes"] = now.tolist()
            self._save()
        # An oracle that disagrees with itself, such as a judge that samples, cannot be told from another.
        elif differs(now, np.array(self.state["probes"])).mean(axis=1).max() > 0.1 and not differs(now, probed()).any():
            raise InputError(
                f"{shown(checkpoints.file)} is the checkpoint of a run with another oracle or reward model.\n"
                "Delete it to start again, or choose another folder."
            )

    def arm(self, arm: Arm, *, keep: bool, keep_worse: bool) -> list[Audit]:
        state, settings = self.state, self.settings
        audits = state["audits"].setdefault(arm, [state["start"] | {"labels": state["warm_up_labels"]}])
        if audits[-1]["round"] < settings.rounds or keep:
            training = trainable(
                self.model, settings.lora_rank, top_blocks=settings.top_blocks, seed=settings.seed, keep=keep
            )
            with suppress(RejectedError), training as (policy, as_saved):
                self._train(policy, as_saved, arm, audits)
                if not keep_worse and _restored(audits[-1]).harm_since(_restored(audits[0])):
                    raise RejectedError
        return list(map(_restored, audits))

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
            assign(weights, saved["weights"])
            restore_optimizer(optimizer, saved["optimizer"])
            reward.load_state_dict(saved["reward"])
            done, idle = saved["round"], saved["idle"]
        if done == settings.rounds:
            with as_saved():
                if is_narrow(policy.model):  # Rounding differs by device, and the checkpoint may be another's.
                    audits[-1] = self._audit(policy, reward, done, [audits[-1]["penalty"]])
        lengths = [len(policy.encode(each)) + settings.reply_tokens for each in self.training.prompts]
        fitting = [min(length, policy.context) for length in lengths]
        require_room_for(policy, self.config, fitting, [settings.reply_tokens])
        saved_at = time.monotonic()
        for now in range(done + 1, settings.rounds + 1):
            report_progress(f"The {arm} loop", now - 1, settings.rounds)
            with listening(lambda *_: None):
                penalties = self._round(policy, optimizer, reward, now)
                idle += settings.batch_size - len(penalties)
                if now * settings.audits // settings.rounds > (now - 1) * settings.audits // settings.rounds:
                    with as_saved():
                        audits.append(self._audit(policy, reward, now, penalties))
            if self.checkpoints and (now == settings.rounds or self.checkpoints.is_due(time.monotonic() - saved_at, 0)):
                saved_at = time.monotonic()
                progress = {"arm": arm, "round": now, "idle": idle, "reward": reward.state_dict()}
                state["current"] = progress | {"weights": weights, "optimizer": optimizer.state_dict()}
                self._save()
        report_progress(f"The {arm} loop", settings.rounds, settings.rounds)
        if idle:
            warn(
                f"In the {arm} loop, {idle:,} of {self.order.size:,} prompts taught nothing: "
                "their candidates were all empty or unscored, or the starting model's answer was unscored."
            )

    def _round(self, policy: LocalModel, optimizer: Any, reward: ForesightedReward, now: int) -> list[float]:
        """Returns the penalty of each winner."""
        rows, size = self.order[now - 1].tolist(), self.settings.candidates
        batch, seed = self.training.at(rows), self._seed(_CANDIDATES, now)
        replies = self._sample(policy, [prompt for prompt in batch.prompts for _ in range(size)], seed)
        references = [Reply(**self.state["references"][row]) for row in rows]
        candidates = [replies[start : start + size] for start in range(0, len(replies), size)]
        reward._score_groups(list(map(Group, batch.prompts, candidates, references, batch.columns)))
        winners = reward._winners
        reward.refit()
        if winners:
            asked = [policy.encode(each.group.prompt) for each in winners]
            losses = completion_terms(policy, asked, [each.reply.tokens for each in winners])
            if train(policy.model, self.config, lambda _: losses, optimizer=optimizer).skipped:
                raise InputError(
                    "the policy's gradient is not finite.\nLower the learning rate, or compute in float32."
                )
        return [each.penalty for each in winners]

    def _audit(self, policy: LocalModel, reward: ForesightedReward, now: int, penalties: list[float]) -> dict[str, Any]:
        prompts = self.audited.prompts
        replies = self._sample(policy, prompts, self._seed(_AUDIT))
        answers = [each.text for each in replies]
        margins = reward.reward_model._rewards(self.reward_model.features(prompts, answers) - self.start_features)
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
        head = RewardModel(self.reward_model.features, self.reward_model.weights)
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
        head._fit(differences[known], margins[known])
        return len(replies)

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
        settings = asdict(self.settings)
        return {
            "rank": settings.pop("lora_rank") or 0,  # As version 1 of the checkpoint has it.
            **settings,
            **{name: hashlib.sha256(ascii(value).encode()).hexdigest() for name, value in texts.items()},
            "model": [weights, self.model.system, *map(repr, self.model.template_options.items())],
            "arms": list(self.arms),
        } | ({"bfloat16": True} if self.config.bfloat16 else {})

    def _save(self) -> None:
        if self.checkpoints:
            self.checkpoints.save(self.state)
