"""`seatrial faults harden`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from seatrial.commands.faults.figures import survey_figures, trade_off, training_curve
from seatrial.commands.faults.options import HardenOptions, Objective
from seatrial.commands.faults.survey import (
    faulty_metric,
    metrics_of,
    outcome,
    percent,
    rates_table,
    setting,
    sites_table,
    survey,
    windows_of,
)
from seatrial.commands.training import MODEL, with_model
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.files import remove, shown
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import number
from seatrial.engines.language import encode, require_windows
from seatrial.engines.precision import Snapshot, UnchangedError, in_float32, must_change
from seatrial.engines.pretrained import load_language_model, save_language_model
from seatrial.models.faults import Damage, Faults, harden, probe
from seatrial.models.faults.damage import MOST_CLEAN_COST, perplexity_change

_BEFORE = "before"


def run(options: HardenOptions) -> Result:
    _require_sound(options)
    text, held_out = options.read_split()
    model, tokenizer = load_language_model(options.model, options.device, options.dtype)
    name = shown(options.held_out) if options.held_out else f"the last tenth of {shown(options.text)}"
    windows, tokens = windows_of(held_out, name, model, tokenizer, options), encode(tokenizer, text)
    require_windows(tokens, windows.shape[1], 1, shown(options.text))
    at_once = min(options.batch_size, options.micro_batch or options.batch_size)
    look = partial(survey, windows=windows, options=options, batch_size=at_once)

    before = look(model, label="Measuring before")
    tables = {"probe": _probe(model, tokens, at_once, options)} if options.probe else {}
    ranking = {_BEFORE: before.main}
    for rival in dict.fromkeys(each for each in options.compare if each != options.objective):
        with Snapshot(model.parameters()):
            _train(model, tokens, rival, options)
            ranking[rival] = look(model, label=f"Measuring {rival}", whole=False).main

    def drop_checkpoints() -> None:
        for objective in (options.objective, *options.compare):
            remove(_checkpoint(options, objective))

    def write(folder: Path) -> None:
        save_language_model(model, tokenizer, folder)
        drop_checkpoints()

    try:
        losses = _train(model, tokens, options.objective, options)
    except UnchangedError:
        drop_checkpoints()
        raise
    try:
        after = look(model, label="Measuring after")
    except InputError:
        drop_checkpoints()
        raise
    if rejected := options.rejection(after.main.harm_since(before.main)):
        drop_checkpoints()  # They would give the same model again, and block a run with other settings.
    ranking[options.objective] = after.main

    metrics = metrics_of(after, options)
    compared = _compared(before.main, after.main, ranking.get("plain"))
    first = {name: (metrics | compared)[name] for name in ("degradation", "degradation_before", "clean_change")}
    result = Result(
        headline=_headline(before.main, after.main, options),
        metrics=first | {"faulty_change": compared["faulty_change"]} | metrics | compared,
        tables={"objectives": _ranked(ranking), "sites": sites_table(after), "rates": rates_table(after)} | tables,
        figures=[
            *survey_figures({"before": before, "after": after}, options),
            trade_off(ranking),
            training_curve(losses),
        ],
    )
    remedy = "Train on text like the held-out one, use `--objective distill`, or lower `--learning-rate` or `--weight`."
    return with_model(result, write, rejected=rejected, remedy=remedy, out=options.out)


def _require_sound(options: HardenOptions) -> None:
    options.require_out()
    options.protect_inputs(MODEL)
    if not (options.train_rate or options.rate):
        raise InputError("at a rate of 0 there is nothing to harden against.\nRaise --rate, or give --train-rate.")


def _training_faults(options: HardenOptions) -> Faults:
    kind = "erase" if options.kind == "bitflip" or options.checksums else options.kind
    return replace(options.faults(), kind=kind, rate=options.train_rate or options.rate)


def _checkpoint(options: HardenOptions, objective: str) -> Path:
    return options.require_out() / f"checkpoint-{objective}.safetensors"


def _train(model: Any, tokens: Tensor, objective: Objective, options: HardenOptions) -> list[float]:
    shared = {"weight", "steps", "batch_size", "context", "learning_rate", "micro_batch", "precision", "seed"}
    with must_change(model.parameters()), in_float32(model):
        return harden(
            model,
            tokens,
            _training_faults(options),
            objective=objective,
            checkpoint=_checkpoint(options, objective),
            **options.model_dump(include=shared),
        )


def _probe(model: Any, tokens: Tensor, batch_size: int, options: HardenOptions) -> Table:
    faults = _training_faults(options)
    cosines = probe(model, tokens, faults, batch_size=batch_size, context=options.context, seed=options.seed)
    rows = [(name, each.value, each.low, each.high) for name, each in cosines.items()]
    return Table.of(**dict(zip(("objective", "cosine", "low", "high"), zip(*rows, strict=True), strict=True))).shared()


def _compared(before: Damage, after: Damage, plain: Damage | None) -> dict[str, Metric]:
    clean = perplexity_change(before.clean_losses, after.clean_losses)
    faulty = after.allowing_for_unseen_faults(perplexity_change(before.faulty_losses, after.faulty_losses))
    _caution(clean, "the model as it was")
    if plain is not None:
        _caution(perplexity_change(plain.clean_losses, after.clean_losses), "plain training")
    if faulty.value > 0:
        warn(f"Under faults the new model measures {percent(faulty.value)} worse than the old one.")
    return {
        "degradation_before": faulty_metric(before, before.degradation),
        "clean_change": Metric.of(clean, better="lower"),
        "faulty_change": faulty_metric(before if before.nonfinite_windows else after, faulty),
    }


def _caution(change: Estimate, other: str) -> None:
    if change.value > MOST_CLEAN_COST:
        warn(
            f"Clean perplexity is {percent(change.value)} worse than that of {other}, which flatters the degradation. "
            "Lower --weight, --train-rate or --learning-rate."
        )


def _headline(before: Damage, after: Damage, options: HardenOptions) -> str:
    if before.nonfinite_windows or after.nonfinite_windows or not after.hits:
        return f"{setting(options)}, {outcome(after)} after hardening."
    was, now = (percent(each.degradation.value) for each in (before, after))
    clean_was, clean_now = (number(each.clean_perplexity.value) for each in (before, after))
    return (
        f"{setting(options)}, hardening takes the degradation from {was} to {now}, "
        f"and clean perplexity from {clean_was} to {clean_now}."
    )


def _ranked(damages: dict[str, Damage]) -> Table:
    names = sorted(damages, key=lambda name: np.nan_to_num(damages[name].faulty_perplexity.value, nan=np.inf))
    figures = ("faulty_perplexity", "clean_perplexity", "degradation", "kl")
    return Table.of(
        objective=names, **{each: [getattr(damages[name], each).value for name in names] for each in figures}
    ).shared()
