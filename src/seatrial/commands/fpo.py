"""`seatrial fpo`: whether an iterated RLHF loop collapses, and whether foresight prevents that."""

import shutil
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.options import HoldsSpec, HubModel
from seatrial.commands.registry import require_extra
from seatrial.commands.rewards import RewardOptions
from seatrial.commands.training import MODEL, TUNING, SavingOptions, TuningOptions, with_model
from seatrial.core.arguments import named_as_files
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Result
from seatrial.io.digest import digest
from seatrial.io.rewards import DEFAULT_ENCODER, RewardModelSpec, RewardSpec, load_reward_model, read_scored_prompts
from seatrial.llm.fpo.meanings import METRICS, TABLES

_LOOP = {"variant", "gamma", "rounds", "compare"}
_TRAINING = {"batch_size", "candidates", "reply_tokens", "temperature", "top_p", "learning_rate", "lora_rank"}
_TRAINING |= {"top_blocks", "head_rate", "oracle_scale", "warm_up", "audits"}
_OWN = {
    "log": {"round_column", "proxy_column", "audited_column", "arm"},
    "environment": {*_LOOP, "label_noise", "seeds", "sweep"},
    "model": {*_LOOP, *_TRAINING, "prompts", "held_out", "oracle", "reward_model", "keep_worse", *TUNING},
}


class FpoOptions(TuningOptions, RewardOptions, SavingOptions):
    log: Path | None = None
    """Your own loop's log: a table with the columns round, proxy and audited (higher is better)."""
    environment: Literal["linear", "best-of-n", "neural"] | None = None
    """Simulate the loop where the truth is known (default, without a log or a model: linear)."""
    model: Annotated[str | None, HubModel] = None
    """Run the loop on this language model: a folder or a name on the hub."""
    tolerance: float = Field(default=0.15, ge=0, lt=1)
    """The share of its gain that a loop may give back before that is a collapse."""

    round_column: str | None = None
    """The log's column of rounds, if it has another name."""
    proxy_column: str | None = None
    """The log's column of the reward model's scores, if it has another name."""
    audited_column: str | None = None
    """The log's column of audited scores, if it has another name."""
    arm: str | None = None
    """Which loop to judge, if the log's column "arm" names several."""

    variant: Literal["relaxed", "practical"] = "relaxed"
    """The foresighted score: relaxed needs a label for every candidate, and practical for none."""
    gamma: float | None = Field(default=None, ge=0, le=1e6)
    """The weight of its penalty (default: the environment's own; on a model 8 if relaxed, and 1 if practical)."""
    rounds: int | None = Field(default=None, ge=1, le=100_000)
    """How many rounds (default: the environment's own, and 125 on a model)."""
    compare: list[Literal["practical", "relaxed", "labels-only"]] = Field(default=[])
    """On a model, one more arm to run beside the standard one; an environment runs all. Repeatable."""

    label_noise: float = Field(default=0.0, ge=0, le=1e6)
    """The standard deviation of the noise in an environment's labels."""
    seeds: int = Field(default=20, ge=2, le=1000)
    """How many times to run the environment, each with a seed of its own."""
    sweep: list[Annotated[float, Field(ge=0, le=1e6)]] = Field(default=[], max_length=50)
    """Another gamma to try in the environment. Repeatable."""

    prompts: Path | None = None
    """The prompts to train on, with any columns that the oracle needs."""
    held_out: Path | None = None
    """The prompts to audit on (default: a fifth of the prompts, at most 200, which training then leaves out)."""
    oracle: Annotated[RewardSpec, HoldsSpec] = None
    """What stands for people's judgement: python:FILE.py:FUNCTION, classifier:MODEL, judge:RUBRIC_FILE or a rule."""
    reward_model: Annotated[RewardModelSpec, HoldsSpec] = f"encoder:{DEFAULT_ENCODER}"
    """What the loop retrains: the head of classifier:MODEL, or a new head on encoder:MODEL or on `words`."""
    batch_size: int = Field(default=4, ge=1, le=1024)
    """How many prompts each round takes."""
    candidates: int = Field(default=8, ge=2, le=256)
    """How many answers are sampled for each of those prompts."""
    reply_tokens: int = Field(default=32, ge=1, le=65_536)
    """The most tokens of an answer."""
    temperature: float = Field(default=0.8, gt=0)
    """The temperature at which answers are sampled."""
    top_p: float = Field(default=0.9, gt=0, le=1)
    """The probability mass of nucleus sampling."""
    learning_rate: float = Field(default=2e-4, gt=0)
    """The learning rate of the policy model."""
    lora_rank: int | None = Field(default=None, ge=1, le=1024)
    """The rank of the LoRA adapter that is trained (default: 16)."""
    checkpoint_seconds: float | None = Field(default=None, ge=0)
    """The time between two checkpoints, from which the same command resumes (default: one after every round)."""
    top_blocks: int | None = Field(default=None, ge=1)
    """Adapt only so many of the top blocks, which is faster."""
    head_rate: float = Field(default=1.0, ge=0, le=8)
    """The reward model's step size, relative to the size of its features."""
    oracle_scale: float | None = Field(default=None, gt=0)
    """The difference in the oracle's score that counts as one logit (default: its spread on the starting model)."""
    warm_up: int = Field(default=64, ge=1, le=100_000)
    """How many labelled pairs a new head is first fitted to."""
    audits: int = Field(default=10, ge=1, le=1000)
    """How often to score the held-out prompts after the start."""

    @model_validator(mode="after")
    def _is_one_job(self) -> Self:
        if sum(each is not None for each in (self.log, self.environment, self.model)) > 1:
            raise ValueError("give only one of --log, --environment and --model.")
        job = "log" if self.log else "environment" if self.model is None else "model"
        for name in sorted(set().union(*_OWN.values()) - _OWN[job]):
            if self._changed(name):
                homes = " or ".join(f"--{mode}" for mode, names in _OWN.items() if name in names)
                raise ValueError(f"--{name.replace('_', '-')} goes with {homes}.\nGive that too, or leave it out.")
        if job == "model" and not (self.prompts and self.oracle):
            raise ValueError("--model needs --prompts FILE, and an --oracle that labels the answers.")
        return self


