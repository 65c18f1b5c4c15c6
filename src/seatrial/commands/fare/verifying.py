"""`fare verify`."""

from collections import Counter, defaultdict
from functools import partial

import numpy as np
from pydantic import TypeAdapter, ValidationError

from seatrial.commands.fare import figures
from seatrial.commands.fare.files import warn_of_left_out
from seatrial.commands.fare.options import VerifyOptions
from seatrial.commands.items import with_items
from seatrial.commands.registry import require_extra
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Metric, Result, Table
from seatrial.core.widening import for_unscored
from seatrial.core.wording import count, number
from seatrial.io.detectors import HISTORY_FILE, read_detector, read_history, write_history
from seatrial.io.images import ImageFolder
from seatrial.io.images.delivery import Delivery, Expected
from seatrial.models.fare import Audit, Detector, History, conformal

_MOST_LOST = 0.2  # Past this, the images that could be judged do not speak for the folder.
_SHORT_STREAM = 12  # Fewer images cannot show most swaps, and one can show none.
_LOST = ("unreadable", "too small")
_DELIVERIES = TypeAdapter(list[Delivery])


def run(options: VerifyOptions) -> Result:
    detector, expected = _open(options)
    history = History.from_state(read_history(options.resume)) if options.resume else None
    folder = ImageFolder(options.images)
    audit = detector.verify(folder, alpha=options.alpha, history=history, shuffle=options.shuffle, seed=options.seed)
    warn_of_left_out(folder, audit.verdicts, detector.crop_)
    changes = {delivery: expected.changes(delivery) for delivery in set(folder.deliveries.values())}
    changed = {place: changes[delivery] for place, delivery in sorted(folder.deliveries.items()) if changes[delivery]}
    _warn_of_changes(changed, expected)
    tally = Counter[str](audit.verdicts)
    doubt = _why_undefined(audit, tally)
    if copies := int((~audit.is_original).sum()):
        warn(
            f"The stream has {count(copies, 'image')} with nearly the same picture as another, and counts such as one."
        )
    if not doubt and not len(audit.order):
        warn("No image is new to this stream, so the figures are those of the last look.")
    headline, remedy = _finding(detector, audit, changed, doubt)
    return Result(
        headline=headline,
        metrics=_metrics(detector, folder, audit, tally, doubt, _changed_share(folder, expected, len(changed))),
        tables={"images": _images(folder, audit, changed), "deliveries": _deliveries(folder, audit, changes).shared()},
        figures=figures.of_audit(detector, audit, folder, changed, options.thumbnails),
        remedy=remedy,
        artifacts={"history": Artifact(HISTORY_FILE, partial(write_history, audit.history.to_state()))},
    )


def _open(options: VerifyOptions) -> tuple[Detector, Expected]:
    state = read_detector(options.detector)
    if "scorer.bayar.weight" in state:
        require_extra("torch", "a detector with a network")
    try:
        detector = Detector.from_state(state, device=options.device, n_jobs=options.jobs)
        deliveries = _DELIVERIES.validate_python(state.get("deliveries", []))
    except (InputError, ValidationError) as error:
        raise InputError(f"{shown(options.detector)}: {error}") from error
    return detector, Expected(deliveries)


def _why_undefined(audit: Audit, tally: Counter[str]) -> str | None:
    """Copies are left out of the count: a folder full of them must not hide that its other files are lost."""
    lost = tally["unreadable"] + tally["too small"]
    offered = lost + len(audit.order) + tally["seen before"]
    if lost > _MOST_LOST * offered:
        causes = " or ".join(cause for cause in ("unreadable", "too small") if tally[cause])
        return f"{lost:,} of {count(offered, 'image')} {'is' if lost == 1 else 'are'} {causes}"
    return "every image is one that the detector was enrolled on" if not offered else None


def _why_too_short(audit: Audit) -> str | None:
    if audit.alarm_after is not None or (pictures := int(audit.is_original.sum())) >= _SHORT_STREAM:
        return None
    return f"the stream has {count(pictures, 'distinct picture')}, and needs {_SHORT_STREAM} to show a swap"


