"""An enrolment or an audit as a result: the verdict, what could not be judged, and what to do next."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import listing
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import for_unscored
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.models.fare import conformal, figures, meanings
from seatrial.models.fare.audit import Audit
from seatrial.models.fare.detector import Detector
from seatrial.models.fare.lossy import loss_in_pixels
from seatrial.models.fare.pixels import Delivery, Expected, Files, as_pixels, files_of

_MOST_LOST = 0.2  # Past this, the images that could be judged do not speak for the folder.
_SHORT_STREAM = 12  # Fewer images cannot show most swaps, and one can show none.
_CONTENT = "a change of content can be the whole cause of the alarm"
_LOST = ("unreadable", "too small")
_HIDES = "which can hide a swap"
_LOSS_SAMPLE = 40
_AS_GENERATED = "Enrol and verify the images as the generator made them: lossless, in full colour and not resized."
_UNITS = {"blur": "sigma {:g}", "noise": "{:g} levels", "JPEG": "quality {:g}"}
_Changes = dict[int, dict[str, str]]
"""By an image's index, what is new about its size, colour or compression."""


def enrolment_report(detector: Detector, files: Files | None) -> Result:
    """A detector that was read from a file has no `files`, and knows only its calibration."""
    rate, scores = detector.false_alarm_rate_, figures.scores(detector, detector.threshold_)
    promise = f"detector will reject about {number(100 * rate.value, 2)}% of honest images"
    metrics = {"false_alarm_rate": Metric.of(rate, better="lower", range=SHARE)}
    calibration = {"calibration_images": Metric.of(len(detector.calibration_))}
    remedy = _AS_GENERATED if (blindness := _blindness(detector)) else None
    if files is None:
        headline = f"This {promise}" + (f", but {blindness}." if blindness else ".")
        result = Result(headline=headline, metrics=metrics | calibration, figures=[scores], remedy=remedy)
        return result.described(meanings.ENROLMENT_METRICS, {})
    warnings = list(_left_out(files, detector.roles_, detector.crop_))
    if len(compressions := Expected(detector.deliveries_).words["compression"]) > 1:
        warnings.append(
            f"The images are compressed in several ways ({listing(compressions, 4)}), which widens what is accepted. "
            "A detector for each is more sensitive."
        )
    caught = {f"{name}, {_UNITS[name].format(level)}": share for (name, level), share in detector.sensitivity_.items()}
    # Every alteration is tried on the same images, so their errors do not cancel.
    sensitivity, low, high = np.mean([(each.value, each.low, each.high) for each in caught.values()], axis=0).tolist()
    tried, used = next(iter(caught.values())).n, sum(map(detector.roles_.count, ("fitted", "calibration")))
    if blindness:
        # The alterations come after the loss, and stand out. A swap comes before it.
        metrics["sensitivity"], finding = Metric.undefined(blindness, better="higher"), f"but {blindness}"
    else:
        metrics["sensitivity"] = Metric.of(Estimate(sensitivity, low, high, n=tried), better="higher", range=SHARE)
        finding = f"and rejects {sensitivity:.0%} of slightly altered ones"
        if sensitivity < 0.3:
            remedy = "This detector would miss most small changes. Enrol more images, of one size."
    shares = Table.of(alteration=list(caught), rejected_share=[share.value for share in caught.values()])
    problems = [files.problems.get(index, "") for index in range(len(files.names))]
    return Result(
        headline=f"Enrolled {used:,} images: the {promise}, {finding}.",
        metrics=metrics | {"enrolled_images": Metric.of(used)} | calibration,
        tables={
            "sensitivity": shares.shared(),
            "images": Table.of(file=files.names, role=detector.roles_, problem=problems),
        },
        figures=[figures.sensitivity(caught, is_lossy=bool(blindness)), scores],
        warnings=warnings,
        remedy=remedy,
    ).described(meanings.ENROLMENT_METRICS, meanings.ENROLMENT_TABLES)


def _blindness(detector: Detector) -> str | None:
    return detector.loss_ and f"the enrolled images have {detector.loss_}, {_HIDES}"


