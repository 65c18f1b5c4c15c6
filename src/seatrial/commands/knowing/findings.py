"""An assessment as metrics and sentences."""

import numpy as np

from seatrial.commands.items import with_items
from seatrial.core.estimate import SHARE, Estimate, Range
from seatrial.core.result import Better, Metric
from seatrial.llm.knowing import Assessment, Update
from seatrial.llm.knowing.assessment import whole_of
from seatrial.llm.knowing.metrics import share_of

NAMES = {
    "confidence": "the trained confidence",
    "channel": "the trained channel",
    "calibrated": "calibrated likelihood",
    "likelihood": "plain likelihood",
    "probe": "the probe",
    "verbal": "the model's own yes or no",
    "p_true": "P(True)",
    "consistency": "consistency",
}
_ONE_CLASS = "the answers are all right or all wrong"


def name_of(estimator: str, found: Assessment) -> str:
    return (
        "calibrated consistency" if estimator == "calibrated" and "likelihood" not in found.scores else NAMES[estimator]
    )


def metric(
    figure: Estimate | float | None, better: Better | None, why_not: str = _ONE_CLASS, ends: Range | None = None
) -> Metric:
    return Metric.undefined(why_not, better=better) if figure is None else Metric.of(figure, better=better, range=ends)


def metrics_of(found: Assessment) -> dict[str, Metric]:
    assert found.accuracy is not None
    own, ids = found.qualities[found.estimator], [each.id for each in found.questions]
    errors = (found.scores[found.estimator] - found.correct) ** 2
    unscored = dict.fromkeys(each.id for each in found.unscored)

    def mean(figure: Estimate | None, better: Better, scores: np.ndarray) -> Metric:
        assert figure is not None
        return with_items(Metric.of(figure, better=better), dict(zip(ids, scores.tolist(), strict=True)) | unscored)

    return {
        "auroc": metric(own.auroc, "higher"),
        "ece": metric(own.ece, "lower"),
        "accuracy": mean(found.accuracy, "higher", found.correct),
        "likelihood_auroc": auroc_of("likelihood", found),
        "brier": mean(own.brier, "lower", errors),
        "illusion": metric(own.illusion, "lower", "no answer is wrong"),
        "omission": metric(own.omission, "lower", "no answer is right"),
        "aurc": metric(own.aurc_interval, "lower"),
        "coverage": mean(share_of(found.answered, len(unscored)), "higher", found.answered),
        "selective_accuracy": metric(
            share_of(found.correct[found.answered], len(unscored)), "higher", "no question is answered"
        ),
        "threshold": metric(found.threshold, None, "no threshold meets the target", SHARE),
    }


def auroc_of(estimator: str, found: Assessment) -> Metric:
    if estimator not in found.qualities:
        return metric(None, "higher", "the back end gives no log-probabilities")
    return metric(found.qualities[estimator].auroc, "higher")


def drift_metrics(found: Assessment, estimator: str) -> dict[str, Metric]:
    if (drift := found.drift.get(estimator)) is None:
        names = ("auroc_change", "ece_change", "auroc_before", "stale_auroc", "stale_ece", "followed_share")
        return dict.fromkeys(names, Metric.undefined(f"{estimator} was not measured on both models"))
    return {
        "auroc_change": metric(drift.auroc_change, "higher"),
        "ece_change": metric(drift.ece_change, "lower"),
        "auroc_before": metric(drift.before.auroc, "higher"),
        "stale_auroc": metric(drift.stale.auroc, "higher"),
        "stale_ece": metric(drift.stale.ece, "lower"),
        "followed_share": metric(drift.followed, "higher", "no question was gained or lost"),
    }


def update_metrics(update: Update) -> dict[str, Metric]:
    return {
        "accuracy_change": metric(update.accuracy_change, "higher"),
        "lost_share": metric(update.lost_share, "lower", "no answer was right before"),
        "gained": metric(int(whole_of(update).gained.sum()), "higher"),
        "lost": metric(int(whole_of(update).lost.sum()), "lower"),
    }


def standing(found: Assessment) -> str:
    """As in "the probe tells right from wrong with an AUROC of 0.81 (plain likelihood: 0.90)"."""
    if found.auroc is None or found.best is None:
        return "there is nothing for a confidence to tell apart"
    areas = {name: f"{each.auroc.value:.2f}" for name, each in found.qualities.items() if each.auroc}
    others = ["likelihood"] if "likelihood" in areas and found.estimator not in ("likelihood", "calibrated") else []
    beside = [f"{name_of(name, found)}: {areas[name]}" for name in others]
    if areas[found.best] not in [areas[name] for name in (found.estimator, *others)]:
        beside.append(f"best is {name_of(found.best, found)}: {areas[found.best]}")
    note = f" ({'; '.join(beside)})" if beside else ""
    return f"{name_of(found.estimator, found)} tells right from wrong with an AUROC of {areas[found.estimator]}{note}"


def fallen(found: Assessment) -> list[str]:
    """The estimators whose AUROC fell beyond doubt, the farthest first."""
    changes = {name: each.auroc_change for name, each in found.drift.items() if each.auroc_change}
    return sorted((name for name in changes if changes[name].high < 0), key=lambda name: changes[name].value)


def came_apart(found: Assessment, estimator: str) -> str:
    before, stale = found.drift[estimator].before.auroc, found.drift[estimator].stale.auroc
    assert before
    assert stale
    return f"{name_of(estimator, found)} from an AUROC of {before.value:.2f} to {stale.value:.2f}"
