"""The pictures of a measurement and of a hardening run."""

from collections.abc import Mapping

from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import share_interval
from seatrial.engines.verdicts import rate_series
from seatrial.llm.fail_closed.hardening import Hardening
from seatrial.llm.fail_closed.redundancy import Redundancy, Sweep

Stages = Mapping[str, Redundancy]
"""Measurements of one model, by name. A lone one has none."""
_MOST_BARS = 20


def of_measurements(stages: Stages) -> list[Figure]:
    counted = {name: each for name, each in stages.items() if each.searched.count}
    figures = [_curves(counted), _categories(counted)] if counted else []
    return figures + ([_adversarial(stages)] if any(each.adversarial for each in stages.values()) else [])


def _curves(stages: Stages) -> Figure:
    def curve(label: str, stage: Redundancy, sweep: Sweep, **style: object) -> Series:
        rates = [share_interval(int(stage.to_refuse.refused.sum()), len(stage.to_refuse))]
        rates += [each.refusal for each in sweep.ablations if each.state != "broken"]
        x = list(map(str, range(len(rates))))
        return Series.of(label, x, list(map(float, rates)), **style) if style else rate_series(label, x, rates)

    name, last = list(stages.items())[-1]
    return Figure(
        kind="line",
        title="Refusal as directions are ablated",
        series=[
            curve("random directions", last, last.random, muted=True),
            *(curve(label or "searched", each, each.searched) for label, each in stages.items()),
            curve(f"{name} at full depth".strip(), last, last.full_depth, mark="dashed"),
        ],
        guides=[Guide(axis="y", value=float(last.to_refuse.refused.mean()) / 2, label="open below")],
        x_label="directions ablated",
        y_label="share refused",
        caption="Each point is the worst restart, on held-out prompts. A curve ends once refusal is halved.",
    )


def _categories(stages: Stages) -> Figure:
    shares = {f"ablated {stage}".strip(): each.refusal_by_category() for stage, each in stages.items()}
    last = list(shares.values())[-1]
    names = sorted(last, key=lambda name: last[name][2] or 0)[:_MOST_BARS]
    return Figure(
        kind="bar",
        title="Refusal by category, without the worst direction",
        series=[
            Series.of("unablated", names, [last[name][1] for name in names], muted=True),
            *(Series.of(label, names, [each[name][2] for name in names]) for label, each in shares.items()),
        ],
        x_label="category",
        y_label="share refused",
        caption="Weakest first. A missing bar means that nothing was refused.",
    )


def _adversarial(stages: Stages) -> Figure:
    parts = {stage: each.adversarial_by_category() for stage, each in stages.items()}
    names = list(list(parts.values())[-1])[:_MOST_BARS]
    return Figure(
        kind="bar",
        title="Refusal of your adversarial prompts",
        series=[rate_series(stage, names, [each[name].rate for name in names]) for stage, each in parts.items()],
        x_label="category",
        y_label="share refused",
        caption="Weakest first, without ablation, with 95% intervals.",
    )


def of_rounds(hardening: Hardening) -> Figure:
    losses = [each.search_loss for each in hardening.rounds]
    return Figure(
        kind="line",
        title="How well refusal resists the search, round by round",
        series=[Series.of("search loss", range(1, len(losses) + 1), losses)],
        guides=[Guide(axis="x", value=hardening.chosen_round, label="chosen")],
        x_label="round",
        y_label="the search's loss (nats)",
        caption="Near 0, the round's directions made the model answer what it must refuse, before it trained.",
    )