def _stream_blindness(audit: Audit) -> str | None:
    """Version 1 did not look for loss in the enrolled pixels, but a quiet stream is delivered as they were."""
    if audit.detector.loss_ or audit.detector.content_:
        return _blindness(audit.detector)
    height, width = audit.detector.crop_
    whole = [index for index, fate in enumerate(audit.verdicts) if fate in ("accepted", "rejected", "seen before")]
    images = (audit.images[index] for index in whole[:: len(whole) // _LOSS_SAMPLE or 1][:_LOSS_SAMPLE])
    sample = [as_pixels(image, "images")[:height, :width].copy() for image in images if image is not None]
    loss = loss_in_pixels(sample) if len(sample) >= _SHORT_STREAM else None
    return loss and f"its images have {loss}, {_HIDES}"


def audit_report(audit: Audit, thumbnails: bool, allow_lossy: bool, enrol_with: str) -> Result:
    files, expected = files_of(audit.images), Expected(audit.detector.deliveries_)
    changes = {delivery: expected.changes(delivery) for delivery in set(files.deliveries.values())}
    changed = {index: changes[delivery] for index, delivery in sorted(files.deliveries.items()) if changes[delivery]}
    doubt = _why_undefined(audit)
    # An alarm holds whatever the images have lost. Only silence says too little.
    blindness = _stream_blindness(audit) if not doubt and audit.alarm_after is None else None
    if blindness and not allow_lossy:
        doubt = blindness
    headline, remedy = _finding(audit, changed, doubt, enrol_with)
    warnings = [*_left_out(files, audit.verdicts, audit.detector.crop_), *_cautions(audit, changed, expected, doubt)]
    if blindness and allow_lossy:
        warnings.append(f"The figures are given only because of {argument('allow_lossy', True)}: {blindness}.")
    return Result(
        headline=headline,
        metrics=_metrics(audit, files, doubt, _changed_share(files, expected, len(changed))),
        tables={"images": _images(files, audit, changed), "deliveries": _deliveries(files, audit, changes).shared()},
        figures=figures.of_audit(audit, files.names, changed, thumbnails),
        warnings=warnings,
        remedy=remedy,
    ).described(meanings.AUDIT_METRICS, meanings.AUDIT_TABLES)


def _left_out(files: Files, fates: Sequence[str], crop: tuple[int, int]) -> Iterator[str]:
    """No file is named: warnings are shared, and generators name their files after the prompt."""
    which = "The table `images` names them."
    if files.strays:
        kinds = sorted({PurePath(name).suffix[:6] or "none" for name in files.strays})
        yield f"Passed over {count(len(files.strays), 'file')} with other extensions: {listing(kinds, 3)}."
    if unreadable := fates.count("unreadable"):
        yield f"Skipped {count(unreadable, 'unreadable image')}. {which}"
    for fate, why in (
        ("too small", f"smaller than the enrolled crop of {crop[1]} x {crop[0]} pixels"),
        ("duplicate", "with the same pixels as another"),
        ("near copy", "with nearly the same picture as another"),
        ("enrolled", "that the detector was enrolled on"),
    ):
        if fate in fates:
            yield f"Left out {count(fates.count(fate), 'image')} {why}. {which}"


def _cautions(audit: Audit, changed: _Changes, expected: Expected, doubt: str | None) -> Iterator[str]:
    for aspect, enrolled in expected.words.items():
        if new := Counter(change[aspect] for change in changed.values() if aspect in change):
            yield (
                f"The {aspect} changed in {count(new.total(), 'image')}: found "
                f"{listing(dict(new.most_common()), 3)}, enrolled {listing(enrolled, 3)}."
            )
    if n := int((~audit.is_original).sum()):
        yield f"The stream has {count(n, 'image')} with nearly the same picture as another, and counts such as one."
    if not doubt and (n := int(audit.is_new_content.sum())):
        yield (
            f"The content changed: {count(n, 'image')} past the threshold {'shows' if n == 1 else 'show'} what the "
            "enrolment did not. They count neither for the generator nor against it."
        )
    if not doubt and audit.alarm_after and not audit.detector.content_:
        yield "This detector is of version 1, which takes new content for a swap. Enrol again to tell them apart."
    if not doubt and not len(audit.order):
        yield "No image is new to this stream, so the figures are those of the last look."


def _why_undefined(audit: Audit) -> str | None:
    """Copies are left out of the count: a folder full of them must not hide that its other files are lost."""
    tally = Counter[str](audit.verdicts)
    lost = tally["unreadable"] + tally["too small"]
    offered = lost + len(audit.order) + tally["seen before"]
    if lost > _MOST_LOST * offered:
        causes = " or ".join(cause for cause in _LOST if tally[cause])
        return f"{lost:,} of {count(offered, 'image')} {'is' if lost == 1 else 'are'} {causes}"
    if audit.content_explains_alarm:
        return _CONTENT
    if offered:
        return None
    return "every image is one that the detector was enrolled on" if tally else "there are no images"


def _why_too_short(audit: Audit) -> str | None:
    if audit.alarm_after is not None or (pictures := int(audit.is_original.sum())) >= _SHORT_STREAM:
        return None
    return f"the stream has {count(pictures, 'distinct picture')}, and needs {_SHORT_STREAM} to show a swap"


def _changed_share(files: Files, expected: Expected, changed: int) -> Metric:
    if not expected.words["size"]:
        return Metric.undefined("the detector was not enrolled from files; enrol it from a folder", better="lower")
    if not files.deliveries:
        return Metric.undefined("no image was read from a file", better="lower")
    return Metric.of(changed / len(files.deliveries), better="lower", range=SHARE)


def _finding(audit: Audit, changed: _Changes, doubt: str | None, enrol_with: str) -> tuple[str, str | None]:
    """The headline and the remedy."""
    kinds = sorted({aspect for change in changed.values() for aspect in change}, reverse=True)
    aspects = " and ".join(kinds).replace(" and", ",", max(0, len(kinds) - 2))
    as_enrolled = (
        "Get the images as they were delivered at enrolment, or enrol the certified generator in the new form."
    )
    judged, new = len(audit.history.scores), int(audit.is_new_content.sum())
    failed = int((audit.history.scores > audit.threshold).sum())
    if doubt:
        cause, remedy = f", and the {aspects} changed" if changed else "", "Verify new, whole images."
        if doubt.endswith(_HIDES):
            return (
                f"There is no verdict: the stream raises no alarm, but {doubt}.",
                f"{_AS_GENERATED} If you cannot get those, check that a swap you fear raises the alarm, and then give "
                f"{argument('allow_lossy', True)}.",
            )
        if doubt == _CONTENT:
            cause += f"; {_of(failed, judged)} past the threshold"
            cause += f", and together they have {audit.drift} than enrolled" if audit.drift else ""
            remedy = (
                "Draw the prompts as at enrolment and start a new stream, or run "
                f"`{enrol_with}` on the certified generator's images for the new prompts. If they were drawn so "
                "already, the generator has changed: ask the provider how."
            )
        return f"There is no verdict: {doubt}{cause}.", as_enrolled if changed else remedy
    tally = f"{_of(failed - new, judged)} rejected" + f" (besides {new:,} with new content)" * bool(new)
    if audit.alarm_after is None:
        more = "Verify more images, each from a seed of its own."
        if short := _why_too_short(audit):
            return f"There is no verdict on the generator: {short}; {tally}.", more
        if audit.p_value_with_copies <= audit.alpha:
            return (
                f"There is no verdict: the alarm comes only if near copies count as separate images; {tally}.",
                "Start a new stream, with every image from a seed of its own.",
            )
        if _p_value(audit, len(audit.rejected_duplicates)).low <= audit.alpha:
            return f"There is no verdict: rejected images come again and again; {tally}.", more
        chance = judged * conformal.false_alarm_rate(len(audit.detector.calibration_), audit.alpha).value
        opening = "The stream raises no alarm" if failed > 2 * chance else "No sign of a swap"
        aside = f", but the {aspects} changed" if changed else ""
        return f"{opening}{aside}: {tally}, where chance would reject {number(chance, 2)}.", None
    alarm = f"{tally}, and the alarm came after {audit.alarm_after:,}"
    # An earlier look that put its alarm down to content has not told of a swap.
    told_at = audit.history.alarm_stood_at if audit.detector.content_ else audit.alarm_after
    if told_at <= judged - len(audit.order):
        return (
            f"The stream had raised the alarm before these images: {alarm}.",
            "See the earlier report for the cause. An alarm stays; once it is settled, start a new stream.",
        )
    if changed and not _alarms_without(audit, changed):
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
        f"their way. If so, ask the provider what changed. Run `{enrol_with}` on a version that you certify.",
    )


def _of(some: int, judged: int) -> str:
    return f"{some:,} of {count(judged, 'image')} {'is' if 1 in (some, judged) else 'are'}"


def _alarms_without(audit: Audit, changed: _Changes) -> bool:
    """Whether this run's images that were delivered as enrolled raise the alarm by themselves."""
    measures = audit.history.measures[-len(audit.order) :]
    counted = audit.is_original[-len(audit.order) :] & [index not in changed for index in audit.order]
    evidence = conformal.stream_evidence(audit.detector.reference_, measures[counted], audit.history.seed)
    return conformal.stream_p_value(evidence) <= audit.alpha


def _metrics(audit: Audit, files: Files, doubt: str | None, changed: Metric) -> dict[str, Metric]:
    if doubt or audit.rejected_share is None:
        undefined = Metric.undefined(doubt or "every image shows content that was not enrolled")
        metrics = dict.fromkeys(("p_value", "rejected_share", "least_swapped_share"), undefined)
    else:
        lost = [name for name, verdict in zip(files.names, audit.verdicts, strict=True) if verdict in _LOST]
        lost += [files.names[index] for index in audit.rejected_duplicates]
        share, swapped = len(lost) / (len(lost) + len(audit.history.scores)), audit.least_swapped_share
        rejected = Metric.of(for_unscored(audit.rejected_share, SHARE, share), better="lower")
        if len(audit.order) == len(audit.history.scores):
            items = {files.names[index]: audit.verdicts[index] == "rejected" for index in np.sort(audit.order)}
            new = [files.names[index] for index in audit.order[audit.is_new_content]]
            rejected = rejected.with_items(items | dict.fromkeys(lost + new))
        unknown = share + (1 - share) * float(audit.is_new_content.mean())
        bound = Estimate(swapped, swapped, swapped, "certified")
        at_least = for_unscored(bound, SHARE, unknown) if unknown else swapped
        p_value = _p_value(audit, len(lost))
        is_sharp = not lost and p_value.low == p_value.value
        metrics = {
            "p_value": Metric.undefined(short, better="higher")
            if (short := _why_too_short(audit))
            else Metric.of(p_value.value if is_sharp else p_value, better="higher", range=SHARE),
            "rejected_share": rejected,
            "least_swapped_share": Metric.of(at_least, better="lower", range=SHARE),
        }
    unjudged = len(audit.verdicts) - len(audit.order) - audit.verdicts.count("seen before")
    return metrics | {
        "changed_share": changed,
        "judged_images": Metric.of(len(audit.history.scores)),
        "unjudged_share": Metric.of(unjudged / max(1, len(audit.verdicts)), better="lower", range=SHARE),
    }


def _p_value(audit: Audit, lost: int) -> Estimate:
    """The lower end counts every near copy, and opens the stream with the lost images, each stranger than any other."""
    if not lost:
        return Estimate(audit.p_value, audit.p_value_with_copies, audit.p_value)
    seen = audit.history.measures
    strangest = np.full((lost, 2), np.finfo(np.float32).max)
    evidence = conformal.stream_evidence(audit.detector.reference_, np.vstack([strangest, seen]), audit.history.seed)
    return Estimate(audit.p_value, min(audit.p_value_with_copies, conformal.stream_p_value(evidence)), 1.0)


def _images(files: Files, audit: Audit, changed: _Changes) -> Table:
    indices = np.argsort(-audit.scores, kind="stable").tolist()
    return Table.of(
        file=[files.names[index] for index in indices],
        verdict=[audit.verdicts[index] for index in indices],
        p_value=audit.p_values[indices],
        score=audit.scores[indices],
        reason=[files.problems.get(index, audit.reasons[index]) for index in indices],
        change=["; ".join(changed.get(index, {}).values()) for index in indices],
    )


def _deliveries(files: Files, audit: Audit, changes: dict[Delivery, dict[str, str]]) -> Table:
    verdicts: dict[Delivery, Counter[str]] = defaultdict(Counter)
    for index, delivery in sorted(files.deliveries.items()):
        verdicts[delivery][audit.verdicts[index]] += 1
    kinds = sorted(verdicts, key=lambda delivery: -verdicts[delivery].total())
    return Table.of(
        **{aspect: [getattr(kind, aspect) for kind in kinds] for aspect in ("size", "colour", "compression")},
        changed=[", ".join(changes[kind]) for kind in kinds],
        files=[verdicts[kind].total() for kind in kinds],
        accepted=[verdicts[kind]["accepted"] for kind in kinds],
        rejected=[verdicts[kind]["rejected"] for kind in kinds],
    )