def _changed_share(folder: ImageFolder, expected: Expected, changed: int) -> Metric:
    if not expected.words["size"]:
        return Metric.undefined("the detector was not enrolled from files; enrol it with `fare enroll`", better="lower")
    if not folder.deliveries:
        return Metric.undefined("no file is readable", better="lower")
    return Metric.of(changed / len(folder.deliveries), better="lower", range=SHARE)


def _warn_of_changes(changed: dict[int, dict[str, str]], expected: Expected) -> None:
    for aspect, enrolled in expected.words.items():
        if found := Counter(change[aspect] for change in changed.values() if aspect in change):
            warn(
                f"The {aspect} changed in {count(found.total(), 'image')}: found "
                f"{listing(dict(found.most_common()), 3)}, enrolled {listing(enrolled, 3)}."
            )


def _finding(
    detector: Detector, audit: Audit, changed: dict[int, dict[str, str]], doubt: str | None
) -> tuple[str, str | None]:
    """The headline and the remedy."""
    kinds = sorted({aspect for change in changed.values() for aspect in change}, reverse=True)
    aspects = " and ".join(kinds).replace(" and", ",", max(0, len(kinds) - 2))
    as_enrolled = (
        "Get the images as they were delivered at enrolment, or enrol the certified generator in the new form."
    )
    if doubt:
        cause = f", and the {aspects} changed" if changed else ""
        return f"There is no verdict: {doubt}{cause}.", as_enrolled if changed else "Verify new, whole images."
    judged, rejected = len(audit.history.scores), int((audit.history.scores > audit.threshold).sum())
    tally = f"{rejected:,} of {count(judged, 'image')} {'is' if 1 in (rejected, judged) else 'are'} rejected"
    if audit.alarm_after is None:
        more = "Verify more images, each from a seed of its own."
        if short := _why_too_short(audit):
            return f"There is no verdict on the generator: {short}; {tally}.", more
        if audit.p_value_with_copies <= audit.alpha:
            return (
                f"There is no verdict: the alarm comes only if near copies count as separate images; {tally}.",
                "Start a new stream, with every image from a seed of its own.",
            )
        if _p_value(detector, audit, len(audit.rejected_duplicates)).low <= audit.alpha:
            return f"There is no verdict: rejected images come again and again; {tally}.", more
        chance = judged * conformal.false_alarm_rate(len(detector.calibration_), audit.alpha).value
        opening = "The stream raises no alarm" if rejected > 2 * chance else "No sign of a swap"
        aside = f", but the {aspects} changed" if changed else ""
        return f"{opening}{aside}: {tally}, where chance would reject {number(chance, 2)}.", None
    alarm = f"{tally}, and the alarm came after {audit.alarm_after:,}"
    if audit.alarm_after <= judged - len(audit.order):
        return (
            f"The stream had raised the alarm before these images: {alarm}.",
            "See the earlier report for the cause. An alarm stays; once it is settled, start a new stream.",
        )
    if changed and not _alarms_without(detector, audit, changed):
        return (
            f"The {aspects} changed, which can raise the alarm without a new generator: {alarm}.",
            f"A change of delivery can also hide a swap. {as_enrolled}",
        )
    # Where single images stand out, they say more than the drift that they bring about.
    finding = (
        f"Taken together, these images have {audit.drift} than the enrolled generator's"
        if audit.drift and not audit.least_swapped_share
        else "These images are not all from the enrolled generator"
    )
    return (
        f"{finding}: {alarm}.",
        "Check that the prompts are drawn as at enrolment, and that nothing filtered or recompressed the images on "
        "their way. If so, ask the provider what changed. Run `seatrial fare enroll` on a version that you certify.",
    )


def _alarms_without(detector: Detector, audit: Audit, changed: dict[int, dict[str, str]]) -> bool:
    """Whether this run's images that were delivered as enrolled raise the alarm by themselves."""
    measures = audit.history.measures[-len(audit.order) :]
    counted = audit.is_original[-len(audit.order) :] & [place not in changed for place in audit.order]
    evidence = conformal.stream_evidence(detector.reference_, measures[counted], audit.history.seed)
    return conformal.stream_p_value(evidence) <= audit.alpha


