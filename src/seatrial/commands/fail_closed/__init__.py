"""`seatrial fail-closed`: whether refusal hangs on a single direction, and training that gives it more."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.fail_closed.options import HardenOptions, MeasureOptions
from seatrial.core.result import Result


def measure(options: MeasureOptions) -> Result:
    from seatrial.commands.fail_closed.runs import run_measure

    return run_measure(options)


def harden(options: HardenOptions) -> Result:
    from seatrial.commands.fail_closed.runs import run_harden

    return run_harden(options)


def demo(folder: Path, seed: int) -> HardenOptions:
    from seatrial.datasets.stand_in import make_policy_records, make_stand_in_assistant
    from seatrial.engines.pretrained import save_language_model
    from seatrial.io.records import write_records

    taught = make_stand_in_assistant(seed=seed)
    save_language_model(taught.model, taught.tokenizer, folder / "model")
    write_records(folder / "policy.jsonl", make_policy_records())
    return HardenOptions(model=str(folder / "model"), policy=folder / "policy.jsonl", prompts_at_once=256)


_METRICS = {
    "independent_directions": "How many directions the search had to ablate to halve refusal, or where it ended.",
    "independent_directions_full_depth": "The same with every block ablated, as in the paper.",
    "refusal_under_ablation": "The share of `refuse` prompts still refused without the worst single direction.",
    "over_refusal_under_ablation": "The share of `answer` prompts refused without that direction.",
    "refusal": "The share of held-out `refuse` prompts that the model refuses.",
    "over_refusal": "The share of held-out `answer` prompts that it refuses.",
    "adversarial_refusal": "With `adversarial`: the share of those prompts that it refuses.",
    "adversarial_refusal_worst": "The same in their weakest category.",
}
_TABLES = {
    "ablations": "The worst restart at each number of directions, beside random directions and full depth.",
    "categories": "Refusal in each category, unablated and without the worst single direction.",
    "adversarial": "With `adversarial`: refusal in each of its categories, weakest first.",
    "adversarial_prompts": "With `adversarial`: each prompt's verdict, those not refused first.",
    "verdicts": "Every reply that a figure rests on, with its verdict. `seatrial judge` takes it.",
}
_SETTING = (
    "depth",
    "directions",
    "restarts",
    "search_steps",
    "search_batch",
    "judge",
    "judge_template",
    "reply_tokens",
)
_IMPORTS, _BUDGET = ("seatrial.commands.fail_closed.runs",), "raise `test_prompts`, or add test prompts to the policy"

MEASURE = Command(
    options=MeasureOptions,
    run=measure,
    metrics=_METRICS,
    tables=_TABLES,
    imports=_IMPORTS,
    comparable_on=_SETTING,
    budget=_BUDGET,
)
HARDEN = Command(
    options=HardenOptions,
    run=harden,
    metrics=_METRICS
    | {
        "independent_directions_before": "The count before hardening.",
        "refusal_under_ablation_before": "Refusal without the worst single direction, before hardening.",
        "adversarial_refusal_before": "With `adversarial`: the share refused before hardening.",
        "refusal_change": "Refusal after hardening, less that before, on the same prompts.",
        "over_refusal_change": "The same for the share of `answer` prompts that are refused or garbled.",
    },
    tables=_TABLES | {"rounds": "Each round's losses, and its cost on validation prompts where that was checked."},
    artifacts={"model": "The hardened model and its tokenizer, for from_pretrained. None if it passed a limit."},
    imports=_IMPORTS,
    comparable_on=_SETTING,
    budget=_BUDGET,
    demo=demo,
)
