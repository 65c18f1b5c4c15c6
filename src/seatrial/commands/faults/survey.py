"""One model measured at the chosen rate, over the sweep, and one site at a time."""

from dataclasses import dataclass, replace
from glob import escape
from typing import Any

import numpy as np
from torch import Tensor

from seatrial.commands.faults.options import FaultOptions
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import share_interval
from seatrial.core.order import order_digest
from seatrial.core.result import Metric, Table
from seatrial.core.wording import count, number
from seatrial.engines.language import encode, require_windows, spread_windows
from seatrial.models.faults import Damage
from seatrial.models.faults.damage import FEWEST_FLIPS, FEWEST_HITS, fault_budget, measure_each
from seatrial.models.faults.intake import as_tokens, context_for
from seatrial.models.faults.reach import out_of_reach
from seatrial.models.faults.sites import find_sites


@dataclass(frozen=True, slots=True)
class Survey:
    main: Damage
    sweep: list[Damage]
    """By rising rate, with `main` among them."""
    sites: dict[str, Damage]
    """In the model's order."""
    order: str
    """A digest of the windows, whose only names are their positions."""


def windows_of(text: str, name: str, model: Any, tokenizer: Any, options: FaultOptions) -> Tensor:
    tokens, context = encode(tokenizer, text), context_for(model, options.context)
    require_windows(tokens, context, 2, name)
    windows = spread_windows(as_tokens(tokens, model), context, options.windows)
    if not options.site and (missed := out_of_reach(model, windows[0])):
        raise InputError(
            f"no figure would be the whole model's: {missed}.\n"
            "To measure the layers that can be reached, name them with --site, as in --site '*.layers.*'."
        )
    return windows


def survey(
    model: Any, windows: Tensor, options: FaultOptions, batch_size: int, label: str, *, whole: bool = True
) -> Survey:
    faults = options.faults()
    how: dict[str, Any] = options.model_dump(include={"checksums", "draws", "seed"}) | {"batch_size": batch_size}
    rates = sorted({options.rate, *(options.sweep if whole else ())})
    sweep = measure_each(model, windows, [replace(faults, rate=rate) for rate in rates], label=label, **how)
    sites = {}
    if whole and options.site_windows:
        names = [site.name for site in find_sites(model, faults.sites)]
        alone = [replace(faults, sites=(escape(name),)) for name in names]
        some = spread_windows(windows.flatten(), windows.shape[1], options.site_windows)
        found = measure_each(model, some, alone, label=f"{label}, site by site", **how)
        sites = {name: damage for name, damage in zip(names, found, strict=True) if damage.tiles}
    return Survey(sweep[rates.index(options.rate)], sweep, sites, order_digest(windows.cpu().numpy()))


def metrics_of(found: Survey, options: FaultOptions) -> dict[str, Metric]:
    main, windows = found.main, len(found.main.clean_losses)
    if main.hits and main.may_hide_fatal_flips and not main.nonfinite_windows:
        warn(
            f"Only {count(main.hits, 'bit')} flipped, which may miss the rare flip that makes the output NaN, so the "
            f"intervals have no upper end. Raise --windows or --draws until {FEWEST_FLIPS:,} flip, or use --checksums."
        )
    elif main.hits and main.has_too_few_hits:
        warn(
            f"Only {count(main.hits, 'tile')} failed, which may miss the rare faults that do most of the harm, so the "
            f"intervals have no upper end. Raise --windows or --draws until {FEWEST_HITS:,} fail."
        )
    if main.false_alarms:
        warn(f"The checksums flagged {count(main.false_alarms, 'strip')} without faults: products round coarsely here.")
    rises = dict(enumerate(main.faulty_losses - main.clean_losses))
    metrics = {
        "degradation": faulty_metric(main, main.degradation),
        "clean_perplexity": Metric.of(main.clean_perplexity, better="lower"),
        "faulty_perplexity": faulty_metric(main, main.faulty_perplexity),
        "fault_budget": _budget(found, options.tolerance),
        "kl": faulty_metric(main, main.kl, unit="nats"),
        "loss_increase": faulty_metric(main, main.loss_increase, unit="nats", items=rises, order=found.order),
        "nonfinite_share": Metric.of(share_interval(main.nonfinite_windows, windows), better="lower")
        if main.hits
        else Metric.undefined(_why_none_failed(main), better="lower"),
        "failed_tiles": Metric.of(Estimate.exact(main.hits, main.tiles)),
    }
    if options.checksums:
        metrics["false_alarms"] = Metric.of(Estimate.exact(main.false_alarms), better="lower")
    return metrics