def run(options: FpoOptions) -> Result:
    from seatrial.io.loop_logs import read_loop_log
    from seatrial.llm.fpo import detect_collapse, simulate_arms

    if options.model is not None:
        return _train(options, options.model)
    if options.log is None:
        settings = options.named("variant", "gamma", "sweep", "label_noise", "rounds", "seeds", "seed")
        return simulate_arms(options.environment or "linear", **settings).report(tolerance=options.tolerance)
    columns = {"round": options.round_column, "proxy": options.proxy_column, "audited": options.audited_column}
    log = read_loop_log(options.log, options.table_format(), columns)
    with named_as_files(audited=shown(options.log)):
        return detect_collapse(**log, **options.named("arm", "tolerance")).report(name=options.log.name)


def _train(options: FpoOptions, name: str) -> Result:
    require_extra("llm", "A loop on a language model")
    from seatrial.engines.checkpoints import Checkpoints
    from seatrial.engines.precision import UnchangedError
    from seatrial.engines.pretrained import save_language_model
    from seatrial.llm.fpo.language import Settings, compare_loops, split_rows
    from seatrial.llm.fpo.penalty import ARMS

    assert options.prompts is not None
    out, stated = options.require_out(), options.table_format()
    file = (options.checkpoint_folder() or out) / "loop.safetensors"
    options.protect_inputs(MODEL)
    given = options.model_dump(include={*_TRAINING, "gamma", "rounds", "seed"}, exclude_none=True)
    if options.full_fine_tuning:
        given["lora_rank"] = None
    settings = Settings(**given)
    prompts, columns = read_scored_prompts(options.prompts, stated)
    held_out, held_out_columns = read_scored_prompts(options.held_out, stated) if options.held_out else (None, None)
    with named_as_files(prompts=shown(options.prompts)):
        split_rows(prompts, held_out)  # Before a large model is loaded in vain.
    oracle = options.load_reward(str(options.oracle))
    reward_model = load_reward_model(options.reward_model, options.device, options.prompts_at_once)
    others = [arm for arm in ARMS if arm in ("standard", *options.compare) and arm != options.variant]
    checkpoints = Checkpoints(file, options.checkpoint_seconds, _identity(options))
    with options.model_to_train(name, settings.lora_rank) as (model, _):
        try:
            comparison = compare_loops(
                *(model, prompts, held_out, reward_model, oracle, settings),
                arms=[*others, options.variant],
                columns=columns,
                held_out_columns=held_out_columns,
                checkpoints=checkpoints,
                execution=options.execution(),
                keep=True,
                keep_worse=options.keep_worse,
            )
        except UnchangedError:
            checkpoints.discard()
            raise
        result = comparison.report(tolerance=options.tolerance)
        if result.rejected:
            checkpoints.discard()  # It holds the rejected weights, and would block a run with other settings.
    if not result.rejected:
        copy = None if file.parent == out else partial(shutil.copyfile, file)
        result = result.replace(artifacts={"checkpoint": Artifact(file.name, copy)})
    write = partial(save_language_model, model.model, model.tokenizer)
    return with_model(result, write, rejected=result.rejected, remedy=result.remedy or "", out=out)


def _identity(options: FpoOptions) -> dict[str, object]:
    """What the loop cannot see for itself: who labels, and what the reward model reads with."""
    files = [*(path for name, path in options.input_paths() if name == "rubric_model"), *options.side_files()]
    named = ("oracle", "reward_model", "rubric_model", "rubric_base_url", "rubric_tokens")
    digests = {"the oracle's or the reward model's files": list(map(digest, files))}
    return {name: value for name, value in options.recorded().items() if name in named} | digests


def demo(folder: Path, seed: int) -> FpoOptions:
    """The linear environment, which needs no torch, and a standard loop's log to try `--log` on."""
    from seatrial.datasets import make_loop_log

    make_loop_log(seed).to_csv(folder / "loop.csv", index=False, float_format="%.3f")
    return FpoOptions(environment="linear")


COMMAND = Command(
    options=FpoOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={
        "model": "With `model`: the foresighted model and its tokenizer, for from_pretrained.",
        "checkpoint": "With `model`: the state after the last finished round, from which the same command resumes.",
    },
    imports=("seatrial.io.loop_logs", "seatrial.llm.fpo.comparison_report"),
    comparable_on=("environment", "label_noise", "oracle", "reply_tokens", "temperature", "top_p", "tolerance"),
    budget="audit more answers, or raise `seeds`",
    demo=demo,
)
