"""Enrol a generator from its images, and verify later ones."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from seatrial.core.checks import require_choice, require_positive, require_range, require_whole
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import for_unscored, mean_interval, share_interval
from seatrial.core.result import ReportingEstimator, Result
from seatrial.models.fare import conformal
from seatrial.models.fare.audit import Audit, History, Verdict
from seatrial.models.fare.closed_form import ClosedForm
from seatrial.models.fare.content import KNOWN_IMAGES, SIZE, Content, describe_content
from seatrial.models.fare.features import SPECTRUM_IMAGES, mean_spectrum, spectrum_side
from seatrial.models.fare.lossy import loss_in_files, loss_in_pixels
from seatrial.models.fare.pixels import (
    ALTER,
    DIGEST_BYTES,
    LADDERS,
    Delivery,
    Floats,
    Pixels,
    as_pixels,
    as_sequence,
    digest,
    files_of,
    lot,
    map_indices,
)
from seatrial.models.fare.selection import LEAST_SIDE, SKETCH_BYTES, originals, select, sketch

if TYPE_CHECKING:
    from seatrial.models.fare.network import Network

SCORERS = ("closed-form", "network-small", "network")
_ADVISED_FALSE_ALARMS = 5  # Among the calibration images. The rate is then known within about a factor of 2.
_TRIED_IMAGES = 40


class _Examined(NamedTuple):
    digest: bytes
    features: Floats
    sketch: bytes
    content: Floats


class Detector(ReportingEstimator, BaseEstimator):
    """Learn what one generator's images look like below their content, and reject images that differ.

    An image's p-value is (1 + the calibration scores at least as high as its own) / (1 + the calibration images).

    >>> rng = np.random.default_rng(0)
    >>> detector = Detector(alpha=0.05).fit(rng.integers(100, 140, (120, 32, 32, 3)))
    >>> striped = rng.integers(100, 140, (10, 32, 32, 3)) + np.resize([8, -8], (32, 1))
    >>> audit = detector.verify(striped)
    >>> audit.rejected_share.value, audit.p_value < 0.001
    (1.0, True)

    Args:
        scorer: "closed-form", or with torch "network-small" or the paper's "network".
        alpha: The share of honest images that may be rejected.
        calibration_share: The share of the images that is held out from all fitting, or more if `alpha` needs it.
        crop: The most pixels a side that are read, from the top left. Nothing is ever resized.
        period: 4 or 8. The closed form looks for patterns that repeat after this many pixels, or a divisor of it.
        steps: A network's training steps.
        mining: Whether a network also trains against samples near its boundary.
        device: Where a network runs.
        random_state: The seed of the split, the contradictions and the network.
        n_jobs: How many cores to use; `None` is all.

    Attributes:
        crop_: The height and width that are read. A smaller image cannot be judged.
        reference_: The score and the amount of fine detail of each held-out image, (n, 2).
        calibration_: Those scores, sorted.
        threshold_: The score above which an image is rejected.
        false_alarm_rate_: The share of honest images above that threshold, with its interval.
        spectrum_: The mean power spectrum in decibels, with frequency 0 at the centre.
        roles_: After `fit`, whether each image was "fitted", kept for "calibration", or why it was left out.
        sensitivity_: After `fit`, the share of held-out images that is rejected after each (alteration, strength).
        content_: The coarse content of the enrolled images. `None` for a stored detector of version 1.
        deliveries_: The sizes, colours and compressions that were enrolled, if the images were an `ImageFolder`.
        loss_: What erased the generator's traces from the enrolled images, such as "lossy compression", or `None`.
    """

    def __init__(
        self,
        scorer: str = "closed-form",
        *,
        alpha: float = 0.01,
        calibration_share: float = 0.4,
        crop: int = 512,
        period: int = 4,
        steps: int | None = None,
        mining: bool = True,
        device: str | None = None,
        random_state: int = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.scorer, self.alpha, self.calibration_share, self.crop = scorer, alpha, calibration_share, crop
        self.period, self.steps, self.mining, self.device = period, steps, mining, device
        self.random_state, self.n_jobs = random_state, n_jobs

    def fit(self, images: Any, y: None = None) -> Self:
        """Enrol `images`: an `ImageFolder`, or arrays, tensors or Pillow images of any sizes. `y` is ignored."""
        self._check_parameters()
        images, seed, jobs = as_sequence(images), self.random_state, self.n_jobs
        chosen = select(
            images, alpha=self.alpha, share=self.calibration_share, most_side=self.crop, seed=seed, jobs=jobs
        )

        def load(index: int) -> Pixels:
            if (image := images[index]) is None:
                raise InputError(f"image {index} can no longer be read.\nLeave the images alone while they enrol.")
            return as_pixels(image, f"image {index}")[: chosen.crop[0], : chosen.crop[1]]

        def fitted(order: int) -> Pixels:
            return load(chosen.fitted[order])

        scorer: ClosedForm | Network
        if self.scorer == "closed-form":
            scorer = ClosedForm.fit(fitted, len(chosen.fitted), period=self.period, seed=seed, jobs=jobs)
        else:
            training: Any = {"name": self.scorer, "steps": self.steps, "mining": self.mining, "device": self.device}
            scorer = _network().fit(fitted, len(chosen.fitted), seed=seed, jobs=jobs, **training)
        held = chosen.held_out

        def calibrated(order: int) -> tuple[Floats, Floats]:
            return scorer.describe(image := load(held[order])), describe_content(image)

        features, shown = zip(*map_indices(calibrated, len(held), jobs, "Calibrating"), strict=True)
        known = min(len(chosen.fitted), KNOWN_IMAGES)
        contents = map_indices(lambda order: describe_content(fitted(order)), known, jobs, "Reading the content")
        self.content_: Content | None = Content.fit(np.array(contents), np.array(shown))
        spectrum = mean_spectrum(map(load, held[:SPECTRUM_IMAGES]), spectrum_side(chosen.crop))
        self._adopt(scorer, chosen.crop, _measures(scorer, [*features]), chosen.digests, spectrum)
        self.roles_, self._files = chosen.roles, files_of(images)
        deliveries = [self._files.deliveries[each] for each in held + chosen.fitted if self._files.deliveries]
        tried = [load(index).copy() for index in held[:_TRIED_IMAGES]]
        self.deliveries_, self.loss_ = set(deliveries), loss_in_files(deliveries) or loss_in_pixels(tried)
        self.sensitivity_ = self._sensitivity(tried)
        if len(held) < (advised := conformal.least_calibration(self.alpha / _ADVISED_FALSE_ALARMS)):
            rate = self.false_alarm_rate_
            warn(
                f"With {len(held):,} calibration images, the false-alarm rate of single images may be anywhere from "
                f"{rate.low:.2%} to {rate.high:.2%}. {advised:,} or more would pin it down."
            )
        return self

    def report(self) -> Result:
        """The false-alarm rate and, after `fit`, how small a change is caught and what became of each image."""
        from seatrial.models.fare.report import enrolment_report

        check_is_fitted(self)
        return enrolment_report(self, getattr(self, "_files", None))

    def verify(
        self,
        images: Any,
        *,
        alpha: float | None = None,
        history: History | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> Audit:
        """Judge each image, and the stream that they form.

        An image counts once, and not at all if it was enrolled. A near copy gets a verdict, and adds no evidence.
        If the stream shows content that was not enrolled, such images are not held against the generator.

        Args:
            images: As for `fit`, with `None` for one that cannot be read.
            alpha: The false-alarm rate, of single images and of the stream. By default the enrolled one.
            history: That of the last audit, whose stream these images continue. Give it for every further look.
            shuffle: Test in a random order. Otherwise the order is that in time, and sorting by content alarms.
            seed: The seed of that order. With `history`, its seed holds.
        """
        check_is_fitted(self)
        images, alpha = as_sequence(images), self.alpha if alpha is None else alpha
        threshold = conformal.threshold(self.calibration_, alpha)
        numbers = SIZE if self.content_ else 0
        history = history or History(
            self._fingerprint, seed, np.empty((0, 2)), _rows([]), _rows([], SKETCH_BYTES), np.empty((0, numbers))
        )
        if history.detector != self._fingerprint or history.contents.shape[1] != numbers:
            raise InputError("the stream to resume was judged by another detector.\nUse that one, or start anew.")
        verdicts, fresh, duplicates = self._examine(images, set(map(bytes, history.digests)))
        lots = {index: lot(each.digest, history.seed) for index, each in fresh.items()}
        order = sorted(fresh, key=lots.__getitem__) if shuffle else list(fresh)
        earlier, history = len(history.scores), self._extended(history, [fresh[index] for index in order])
        stream, above = history.measures, history.scores > threshold
        pictures = originals([*map(bytes, history.sketches)])
        is_original = pictures == np.arange(len(stream))
        evidence = with_copies = conformal.stream_evidence(self.reference_, stream[is_original], history.seed)
        if not is_original.all():
            with_copies = conformal.stream_evidence(self.reference_, stream, history.seed)
        less, more = (conformal.stream_p_value(each) <= alpha for each in evidence[1:])

        is_new, is_explained = self._put_down_to_content(history, is_original, above, alpha)
        if conformal.stream_p_value(evidence) <= alpha and not is_explained:
            history = replace(history, alarm_stood_at=history.alarm_stood_at or len(stream))
        rejected_share = None if is_explained else _rejected_share(above, is_new, pictures)
        honest_rate = conformal.false_alarm_rate(len(self.calibration_), alpha)
        swapped = 0 if is_explained else int((above & ~is_new)[is_original].sum())

        scores, p_values, reasons = np.full(len(images), np.nan), np.full(len(images), np.nan), [""] * len(images)
        scores[order] = history.scores[earlier:]
        p_values[order] = conformal.p_values(self.calibration_, scores[order])
        if failed := [index for index in order if scores[index] > threshold]:
            causes = self._scorer.reasons(np.array([fresh[index].features for index in failed]))
            for index, reason, new in zip(failed, causes, is_new[earlier:][above[earlier:]], strict=True):
                verdicts[index], reasons[index] = "new content" if new else "rejected", reason
        return Audit(
            verdicts=verdicts,
            scores=scores,
            p_values=p_values,
            reasons=reasons,
            order=np.array(order, np.intp),
            rejected_duplicates=[index for index, first in duplicates.items() if scores[first] > threshold],
            is_original=is_original,
            is_new_content=is_new,
            content_explains_alarm=is_explained,
            alpha=alpha,
            threshold=threshold,
            rejected_share=rejected_share,
            least_swapped_share=conformal.least_swapped_share(swapped, int(is_original.sum()), honest_rate),
            log_evidence=evidence.max(axis=0)[is_original.cumsum() - 1],
            p_value_with_copies=min(map(conformal.stream_p_value, (evidence, with_copies))),
            drift="less detail" if less else "more detail" if more else None,
            history=history,
            detector=copy.copy(self),
            images=images,
        )

    def score_samples(self, images: Any) -> Floats:
        """As in scikit-learn, lower is more abnormal: the scores of `verify`, negated, for all `images`."""
        check_is_fitted(self)
        images = as_sequence(images)

        def describe(index: int) -> Floats:
            if (features := self._describe(as_pixels(images[index], f"image {index}"))) is None:
                raise InputError(
                    f"image {index} is smaller than the enrolled {self.crop_[1]} x {self.crop_[0]} pixels.\n"
                    "Leave it out, or use `verify`."
                )
            return features

        return -_measures(self._scorer, map_indices(describe, len(images), self.n_jobs, "Scoring"))[:, 0]

    def predict(self, images: Any) -> NDArray[np.int_]:
        """For each of `images`, 1 if it is accepted, else -1. Only `verify` tells new content from a rejection."""
        return np.where(-self.score_samples(images) > self.threshold_, -1, 1)

    def to_state(self) -> dict[str, Any]:
        """Arrays and plain values, for `seatrial.io.detectors.write_detector`."""
        check_is_fitted(self)
        parameters = {key: value for key, value in self.get_params().items() if key not in ("device", "n_jobs")}
        arrays = {f"scorer.{key}": array for key, array in self._scorer.arrays().items()}
        return {
            "parameters": parameters,
            "crop": list(self.crop_),
            "reference": self.reference_,
            "digests": _rows(sorted(self._enrolled)),
            "spectrum": self.spectrum_,
            "deliveries": sorted(map(asdict, self.deliveries_), key=str),
            "loss": self.loss_,
            **arrays,
            **(self.content_.arrays() if self.content_ else {}),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], *, device: str | None = None, n_jobs: int | None = None) -> Self:
        """The detector whose `state` `to_state` gave. `device` and `n_jobs` are as in the constructor."""
        try:
            detector = cls(**state["parameters"], device=device, n_jobs=n_jobs)
            detector._check_parameters()
            arrays = {key.removeprefix("scorer."): value for key, value in state.items()}
            scorer = (
                ClosedForm.restore(arrays, detector.period)
                if detector.scorer == "closed-form"
                else _network().restore(arrays, detector.scorer, device)
            )
            height, width = map(int, state["crop"])
            if min(height, width) < LEAST_SIDE:
                raise ValueError("the crop is too small")
            digests = [*map(bytes, state["digests"].reshape(-1, DIGEST_BYTES))]
            spectrum = state["spectrum"].reshape((spectrum_side((height, width)),) * 2)
            detector._adopt(scorer, (height, width), state["reference"].reshape(-1, 2), digests, spectrum)
            detector.content_ = Content.restore(state, len(detector.reference_))
            detector.deliveries_ = TypeAdapter(set[Delivery]).validate_python(state.get("deliveries", []))
            loss = state["loss"] if "loss" in state else loss_in_files(detector.deliveries_)
            detector.loss_ = TypeAdapter(str | None).validate_python(loss)
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"the detector is not whole ({error!r}).\nEnrol again.") from error
        return detector

    def _check_parameters(self) -> None:
        require_choice(SCORERS, scorer=self.scorer)
        require_positive(1, alpha=self.alpha, calibration_share=self.calibration_share)
        require_whole(LEAST_SIDE, crop=self.crop)
        if self.random_state is None:
            raise InputError("random_state is stored with the detector, so it cannot be None.\nGive a whole number.")
        require_whole(0, period=self.period, random_state=self.random_state)
        require_range(1, steps=self.steps)
        if self.period not in (4, 8):
            raise InputError(f"period must be 4 or 8, found {self.period}.")

    def _adopt(
        self,
        scorer: "ClosedForm | Network",
        crop: tuple[int, int],
        held: Floats,
        digests: list[bytes],
        spectrum: Floats,
    ) -> None:
        self._scorer, self._enrolled = scorer, frozenset(digests)
        self.crop_, self.reference_, self.calibration_, self.spectrum_ = crop, held, np.sort(held[:, 0]), spectrum
        self.threshold_ = conformal.threshold(self.calibration_, self.alpha)
        self.false_alarm_rate_ = conformal.false_alarm_rate(len(held), self.alpha)
        self._fingerprint = hashlib.sha256(self.calibration_.tobytes()).hexdigest()

    def _describe(self, pixels: Pixels) -> Floats | None:
        corner = pixels[: self.crop_[0], : self.crop_[1]]
        return self._scorer.describe(corner) if corner.shape[:2] == self.crop_ else None

    def _put_down_to_content(
        self, history: History, is_original: NDArray[np.bool_], above: NDArray[np.bool_], alpha: float
    ) -> tuple[NDArray[np.bool_], bool]:
        """Which images past the threshold the stream's content may explain, and whether it explains an alarm."""
        if not (content := self.content_):
            return np.zeros_like(above), False
        is_explained = not history.alarm_stood_at and content.explains_alarm(
            history.contents[is_original], history.measures[is_original], self.reference_, alpha, history.seed
        )
        novelties = content.novelty(history.contents)
        is_familiar = novelties <= content.limit
        # Where most familiar images fail as well, the content is not the cause.
        may_be_content = is_explained or (
            (above & is_familiar).sum() <= is_familiar.sum() / 2
            and content.is_novel(novelties[is_original], history.seed)
        )
        return above & ~is_familiar & may_be_content, is_explained

    def _extended(self, history: History, images: list[_Examined]) -> History:
        return History(
            history.detector,
            history.seed,
            np.concatenate([history.measures, _measures(self._scorer, [each.features for each in images])]),
            np.concatenate([history.digests, _rows([each.digest for each in images])]),
            np.concatenate([history.sketches, _rows([each.sketch for each in images], SKETCH_BYTES)]),
            np.vstack([history.contents, *(each.content for each in images)]),
            history.alarm_stood_at,
        )

    def _examine(
        self, images: Sequence[Any], earlier: set[bytes]
    ) -> tuple[list[Verdict], dict[int, _Examined], dict[int, int]]:
        """Why each image is left out, else "accepted" for now.

        Then, by index, what was found in each of the latter, and the image that a duplicate repeats.
        """

        def examine(index: int) -> Verdict | _Examined:
            if (image := images[index]) is None:
                return "unreadable"
            pixels = as_pixels(image, f"image {index}")
            if (identity := digest(pixels)) in self._enrolled or identity in earlier:
                return "seen before" if identity in earlier else "enrolled"
            if (features := self._describe(pixels)) is None:
                return "too small"
            content = describe_content(pixels[: self.crop_[0], : self.crop_[1]]) if self.content_ else np.empty(0)
            return _Examined(identity, features, sketch(pixels), content)

        verdicts: list[Verdict] = []
        met: dict[bytes, int] = {}
        fresh, duplicates = {}, {}
        for index, seen in enumerate(map_indices(examine, len(images), self.n_jobs, "Judging")):
            if isinstance(seen, str):
                verdicts.append(seen)
            elif (first := met.setdefault(seen.digest, index)) == index:
                verdicts.append("accepted")
                fresh[index] = seen
            else:
                verdicts.append("duplicate")
                duplicates[index] = first
        return verdicts, fresh, duplicates

    def _sensitivity(self, images: list[Pixels]) -> dict[tuple[str, float], Estimate]:
        rungs = [(name, strength) for name, ladder in LADDERS.items() for strength in ladder]

        def caught(index: int) -> NDArray[np.bool_]:
            altered = (ALTER[name](images[index], strength, index) for name, strength in rungs)
            return _measures(self._scorer, [*map(self._scorer.describe, altered)])[:, 0] > self.threshold_

        counts = np.sum(map_indices(caught, len(images), self.n_jobs, "Trying alterations"), axis=0)
        return {rung: share_interval(int(hits), len(images)) for rung, hits in zip(rungs, counts, strict=True)}


def _network() -> "type[Network]":
    from seatrial.models.fare.network import Network  # Late: the closed form runs without torch.

    return Network


def _rejected_share(above: NDArray[np.bool_], is_new: NDArray[np.bool_], pictures: NDArray[np.intp]) -> Estimate | None:
    """Its upper end is never below that of all images past the threshold, or new content would help a gate to pass."""
    if is_new.all():
        return None
    of_the_rest = mean_interval(above[~is_new], score_range=SHARE, clusters=pictures[~is_new])
    share = for_unscored(of_the_rest, SHARE, float(is_new.mean()))
    if not is_new.any():
        return share
    return replace(share, high=max(share.high, mean_interval(above, score_range=SHARE, clusters=pictures).high))


def _rows(digests: list[bytes], width: int = DIGEST_BYTES) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, width)


def _measures(scorer: "ClosedForm | Network", features: list[Floats]) -> Floats:
    measures = scorer.measures(np.array(features)) if features else np.empty((0, 2))
    if not np.isfinite(measures).all():  # A NaN exceeds no threshold, so it would be accepted.
        raise InputError("the detector gives scores that are not finite.\nEnrol again, or with another scorer.")
    return measures
