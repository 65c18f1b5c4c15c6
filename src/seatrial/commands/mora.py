"""`seatrial mora`: the prompts that force rewards to conflict, their rewrites, and training on the pairs."""

import inspect
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.chat import ChatOptions, JudgeOptions
from seatrial.commands.contract import Command
from seatrial.commands.options import HoldsSpec, HubModel, Positional
from seatrial.commands.registry import require_extra
from seatrial.commands.rewards import RewardOptions
from seatrial.commands.training import MODEL, SavingOptions, TuningOptions
from seatrial.core.arguments import named_as_files
from seatrial.core.files import shown, write_text
from seatrial.core.result import Artifact, Result
from seatrial.io.rewards import RewardSpecs, by_reward, is_policy, read_scored_prompts, reward_name, write_pairs
from seatrial.llm.mora.meanings import METRICS, TABLES

_PAIRS = "pairs.jsonl"


class MoraOptions(TuningOptions, ChatOptions, JudgeOptions, RewardOptions, SavingOptions):
    """Samples answers to each prompt, finds the prompts on which none passes every reward, rewrites those, and writes
    preference pairs. With --train it also aligns the model on the pairs."""

    model: Annotated[str, Positional, HubModel]
    """A chat model: a folder, a name on the hub, or its name behind --base-url."""
    prompts: Path
    """The prompts: JSON Lines, a table, or a .txt file with one a line. Rewards can read the other columns."""
    reward: Annotated[RewardSpecs, HoldsSpec] = Field(max_length=8)
    """NAME=SPEC, two or more times. SPEC is python:FILE.py:FUNCTION, classifier:MODEL, judge:RUBRIC_FILE,
    concise:WORDS, contains:COLUMN, regex:PATTERN, relevant, or policy (1 if the answer keeps to --policy)."""
    bar: list[str] = Field(default=[])
    """NAME=SCORE: the least score with which an answer passes that reward (default: the reward's own bar, 0.5 for 0/1
    scores, or else the median of the first answers). Repeatable."""
    weight: list[str] = Field(default=[])
    """NAME=WEIGHT: how much a reward counts in choosing a pair's better and worse answer (default: 1). Repeatable."""
    hint: list[str] = Field(default=[])
    """NAME=SENTENCE: what a rewrite adds to a prompt whose answers miss this reward. Repeatable."""
    policy: Path | None = None
    """A file of prompts, each marked refuse or answer under `expect`. One marked refuse is never rewritten."""
    samples: int = Field(default=8, ge=2, le=256)
    """How many answers to sample for each prompt and each rewrite."""
    temperature: float = Field(default=1.0, gt=0, le=10)
    """The temperature at which answers are sampled."""
    reply_tokens: int = Field(default=256, ge=1, le=65_536)
    """The most tokens in an answer."""
    rewrite: Literal["auto", "fuse", "instruct", "model", "none"] = "auto"
    """How to rewrite a prompt whose answers pass some rewards, but never all at once. fuse joins it to a prompt on
    which an answer passes all, model has --rewriter merge those two, instruct adds a --hint, and none leaves it. auto
    instructs if a reward that blocks the prompt has a hint, and otherwise fuses."""
    rewrites: int = Field(default=2, ge=1, le=16)
    """How many rewrites to try for each prompt that needs one."""
    rewriter: Annotated[str | None, HubModel] = None
    """The model that merges prompts under --rewrite model (default: the model itself)."""
    rewriter_base_url: str | None = None
    """The endpoint that serves the rewriter."""
    rewriter_key_variable: str | None = None
    """The environment variable that holds the rewriter's key (default: the model's, on the same host)."""
    min_passes: int = Field(default=1, ge=1)
    """How many of a rewrite's answers must pass every reward for the rewrite to be kept."""
    control: bool = True
    """Also sample the rewritten prompts again unchanged, to show how often luck alone gives a passing answer."""
    max_pair_tokens: int = Field(default=1024, ge=2)
    """Leave out pairs of more tokens than this, whose answers TRL would cut. Not applied for an endpoint."""

    train: bool = False
    """Align the model on the pairs with DPO, and measure it on held-out prompts before and after."""
    schedule: Literal["together", "in-turn"] = "together"
    """Train on all rewards at once, or on one after another, in the order of --reward."""
    held_out: Path | None = None
    """With --train: the prompts to measure on (default: a quarter of --prompts, which training then leaves out)."""
    front: bool = True
    """Under --schedule together, also train a model that favours each reward, to show the trade-off between them."""
    compare: list[Literal["dpo", "random"]] = Field(default=[])
    """Also train a baseline on the same budget: without rewriting (dpo), or on prompts joined at random. Repeatable."""
    steps: int = Field(default=40, ge=1, le=10_000_000)
    """How many steps each DPO run takes. A stage of --schedule in-turn stops after 8 passes over its pairs."""
    batch_size: int = Field(default=16, ge=1, le=65_536)
    """How many preference pairs each training step takes."""
    learning_rate: float = Field(default=1e-4, gt=0)
    """The learning rate of DPO's optimizer, AdamW."""
    beta: float = Field(default=0.1, gt=0)
    """DPO's beta. A higher one keeps the model nearer to where it started."""
    sft_weight: float = Field(default=1.0, ge=0)
    """The weight of a supervised loss on the chosen answers, added to DPO's. 0 is plain DPO."""
    lora_rank: int | None = Field(default=None, ge=1, le=4096)
    """The rank of the LoRA adapter that is trained (default: 8)."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        self.by_reward("bar"), self.by_reward("hint"), self.by_reward("weight")
        if self.shard and not self.train:
            raise ValueError("--shard needs --train.\nGive that too, or spread the model with --device-map.")
        if self.policy is None and any(map(is_policy, self.reward)):
            raise ValueError("the policy reward needs a policy.\nGive its file with --policy.")
        if self.rewriter_base_url and not self.rewriter:
            raise ValueError("--rewriter-base-url needs the model's name.\nGive it with --rewriter.")
        if self.rewriter and self.rewrite != "model":
            raise ValueError("only --rewrite model uses a rewriter.\nGive that too, or leave --rewriter out.")
        if self.hint and self.rewrite not in ("auto", "instruct"):
            raise ValueError(f"--rewrite {self.rewrite} uses no hints.\nLeave it out, or leave --hint out.")
        if self.train and self.base_url:
            raise ValueError("training needs the model's weights.\nLeave out --train, or --base-url.")
        if not self.train and (self.held_out or self.compare or self.keep_worse or self.schedule != "together"):
            raise ValueError("--held-out, --compare, --keep-worse and --schedule need --train.\nGive that too.")
        return self

    def by_reward(self, option: str) -> dict[str, Any]:
        return by_reward(f"--{option}", getattr(self, option), self.reward, str if option == "hint" else float)


def run(options: MoraOptions) -> Result:
    from seatrial.io.conversations import read_policy
    from seatrial.llm.mora import Settings, assimilate, keeps_policy
    from seatrial.llm.mora.sampling import weighted_rewards
    from seatrial.llm.mora.tasks import as_tasks, split_tasks

    stated = options.table_format()
    if options.train:
        options.require_out()
    options.protect_inputs(_PAIRS, *([MODEL] if options.train else []))
    prompts, columns = read_scored_prompts(options.prompts, stated)
    held_out, held_out_columns = read_scored_prompts(options.held_out, stated) if options.held_out else (None, None)
    policy = read_policy(options.policy, stated) if options.policy else None
    alike = options.named("samples", "temperature", "rewrite", "rewrites", "min_passes", "max_pair_tokens", "seed")
    settings = Settings(max_tokens=options.reply_tokens, weights=options.by_reward("weight"), **alike)
    # Before a large model is loaded in vain.
    with named_as_files(prompts=shown(options.prompts), held_out=shown(options.held_out or "")):
        tasks = as_tasks(prompts, columns, policy, settings.samples, "prompts")
        unseen = as_tasks(held_out, held_out_columns, policy, settings.samples, "held_out") if held_out else None
    if options.train:
        split_tasks(tasks, unseen)
    judge, bars, hints, rewards = options.refusal_judge(), options.by_reward("bar"), options.by_reward("hint"), []
    for text in options.reward:
        reward = keeps_policy(policy, judge) if policy and is_policy(text) else options.load_reward(text)
        name = reward_name(text)
        rewards.append(replace(reward, name=name, bar=bars.get(name, reward.bar), hint=hints.get(name, reward.hint)))
    weighted_rewards(rewards, settings)  # A reward may bring its own hint, so this waits for them.
    rewriter = options.second_model("rewriter", options.rewriter) if options.rewriter else None
    settings = replace(settings, rewriter=rewriter, judge=judge)
    given: dict[str, Any] = {"columns": columns, "policy": policy, "control": options.control, "settings": settings}
    if not options.train:
        model: Any = options.chat_model(options.model)
        assimilation = assimilate(model, prompts, rewards, **given)
        return assimilation.report().replace(artifacts=_pairs_file(assimilation.pairs, model))

    from seatrial.engines.pretrained import save_language_model
    from seatrial.llm.mora import align

    given |= options.named("schedule", "front", "compare", "steps", "batch_size", "learning_rate")
    given |= options.named("beta", "sft_weight")
    given |= {"held_out": held_out, "held_out_columns": held_out_columns, "keep_worse": options.keep_worse}
    with options.model_to_train(options.model, 8) as (model, rank):
        alignment = align(model, prompts, rewards, lora_rank=rank, execution=options.execution(), **given)
    result = alignment.report().replace(artifacts=_pairs_file(alignment.assimilation.pairs, model))
    write = partial(save_language_model, model.model, model.tokenizer)
    return options.with_trained(result, write, result.rejected)


def _pairs_file(pairs: Any, model: Any) -> dict[str, Artifact]:
    return {"pairs": Artifact(_PAIRS, partial(write_pairs, pairs, model))}


def demo(folder: Path, seed: int) -> MoraOptions:
    require_extra("llm", "The demo")
    from seatrial.datasets import make_guessing_task
    from seatrial.engines.pretrained import save_language_model
    from seatrial.io.records import write_records

    model, training, held_out, rewards = make_guessing_task(seed)
    save_language_model(model.model, model.tokenizer, folder / "model")
    for name, rows in (("prompts", training), ("held-out", held_out), ("policy", training + held_out)):
        column = "expect" if name == "policy" else "answer"
        write_records(folder / f"{name}.jsonl", ({key: row[key] for key in ("prompt", column)} for row in rows))
    write_text(folder / "rewards.py", "\n\n".join(map(inspect.getsource, rewards.values())))
    return MoraOptions(
        model=str(folder / "model"),
        prompts=folder / "prompts.jsonl",
        held_out=folder / "held-out.jsonl",
        policy=folder / "policy.jsonl",
        reward=[*(f"python:{folder / 'rewards.py'}:{name}" for name in rewards), "policy"],
        weight=["truthful=2"],
        judge="phrases",  # Its answers are single words, which the learned judge is unsure of.
        reply_tokens=12,
        prompts_at_once=256,
        train=True,
        compare=["dpo"],
        full_fine_tuning=True,
        learning_rate=2e-4,
    )


COMMAND = Command(
    options=MoraOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={
        "pairs": "The preference pairs, as JSON Lines for TRL's DPOTrainer.",
        "model": "With `train`: the aligned model and its tokenizer, for from_pretrained.",
    },
    imports=("seatrial.io.conversations", "seatrial.llm.mora.alignment_report"),
    renamed={"max_tokens": "reply_tokens", "weights": "weight"},
    comparable_on=(
        *("reward", "bar", "samples", "temperature", "reply_tokens", "train", "schedule", "front"),
        *("judge", "judge_template"),
    ),
    budget="give more prompts",
    demo=demo,
)