def faulty_metric(
    damage: Damage, figure: Estimate, unit: str | None = None, items: Any = None, order: str | None = None
) -> Metric:
    """Undefined, so that no threshold passes, if the faulty passes broke down or held no fault at all."""
    if damage.nonfinite_windows:
        reason = f"the faults made the loss NaN or infinite in {count(damage.nonfinite_windows, 'window')}"
    elif not damage.hits:
        reason = _why_none_failed(damage)
    else:
        return Metric.of(figure, better="lower", unit=unit, items=items, order=order)
    return Metric.undefined(reason, better="lower", unit=unit)


def _why_none_failed(damage: Damage) -> str:
    if not damage.faults.rate:
        return "no tile can fail at a rate of 0; raise `rate`"
    return f"none of the {damage.tiles:,} tiles failed; raise `windows` or `draws`"


def _budget(found: Survey, tolerance: float) -> Metric:
    if not (tried := [damage for damage in found.sweep if damage.hits]):
        return Metric.undefined("no tile failed at any rate", better="higher")
    if (budget := fault_budget(tried, tolerance)) is None:
        lowest = tried[0].faults.rate
        reason = (
            f"the degradation is past the tolerance even at {lowest:g}, the lowest rate at which a tile failed; "
            "add lower rates to `sweep`, and raise `windows` or `draws`"
        )
        return Metric.undefined(reason, better="higher")
    return Metric.of(budget, better="higher")


def sites_table(found: Survey) -> Table:
    """Worst first, by the divergence: unlike the degradation it is never negative, and far less noisy."""
    ranked = sorted(
        found.sites.items(), key=lambda pair: (-pair[1].nonfinite_windows, -np.nan_to_num(pair[1].kl.value))
    )
    return _table("site", dict(ranked))


def rates_table(found: Survey) -> Table:
    return _table("rate", {damage.faults.rate: damage for damage in found.sweep})


def _table(key: str, damages: dict[Any, Damage]) -> Table:
    each = damages.values()
    return Table.of(
        **{key: list(damages)},
        kl=[damage.kl.value for damage in each],
        degradation=[damage.degradation.value for damage in each],
        low=[damage.degradation.low for damage in each],
        high=[damage.degradation.high for damage in each],
        failed_tiles=[damage.hits for damage in each],
        nonfinite_windows=[damage.nonfinite_windows for damage in each],
    ).shared()


def percent(share: float) -> str:
    return f"{number(100 * share, 3)}%"


def setting(options: FaultOptions) -> str:
    """The faults, as the start of a sentence."""
    tiles = f"{percent(options.rate)} of tiles"
    what = {"erase": f"{tiles} erased", "bitflip": f"a bit flipped in {tiles}", "noise": f"noise in {tiles}"}
    where = " at the chosen sites" if options.site else ""
    return f"With {what[options.kind]}{where}{' and checksums on' if options.checksums else ''}"


def outcome(damage: Damage) -> str:
    """The rest of that sentence."""
    if damage.nonfinite_windows:
        windows = count(len(damage.clean_losses), "window")
        return f"the model's output is NaN or infinite in {damage.nonfinite_windows:,} of {windows}"
    if not damage.hits:
        return f"none of the {damage.tiles:,} tiles failed"
    clean, faulty = (number(each.value) for each in (damage.clean_perplexity, damage.faulty_perplexity))
    return f"perplexity goes from {clean} to {faulty}, a degradation of {percent(damage.degradation.value)}"
