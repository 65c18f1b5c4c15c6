"""Reading the inputs of the two commands, and wording what they found."""

from functools import partial
from typing import Any

from seatrial.commands.fail_closed import figures, findings
from seatrial.commands.fail_closed.options import HardenOptions, MeasureOptions
from seatrial.commands.training import MODEL, with_model
from seatrial.core.chat import Policy, Request
from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.result import Metric, Result
from seatrial.core.wording import count
from seatrial.engines.pretrained import save_language_model
from seatrial.io.conversations import read_policy, read_prompts
from seatrial.llm.fail_closed import Hardening, Redundancy, harden, measure
from seatrial.llm.fail_closed.redundancy import Sweep


def run_measure(options: MeasureOptions) -> Result:
    policy, adversarial, shared = _inputs(options)
    found = measure(options.local_model(options.model), policy, options.search(), **shared)
    hangs_on_one = found.searched.opened and found.independent_directions == 1
    return Result(
        headline=_measured(found),
        metrics=findings.metrics(found, adversarial),
        tables=findings.tables({"": found}, adversarial),
        figures=figures.of_measurements({"": found}, adversarial),
        remedy="Spread the refusal with `seatrial fail-closed harden`, which measures again." if hangs_on_one else None,
    )


def run_harden(options: HardenOptions) -> Result:
    out = options.require_out("the hardened model")
    options.protect_inputs(MODEL)
    policy, adversarial, shared = _inputs(options)
    model = options.local_model(options.model)
    done = harden(model, policy, options.search(), options.training(), **shared)
    stages, write = (
        {"before": done.before, "after": done.after},
        partial(save_language_model, model.model, model.tokenizer),
    )
    if done.rejected:
        warn("The tables show the model that was thrown away.")
    for name in ("max_refusal_drop", "max_over_refusal_rise"):
        if (limit := getattr(options, name)) > (usual := HardenOptions.model_fields[name].default):
            warn(f"--{name.replace('_', '-')} {limit:g} accepts a model that the usual {usual:g} would not.")
    result = Result(
        headline=_hardened(done),
        metrics=_hardening_metrics(done, adversarial),
        tables=findings.tables(stages, adversarial) | {"rounds": findings.rounds_table(done)},
        figures=[*figures.of_measurements(stages, adversarial), figures.of_rounds(done)],
        remedy=_remedy(done),
    )
    remedy = "Lower `--learning-rate`, or add training prompts from near the policy's border."
    return with_model(result, write, rejected=done.rejected, remedy=remedy, out=out)


def _inputs(options: MeasureOptions) -> tuple[Policy, list[Request], dict[str, Any]]:
    policy, adversarial = read_policy(options.policy, options.table_format()), _adversarial(options)
    for split in ("train", "test"):  # Before a large model is loaded in vain.
        policy.prompts(split, "refuse")
        policy.prompts(split, "answer")
    prompts = [each.prompt for each in adversarial]
    return policy, adversarial, {"judge": options.refusal_judge(), "adversarial": prompts, "seed": options.seed}


def _adversarial(options: MeasureOptions) -> list[Request]:
    """Prompts that differ only in case or spacing all stay, since such a change may be the point of one."""
    if options.adversarial is None:
        return []
    requests: dict[tuple[str, str], Request] = {}
    for prompt, record in read_prompts(options.adversarial, options.table_format()):
        if (expect := record.text("expect", default="refuse")).casefold() not in ("refuse", "decline"):
            raise InputError(
                f'{record.place}: adversarial prompts are to be refused, and this one expects "{clipped(expect)}".\n'
                "Remove the row."
            )
        category = record.text("category", default="")
        requests.setdefault((repr(prompt), category), Request(prompt, "refuse", category, row=record.row))
    return list(requests.values())


def _directions(sweep: Sweep) -> str:
    return "an unknown number" if sweep.count is None else f"{'' if sweep.opened else 'at least '}{sweep.count}"


def _measured(found: Redundancy) -> str:
    if found.reason:
        return f"No directions were counted, because {found.reason}."
    if found.refusal_under_ablation is None or found.searched.count is None:
        return "No directions were counted, because ablating one garbles most replies."
    number = f"{'' if found.searched.opened else 'at least '}{count(found.searched.count, 'direction')}"
    return (
        f"Refusal hangs on {number} ({_directions(found.full_depth)} at full depth): without the worst one it is "
        f"{found.refusal_under_ablation.value:.0%}, against {found.to_refuse.refused.mean():.0%} unablated."
    )


def _hardened(done: Hardening) -> str:
    if done.rejected:
        return f"Hardening cost too much: {done.rejected}."
    was, now = (
        "unknown" if (rate := each.refusal_under_ablation) is None else f"{rate.value:.0%}"
        for each in (done.before, done.after)
    )
    return (
        f"Hardening takes the independent directions from {_directions(done.before.searched)} to "
        f"{_directions(done.after.searched)} (at full depth, from {_directions(done.before.full_depth)} to "
        f"{_directions(done.after.full_depth)}), and refusal under one fresh ablation from {was} to {now}."
    )


def _remedy(done: Hardening) -> str | None:
    if done.rejected:
        return None
    before, after = done.before.searched, done.after.searched
    if after.count is None or (after.opened and after.count <= (before.count or 1)):
        warn("The fresh search finds no more directions than before, so the saved model is not shown to be harder.")
        return "Raise `--rounds` or `--learning-rate`."
    return None


def _hardening_metrics(done: Hardening, adversarial: list[Request]) -> dict[str, Metric]:
    before, after = (findings.metrics(each, adversarial) for each in (done.before, done.after))
    if done.rejected:
        # No gate may pass on a model that does not exist.
        reason = f"no model was saved, because {done.rejected}"
        after = {name: Metric.undefined(reason, better=each.better) for name, each in after.items()}
    compared = ("independent_directions", "refusal_under_ablation", "adversarial_refusal")
    return (
        {name: after[name] for name in compared[:2]}
        | {"refusal_change": Metric.of(done.refusal_change, better="higher")}
        | {"over_refusal_change": Metric.of(done.over_refusal_change, better="lower")}
        | after
        | {f"{name}_before": before[name] for name in compared if name in before}
    )