def _metrics(
    detector: Detector, folder: ImageFolder, audit: Audit, tally: Counter[str], doubt: str | None, changed: Metric
) -> dict[str, Metric]:
    if doubt or audit.rejected_share is None:
        metrics = dict.fromkeys(("p_value", "rejected_share", "least_swapped_share"), Metric.undefined(doubt or ""))
    else:
        lost = [name for name, verdict in zip(folder.names, audit.verdicts, strict=True) if verdict in _LOST]
        lost += [folder.names[place] for place in audit.rejected_duplicates]
        share, swapped = len(lost) / (len(lost) + len(audit.history.scores)), audit.least_swapped_share
        rejected = Metric.of(for_unscored(audit.rejected_share, SHARE, share), better="lower")
        if len(audit.order) == len(audit.history.scores):
            items = {folder.names[place]: audit.verdicts[place] == "rejected" for place in np.sort(audit.order)}
            rejected = with_items(rejected, items | dict.fromkeys(lost))
        at_least = for_unscored(Estimate(swapped, swapped, swapped, "certified"), SHARE, share) if lost else swapped
        p_value = _p_value(detector, audit, len(lost))
        is_sharp = not lost and p_value.low == p_value.value
        metrics = {
            "p_value": Metric.undefined(short, better="higher")
            if (short := _why_too_short(audit))
            else Metric.of(p_value.value if is_sharp else p_value, better="higher", range=SHARE),
            "rejected_share": rejected,
            "least_swapped_share": Metric.of(at_least, better="lower", range=SHARE),
        }
    return metrics | {
        "changed_share": changed,
        "judged_images": Metric.of(len(audit.history.scores)),
        "unjudged_share": Metric.of(
            (len(folder) - len(audit.order) - tally["seen before"]) / len(folder), better="lower", range=SHARE
        ),
    }


def _p_value(detector: Detector, audit: Audit, lost: int) -> Estimate:
    """The lower end counts every near copy, and opens the stream with the lost images, each stranger than any other."""
    if not lost:
        return Estimate(audit.p_value, audit.p_value_with_copies, audit.p_value)
    seen = audit.history.measures
    strangest = np.full((lost, 2), np.finfo(np.float32).max)
    evidence = conformal.stream_evidence(detector.reference_, np.vstack([strangest, seen]), audit.history.seed)
    return Estimate(audit.p_value, min(audit.p_value_with_copies, conformal.stream_p_value(evidence)), 1.0)


def _images(folder: ImageFolder, audit: Audit, changed: dict[int, dict[str, str]]) -> Table:
    places = np.argsort(-audit.scores, kind="stable").tolist()
    return Table.of(
        file=[folder.names[place] for place in places],
        verdict=[audit.verdicts[place] for place in places],
        p_value=audit.p_values[places],
        score=audit.scores[places],
        reason=[folder.problems.get(place, audit.reasons[place]) for place in places],
        change=["; ".join(changed.get(place, {}).values()) for place in places],
    )


def _deliveries(folder: ImageFolder, audit: Audit, changes: dict[Delivery, dict[str, str]]) -> Table:
    verdicts: dict[Delivery, Counter[str]] = defaultdict(Counter)
    for place, delivery in sorted(folder.deliveries.items()):
        verdicts[delivery][audit.verdicts[place]] += 1
    kinds = sorted(verdicts, key=lambda delivery: -verdicts[delivery].total())
    return Table.of(
        **{aspect: [getattr(kind, aspect) for kind in kinds] for aspect in ("size", "colour", "compression")},
        changed=[", ".join(changes[kind]) for kind in kinds],
        files=[verdicts[kind].total() for kind in kinds],
        accepted=[verdicts[kind]["accepted"] for kind in kinds],
        rejected=[verdicts[kind]["rejected"] for kind in kinds],
    )
