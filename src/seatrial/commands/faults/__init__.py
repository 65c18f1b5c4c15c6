"""`seatrial faults`: what silent hardware faults do to a language model, and training that lessens it."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.faults.options import HardenOptions, MeasureOptions
from seatrial.core.result import Result


def measure(options: MeasureOptions) -> Result:
    from seatrial.commands.faults.measuring import run

    return run(options)


def harden(options: HardenOptions) -> Result:
    from seatrial.commands.faults.hardening import run

    return run(options)


def demo(folder: Path, seed: int) -> HardenOptions:
    from seatrial.core.files import write_text
    from seatrial.engines.pretrained import save_language_model
    from seatrial.engines.tiny import byte_tokenizer, sample_texts, trained_tiny_gpt

    text, held_out = sample_texts()
    write_text(folder / "train.txt", text)
    write_text(folder / "held-out.txt", held_out)
    save_language_model(trained_tiny_gpt(text, steps=1000, layers=2, seed=seed), byte_tokenizer(), folder / "model")
    return HardenOptions(
        model=str(folder / "model"),
        text=folder / "train.txt",
        held_out=folder / "held-out.txt",
        windows=512,
        site_windows=256,
    )


_METRICS = {
    "degradation": "The perplexity under faults over the clean one, less 1.",
    "clean_perplexity": "The perplexity without faults.",
    "faulty_perplexity": "The perplexity under faults. Compare models by this.",
    "fault_budget": "The share of tiles that may fail before the degradation passes `tolerance`.",
    "kl": "The mean divergence of the faulty prediction from the clean one.",
    "loss_increase": "The mean rise in loss, ln(1 + degradation). Baselines are compared on it window by window.",
    "nonfinite_share": "The share of windows in which faults made the loss NaN or infinite.",
    "failed_tiles": "How many tiles failed.",
    "false_alarms": "With checksums: the strips that they flagged in the passes without faults.",
}
_TABLES = {
    "sites": "The damage when only one site fails, worst first.",
    "rates": "The damage at each rate of the sweep.",
}
_SETTING = (
    *("rate", "kind", "checksums", "site", "tile_rows", "tile_columns", "noise"),
    *("context", "windows", "tolerance"),
)
_BUDGET = "raise `windows` or `draws`"

MEASURE = Command(
    options=MeasureOptions,
    run=measure,
    metrics=_METRICS,
    tables=_TABLES,
    imports=("seatrial.commands.faults.measuring",),
    comparable_on=_SETTING,
    budget=_BUDGET,
)
HARDEN = Command(
    options=HardenOptions,
    run=harden,
    metrics=_METRICS
    | {
        "degradation_before": "The degradation before hardening, on the same windows and faults.",
        "clean_change": "The relative change of the clean perplexity: what hardening cost.",
        "faulty_change": "The relative change of the perplexity under faults: what it gained, if negative.",
    },
    tables={"objectives": "The model before, and after each objective, best first by faulty perplexity."}
    | _TABLES
    | {"probe": "With `probe`: the cosine between each consistency term's gradient and the damage's, before training."},
    artifacts={"model": "The hardened model and its tokenizer, for from_pretrained."},
    imports=("seatrial.commands.faults.hardening",),
    comparable_on=_SETTING,
    budget=_BUDGET,
    demo=demo,
)
