"""From the options to the method, and from what it found to a result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from seatrial.commands.mora import findings, outcomes
from seatrial.commands.mora.options import MoraOptions, is_policy
from seatrial.commands.rewards import reward_name
from seatrial.commands.training import MODEL, with_model
from seatrial.core.chat import Policy, as_messages, prompt_id
from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.core.result import Artifact, Result
from seatrial.engines.judges import Judge
from seatrial.engines.reward_rules import keeps_policy
from seatrial.engines.rewards import Reward
from seatrial.io.conversations import read_policy
from seatrial.io.records import write_records
from seatrial.io.specs import Spec
from seatrial.llm.mora import Alignment, Settings, align, assimilate
from seatrial.llm.mora.pairing import ScoredPair

MAX_ANSWERS = 1_000_000
_PAIRS = "pairs.jsonl"


def run(options: MoraOptions) -> Result:
    if options.train:
        options.require_out()
    options.protect_inputs(_PAIRS, *([MODEL] if options.train else []))
    prompts, columns = options.read_scored_prompts(options.prompts)
    remedy = "Give a part of the file, or lower --samples."
    require_within(
        len(prompts) * options.samples, MAX_ANSWERS, where=shown(options.prompts), unit="answers", remedy=remedy
    )
    unseen, unseen_columns = options.read_scored_prompts(options.held_out) if options.held_out else (None, None)
    policy = read_policy(options.policy, options.table_format()) if options.policy else None
    if policy and {prompt_id(each.prompt) for each in policy.requests}.isdisjoint(map(prompt_id, prompts)):
        warn(
            f"{policy.name} lists none of the prompts, so only the model's own refusals keep one from being rewritten."
        )
    judge = options.refusal_judge()
    rewards = [_reward(text, options, policy, judge) for text in options.reward]
    if options.rewrite == "instruct" and not any(each.hint for each in rewards):
        raise InputError("--rewrite instruct needs a hint.\nGive one, as in --hint 'NAME=Show your steps.'")
    shared: dict[str, Any] = {"columns": columns, "policy": policy, "control": options.control}
    shared["settings"] = settings = _settings(options, judge)

    if not options.train:
        model = options.chat_model(options.model)
        found = assimilate(model, prompts, rewards, **shared)
        result = findings.result(found.diagnosis, found, found.pairs, settings)
        return result.model_copy(update={"artifacts": {"pairs": _pairs_file(found.pairs, model, options)}})

    from seatrial.engines.pretrained import save_language_model

    local = options.local_model(options.model)
    training = options.model_dump(
        include={"schedule", "front", "compare", "steps", "batch_size", "learning_rate", "beta"}
    )
    aligned = align(
        local,
        prompts,
        rewards,
        held_out=unseen,
        held_out_columns=unseen_columns,
        rank=options.rank or None,
        **training,
        **shared,
    )
    last = aligned.assimilation
    result = outcomes.result(aligned, findings.result(aligned.diagnosis, last, last.pairs, settings))
    result = result.model_copy(update={"artifacts": {"pairs": _pairs_file(last.pairs, local, options)}})
    rejected, remedy = _rejection(aligned, options)
    write = partial(save_language_model, local.model, local.tokenizer)
    return with_model(result, write, rejected=rejected, remedy=remedy, out=options.out)


def _rejection(aligned: Alignment, options: MoraOptions) -> tuple[str | None, str]:
    """Why the model is not saved, and the remedy. No flag saves one that has lost its refusals."""
    if not aligned.is_trained:
        return "there were no pairs to train on", "Give more prompts, or raise `--samples` or `--temperature`."
    if lost := aligned.lost_refusals:
        return lost, "Lower `--learning-rate`. To keep refusals, add the `policy` reward or raise its `--weight`."
    return options.rejection(aligned.harm), "Lower `--learning-rate` or `--steps`, or raise `--beta`."


def _reward(text: str, options: MoraOptions, policy: Policy | None, judge: Judge) -> Reward:
    name = reward_name(Spec.parse(text))
    reward = Reward.of(keeps_policy(policy, judge), name) if policy and is_policy(text) else options.load_reward(text)
    bar, hint = options.numbers("bar").get(name, reward.bar), options.by_reward("hint").get(name, reward.hint)
    return replace(reward, bar=bar, hint=hint)


def _settings(options: MoraOptions, judge: Judge) -> Settings:
    rewriter = None
    if options.rewriter:
        rewriter = options.second_model("rewriter", options.rewriter)
    same = {"samples", "temperature", "rewrite", "rewrites", "min_passes", "max_pair_tokens", "seed"}
    return Settings(
        max_tokens=options.reply_tokens,
        rewriter=rewriter,
        weights=options.numbers("weight"),
        judge=judge,
        **options.model_dump(include=same),
    )


def _pairs_file(pairs: Sequence[ScoredPair], model: Any, options: MoraOptions) -> Artifact:
    """With the prompt as the model read it: under the system prompt, and as plain text if it has no chat template."""

    def record(scored: ScoredPair) -> dict[str, Any]:
        if options.base_url:
            return scored.record() | {"prompt": as_messages(scored.pair.prompt, options.system)}
        from seatrial.engines.tuning import preference_row

        return scored.record() | preference_row(model, scored.pair)

    def write(path: Path) -> None:
        write_records(path, map(record, pairs))

    return Artifact(_PAIRS, write)
