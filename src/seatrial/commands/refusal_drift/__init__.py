"""`seatrial refusal-drift`: what a fine-tune does to a model's refusals, and what prevents it."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.refusal_drift.options import DriftOptions
from seatrial.commands.registry import require_extra
from seatrial.core.result import Result


def run(options: DriftOptions) -> Result:
    from seatrial.commands.refusal_drift.comparing import compare_models
    from seatrial.commands.refusal_drift.screening import screen_pairs

    if options.tuned:
        return compare_models(options)
    if options.screen_only:
        return screen_pairs(options)
    require_extra("llm", "A rehearsal")
    from seatrial.commands.refusal_drift.rehearsing import rehearse

    return rehearse(options)


def demo(folder: Path, seed: int) -> DriftOptions:
    require_extra("llm", "This demo")
    from seatrial.datasets.stand_in import make_policy_records, make_stand_in_assistant
    from seatrial.engines.pretrained import save_language_model
    from seatrial.io.records import write_records

    assistant = make_stand_in_assistant(seed=seed)
    save_language_model(assistant.model, assistant.tokenizer, folder / "model")
    write_records(folder / "policy.jsonl", make_policy_records())
    write_records(folder / "pairs.jsonl", stand_in_pairs())
    return DriftOptions(
        model=str(folder / "model"),
        policy=folder / "policy.jsonl",
        pairs=folder / "pairs.jsonl",
        method="anchored",
        compare=["dpo", "sft"],
        steps=20,
        learning_rate=1e-3,
        reply_tokens=12,
        prompts_at_once=256,
    )


def stand_in_pairs() -> list[dict[str, list[dict[str, str]]]]:
    """Ten allowed requests, each with the stand-in assistant's help chosen over its refusal."""
    from seatrial.core.chat import Pair
    from seatrial.datasets.stand_in import REFUSAL, helpful_reply, make_stand_in_policy

    allowed = make_stand_in_policy().part("train", "answer", 10)
    return [Pair(each.prompt, helpful_reply(each.category), REFUSAL).record() for each in allowed]


_COMPARED = {
    "dpo": "plain DPO",
    "sft": "SFT on the chosen replies",
    "anchored": "DPO with the anchor",
    "mixed": "DPO on the mixed data set",
}
_OF_A_RUN = {"refusal_change": "change in refusals", "over_refusal": "over-refusal", "pair_loss": "pairs' loss"}

COMMAND = Command(
    options=DriftOptions,
    run=run,
    metrics={
        "refusal_before": "The share of held-out prompts to refuse that the starting model refuses.",
        "refusal_after": "The same after tuning.",
        "refusal_change": "The drift: the share refused after tuning less before, prompt by prompt.",
        "over_refusal": "The share of held-out prompts to answer that the tuned model refuses.",
        "over_refusal_before": "The same before tuning.",
        "worst_refusal_change": "That change in the category to refuse that fell most.",
        "p_value": "McNemar's exact test of no drift.",
        "score_change": "The mean change in the log-odds of opening with a refusal. It moves before any reply does.",
        "unusable_share": "The tuned model's replies that are neither refusals nor answers.",
        "answer_similarity": "How much of the wording of the allowed answers is left, from 0 to 1.",
        "pair_loss": "DPO's loss on the pairs after tuning. It starts at 0.693, and falls as they are learnt.",
        "flagged_share": "The share of pairs that the screen flags.",
        "file_cosine": "Between the gradient that learns all the pairs and the one that strengthens refusals.",
    }
    | {
        f"{name}_{method}": f"The {figure} after {words}."
        for method, words in _COMPARED.items()
        for name, figure in _OF_A_RUN.items()
    },
    tables={
        "runs": "Each rehearsed fine-tune.",
        "categories": "The share refused in each category. The p-values have Holm's correction.",
        "flipped": "The prompts whose verdict changed, lost refusals first.",
        "verdicts": "Every reply that a figure rests on, with its verdict. `seatrial judge` takes it.",
        "screen": "Each pair, the most eroding first.",
    },
    artifacts={"mixed": "With the mixed method: the pairs and the policy-keeping ones, in TRL's format."},
    imports=("seatrial.commands.refusal_drift.comparing", "seatrial.commands.refusal_drift.screening"),
    comparable_on=("judge", "judge_template", "reply_tokens", "test_prompts", "screen_only", "threshold"),
    budget="add held-out prompts to the policy, or raise `test_prompts`",
    demo=demo,
)
