"""`seatrial knowing measure`."""

from pathlib import Path
from typing import TYPE_CHECKING

from seatrial.commands.assignments import assigned
from seatrial.commands.knowing.figures import figures_of
from seatrial.commands.knowing.findings import came_apart, drift_metrics, fallen, metrics_of, standing, update_metrics
from seatrial.commands.knowing.meanings import DRIFT_METRICS, METRICS, UPDATE_METRICS
from seatrial.commands.knowing.options import MeasureOptions
from seatrial.commands.knowing.tables import tables_of
from seatrial.commands.registry import require_extra
from seatrial.core.errors import InputError, warn
from seatrial.core.result import Metric, Result
from seatrial.core.wording import count
from seatrial.io.answerers import answerer_in, read_answerer
from seatrial.io.questions import read_questions
from seatrial.llm.knowing import Assessment, measure
from seatrial.llm.knowing.assessment import whole_of

if TYPE_CHECKING:
    from seatrial.engines.answerer import Answerer
    from seatrial.engines.chat import ChatModel

_WEAK_AUROC, _EXCESS_ECE = 0.7, 0.05


def run(options: MeasureOptions) -> Result:
    questions = read_questions(options.questions, options.table_format())
    if options.base and (options.base_url or not answerer_in(options.model)):
        raise InputError("--base goes with a folder that `knowing train` wrote.\nTo compare two models, give --before.")
    _require_two_names(options)
    arguments = options.shared()
    model = _opened(options.model, options, options.base)
    before = _opened_before(options.before, options) if options.before else None
    found = measure(model, questions, before=before, estimator=options.estimator, **arguments)
    if found.accuracy is None:
        names = METRICS | (DRIFT_METRICS | UPDATE_METRICS if before else {})
        return Result(
            headline=f"Nothing was measured: {found.trouble}.",
            metrics=dict.fromkeys(names, Metric.undefined(found.trouble or "")),
        )
    metrics, tables, worst = metrics_of(found), tables_of(found), fallen(found)[:1]
    if found.update:
        moved = drift_metrics(found, found.estimator)
        first = {name: metrics[name] for name in ("auroc", "ece", "accuracy")}
        metrics = first | ({"auroc_change": moved["auroc_change"]} if found.estimator in found.drift else {}) | metrics
        metrics |= moved | update_metrics(found.update)
    return Result(
        headline=_headline(found, worst),
        metrics=metrics,
        tables={name: tables[name] for name in ("drift",) if name in tables} | tables,
        figures=figures_of(found, worst[0] if worst else found.estimator),
        remedy=_remedy(found, local=not options.base_url),
    )


def _require_two_names(options: MeasureOptions) -> None:
    if not options.before or options.base:
        return
    if options.base_url:
        addresses = {(options.before_base_url or options.base_url).rstrip("/"), options.base_url.rstrip("/")}
        is_same, remedy = len(addresses) == 1 and options.before == options.model, ", or give its --before-base-url"
    else:
        is_same, remedy = Path(options.before).resolve() == Path(options.model).resolve(), ""
    if is_same:
        raise InputError(
            f"--before names the model under test, so no change could show.\nName the earlier one{remedy}."
        )


def _opened_before(name: str, options: MeasureOptions) -> "ChatModel | Answerer":
    if options.before_base_url:
        return options.endpoint(name, "before", system=options.system, revision=options.revision)
    return _opened(name, options)


def _opened(name: str, options: MeasureOptions, base: str | None = None) -> "ChatModel | Answerer":
    if options.base_url or not (folder := answerer_in(name)):
        return options.chat_model(name)
    require_extra("llm", "A trained model")
    found = read_answerer(
        folder, base=base, device=options.device, dtype=options.dtype, batch_size=options.prompts_at_once
    )
    if options.system is not None and options.system != found.channels.base.system:
        warn("The confidence was calibrated under another system prompt than --system.")
        found.channels.base.system = options.system
    if (stated := assigned(options.template_option)) and stated != found.channels.base.template_options:
        warn("The confidence was calibrated under other template options than --template-option.")
        found.channels.base.template_options = stated
    return found


def _headline(found: Assessment, worst: list[str]) -> str:
    assert found.accuracy
    now = f"gets {found.accuracy.value:.0%} of {count(len(found.questions), 'question')} right, and {standing(found)}"
    if not found.update:
        return f"The model {now}."
    update = whole_of(found.update)
    moved = f"gained {count(int(update.gained.sum()), 'answer')} and lost {update.lost.sum():,}"
    taken = f", and took {came_apart(found, worst[0])}" if worst else ""
    return f"The update {moved}{taken}; the model now {now}."


def _remedy(found: Assessment, *, local: bool) -> str | None:
    own, drift = found.qualities[found.estimator], found.drift.get(found.estimator)
    best = found.qualities[found.best].auroc if found.best else None
    retrain = "`seatrial knowing train MODEL --questions FILE --teach-share 0 --out DIR`"
    if own.auroc and best and best.low > own.auroc.value:
        return f"Another score ranks the answers better: use it, and gate it with `--estimator {found.best}`."
    if local and (found.estimator in fallen(found) or (own.auroc and own.auroc.value < _WEAK_AUROC)):
        return f"Train a confidence on the model as it is now: {retrain}."
    if drift and drift.ece_change.low > 0:
        return "The old calibration no longer holds. Fit it again" + (f", as {retrain} does." if local else ".")
    if own.ece.value > own.chance_ece + _EXCESS_ECE and found.estimator not in ("calibrated", "confidence"):
        return "Do not read this score as a chance: `--estimator calibrated` measures one that can be."
    return None
