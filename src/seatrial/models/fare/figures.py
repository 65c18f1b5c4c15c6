"""The pictures of an enrolment and of an audit."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Picture, Series
from seatrial.models.fare.audit import Audit
from seatrial.models.fare.content import NAMES, Content
from seatrial.models.fare.detector import Detector
from seatrial.models.fare.features import SPECTRUM_IMAGES, mean_spectrum, radial_profile
from seatrial.models.fare.pixels import Floats, Pixels, as_pixels, rounded

_SUSPECTS, _SHIFTS, _BINS = 8, 6, 40
_FULL_DECIBELS = 10  # Fixed, so that the noise of an honest sample is not stretched into a pattern.
_LOUDER, _QUIETER = np.array([226, 113, 29]), np.array([42, 111, 219])


def sensitivity(caught: Mapping[str, Estimate], *, is_lossy: bool) -> Figure:
    lossy = "These changes come after the loss, so they do not show that a swap would be caught."
    reach = lossy if is_lossy else "A stream shows far smaller changes."
    return Figure(
        kind="bar",
        title="How small a change is caught",
        caption=f"Held-out images, altered and judged one at a time. {reach}",
        y_label="share rejected",
        series=[Series.of_estimates("", list(caught), caught.values())],
    )


def scores(detector: Detector, threshold: float, audited: Floats | None = None) -> Figure:
    sets = {"enrolled, held out": detector.calibration_} | ({} if audited is None else {"audited": audited})
    # The closed form's scores are squares with a long tail; the network's are logits.
    logarithmic, every = detector.scorer == "closed-form", np.concatenate([*sets.values()])
    low, high = max(every.min(), 0.3) if logarithmic else every.min(), every.max()
    edges = (np.geomspace if logarithmic else np.linspace)(low, max(high, low + 1e-6), _BINS + 1)
    return Figure(
        kind="histogram",
        title="The scores",
        caption="Higher is less like the enrolled generator. No image beyond the line is accepted.",
        x_label="score",
        y_label="share of images",
        x_scale="log" if logarithmic else "linear",
        series=_histograms(sets, edges),
        guides=[Guide(axis="x", value=threshold, label="threshold")],
    )


def _histograms(sets: Mapping[str, Floats], edges: Floats) -> list[Series]:
    return [
        Series(label=label, x=edges, y=np.histogram(values.clip(edges[0], edges[-1]), edges)[0] / len(values))
        for label, values in sets.items()
    ]


def _novelties(content: Content, contents: Floats) -> Figure:
    audited = content.novelty(contents)
    edges = np.linspace(0, max(np.quantile(audited, 0.98), 1.5 * content.limit, 1e-6), _BINS + 1)
    return Figure(
        kind="histogram",
        title="How new the content is",
        caption="By colours, contrast and edges. Beyond the line, a high score is not held against the generator.",
        x_label="distance from the nearest enrolled images",
        y_label="share of images",
        series=_histograms({"enrolled, held out": content.reference, "audited": audited}, edges),
        guides=[Guide(axis="x", value=content.limit, label="new content")],
    )


def _shifts(content: Content, contents: Floats) -> Figure:
    known = content.descriptions
    spreads = np.sqrt((known.var(axis=0) + contents.var(axis=0)) / 2 + 1e-6)
    shifts = (contents.mean(axis=0) - known.mean(axis=0)) / spreads
    largest = np.argsort(-np.abs(shifts), kind="stable")[:_SHIFTS]
    return Figure(
        kind="bar",
        title="How the content has moved",
        caption="The largest changes in the thumbnails. They also show a stream that keeps to one enrolled subject.",
        y_label="audited less enrolled, in standard deviations",
        series=[Series.of("", [NAMES[index] for index in largest], shifts[largest])],
    )


def of_audit(
    audit: Audit, names: Sequence[str], changed: Mapping[int, Mapping[str, str]], thumbnails: bool
) -> list[Figure]:
    if not len(audit.history.scores):
        return []
    drawn = [scores(audit.detector, audit.threshold, audit.history.scores), _evidence(audit)]
    if audit.detector.content_ and (audit.content_explains_alarm or audit.is_new_content.any()):
        drawn[:0] = (draw(audit.detector.content_, audit.history.contents) for draw in (_novelties, _shifts))
    side = len(audit.detector.spectrum_)

    @cache
    def corner(index: int) -> Pixels | None:
        return None if (image := _pixels(audit, index)) is None else image[:side, :side].copy()

    rejected = [index for index in audit.order if audit.verdicts[index] == "rejected"]
    samples = {"audited": list(audit.order)} | ({"rejected": rejected} if len(rejected) < len(audit.order) else {})
    spectra = {"enrolled": audit.detector.spectrum_}
    for label, indices in samples.items():
        corners = [each for index in indices[:SPECTRUM_IMAGES] if (each := corner(index)) is not None]
        if len(corners) >= (1 if label == "audited" else 8):  # The mean of fewer is mostly noise.
            spectra[label] = mean_spectrum(corners, side)
    if len(spectra) > 1:
        drawn += [_profiles(spectra), _spectra(spectra)]
    if thumbnails and len(audit.order):
        drawn.insert(2, _suspects(audit, names, changed))
    return drawn


def _pixels(audit: Audit, index: int) -> Pixels | None:
    return None if (image := audit.images[index]) is None else as_pixels(image, f"image {index}")


def _evidence(audit: Audit) -> Figure:
    return Figure(
        kind="line",
        title="The evidence of a change, image by image",
        caption=f"An honest stream of any length reaches the line with a chance of at most {audit.alpha:g}.",
        x_label="images judged",
        y_label="evidence, in powers of ten",
        series=[Series.of("evidence", np.arange(len(audit.log_evidence) + 1), [0, *audit.log_evidence / np.log(10)])],
        guides=[Guide(axis="y", value=-np.log10(audit.alpha), label="alarm")],
    )


def _suspects(audit: Audit, names: Sequence[str], changed: Mapping[int, Mapping[str, str]]) -> Figure:
    pictures = []
    for index in np.argsort(-audit.scores, kind="stable")[: min(_SUSPECTS, len(audit.order))].tolist():
        why = "; ".join(changed.get(index, {}).values()) or audit.reasons[index]
        if (image := _pixels(audit, index)) is not None:
            name = names[index] if len(names[index]) <= 40 else "…" + names[index][-39:]
            pictures.append(Picture.of(image, name, audit.verdicts[index] + f": {why}" * bool(why)))
    return Figure(
        kind="pictures",
        title="The most suspicious images",
        caption="The traces are rarely visible. If these show content that was not enrolled, suspect the prompts.",
        pictures=pictures,
    )


def _profiles(spectra: Mapping[str, Floats]) -> Figure:
    return Figure(
        kind="line",
        title="Power by frequency",
        caption=f"Means of up to {SPECTRUM_IMAGES} images. Blur lowers the right end and noise lifts it.",
        x_label="cycles a pixel",
        y_label="decibels",
        series=[Series.of(label, *radial_profile(spectrum)) for label, spectrum in spectra.items()],
    )


def _spectra(spectra: Mapping[str, Floats]) -> Figure:
    enrolled, (last, suspect) = spectra["enrolled"], list(spectra.items())[-1]
    low, high = np.quantile([enrolled, suspect], [0.01, 0.98])
    pictures = [
        Picture.of(rounded(255 * (spectrum - low) / max(high - low, 1e-9)), label)
        for label, spectrum in (("enrolled", enrolled), (last, suspect))
    ]
    change = ((suspect - enrolled) / _FULL_DECIBELS).clip(-1, 1)[:, :, None]
    tint = 255 + np.abs(change) * (np.where(change > 0, _LOUDER, _QUIETER) - 255)
    return Figure(
        kind="pictures",
        title="The spectra",
        caption="Low frequencies lie at the centre, and upsampling leaves a grid of peaks. In the difference, orange "
        f"is more power than enrolled and blue less, at full colour by {_FULL_DECIBELS} decibels.",
        pictures=[*pictures, Picture.of(rounded(tint), "difference")],
        raw=False,
    )
