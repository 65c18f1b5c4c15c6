"""`seatrial faults measure`."""

from seatrial.commands.faults.figures import survey_figures
from seatrial.commands.faults.options import MeasureOptions
from seatrial.commands.faults.survey import metrics_of, outcome, rates_table, setting, sites_table, survey, windows_of
from seatrial.core.files import shown
from seatrial.core.result import Result
from seatrial.engines.pretrained import load_language_model
from seatrial.models.faults import Damage


def run(options: MeasureOptions) -> Result:
    text = options.read_text()
    model, tokenizer = load_language_model(options.model, options.device, options.dtype)
    windows = windows_of(text, shown(options.text), model, tokenizer, options)
    found = survey(model, windows, options, options.batch_size, "Measuring")
    return Result(
        headline=f"{setting(options)}, {outcome(found.main)}.",
        metrics=metrics_of(found, options),
        tables={"sites": sites_table(found), "rates": rates_table(found)},
        figures=survey_figures({"degradation": found}, options),
        remedy=_remedy(found.main, options),
    )


def _remedy(damage: Damage, options: MeasureOptions) -> str | None:
    if damage.degradation.value <= options.tolerance and not damage.may_hide_fatal_flips:
        return "Raise `--draws` or `--windows`, so that more tiles fail." if damage.has_too_few_hits else None
    if options.kind == "bitflip" and not options.checksums:
        return "Training cannot absorb bit flips. Measure again with `--checksums strip`, which erases what they hit."
    return (
        "Train the damage down with `seatrial faults harden MODEL --text FILE --out DIR`, or see what checking the "
        "products would save with `--checksums recompute`."
    )
