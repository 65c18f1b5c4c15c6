"""What a verification finds: a verdict for each image, and one for the stream."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.core.result import Reportable, Result
from seatrial.models.fare.conformal import alarm_after, stream_p_value
from seatrial.models.fare.pixels import DIGEST_BYTES, Floats
from seatrial.models.fare.selection import SKETCH_BYTES

if TYPE_CHECKING:
    from seatrial.models.fare.detector import Detector

Verdict = Literal[
    "accepted", "rejected", "new content", "duplicate", "enrolled", "seen before", "too small", "unreadable"
]


@dataclass(frozen=True, slots=True)
class History:
    """The images that a stream has judged so far, in order. Pass it to the next `verify` to go on."""

    detector: str
    """The fingerprint of the detector that scored them."""
    seed: int
    """The seed of the order and of the tie-breaks, which holds for the whole stream."""
    measures: Floats
    """Each image's score and its amount of fine detail, (n, 2)."""
    digests: NDArray[np.uint8]
    """Hashes of the pixels, by which no image is counted twice."""
    sketches: NDArray[np.uint8]
    """Hashes that are alike for near copies."""
    contents: Floats
    """A row of numbers on each image's coarse content. The rows are empty if the detector knows no content."""
    alarm_stood_at: int = 0
    """The stream's length at the first look whose alarm the content did not explain, or 0. That alarm stays."""

    @property
    def scores(self) -> Floats:
        return self.measures[:, 0]

    def to_state(self) -> dict[str, Any]:
        """Arrays and plain values, for `seatrial.io.detectors.write_history`."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "History":
        """The history whose `state` `to_state` gave."""
        try:
            measures = np.asarray(state["measures"], np.float64).reshape(-1, 2)
            digests = np.asarray(state["digests"], np.uint8).reshape(len(measures), DIGEST_BYTES)
            shape = len(measures), SKETCH_BYTES
            sketches = np.asarray(state.get("sketches", np.zeros(shape)), np.uint8).reshape(shape)
            contents = np.asarray_chkfinite(state.get("contents", np.zeros((len(measures), 0))), np.float64)
            if contents.ndim != 2 or len(contents) != len(measures):
                raise ValueError("the contents do not match the images")
            seed, stood_at = abs(int(state["seed"])), int(state.get("alarm_stood_at", 0))
            return cls(str(state["detector"]), seed, measures, digests, sketches, contents, stood_at)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the history is not whole ({error!r}).\nStart a new stream.") from error


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Audit(Reportable):
    """The first four fields have an entry for each image given; the rest describe the stream, with its history."""

    verdicts: list[Verdict]
    """Accepted or rejected, or else why not. "new content" is past the threshold, but unlike all that was enrolled."""
    scores: Floats
    """Higher is less like the enrolled generator. NaN for an image that was not judged."""
    p_values: Floats
    """The conformal p-value of each image on its own."""
    reasons: list[str]
    """What is most unusual about a rejected image."""
    order: NDArray[np.intp]
    """The indices of the judged images, in the order in which they joined the stream."""
    rejected_duplicates: list[int]
    """The indices of the duplicates of images past the threshold."""
    is_original: NDArray[np.bool_]
    """For each image of the stream, whether it is no near copy of one before it. Only those count as evidence."""
    is_new_content: NDArray[np.bool_]
    """For each image of the stream, whether it is past the threshold and the stream's new content may be why."""
    content_explains_alarm: bool
    """Whether a change of content can be the alarm's whole cause. It then shows no swap, and rules none out."""
    alpha: float
    """The false-alarm rate, of single images and of the stream."""
    threshold: float
    """The score above which an image is rejected."""
    rejected_share: Estimate | None
    """`None` if no image could be judged, or the content explains the alarm. Its interval allows for new content."""
    least_swapped_share: float
    """A 95% lower bound, for one look, on the share of images that are not as enrolled."""
    log_evidence: Floats
    """The natural logarithm of the evidence against the stream after each image."""
    p_value_with_copies: float
    """`p_value` if near copies were independent, and never higher. A swap that shows only among them shows here."""
    drift: Literal["less detail", "more detail"] | None
    """How the images differ as a whole, if that alone is enough for an alarm."""
    history: History
    """The stream so far, for the next `verify`."""
    detector: "Detector"
    """The detector, as it was when it judged."""
    images: Sequence[Any]
    """The images as they were given, of which the report pictures a few."""

    def report(self, *, thumbnails: bool = True, allow_lossy: bool = False, enrol_with: str = "Detector.fit") -> Result:
        """The verdict on the stream, which allows for lost images and near copies as the bare `p_value` does not.

        Args:
            thumbnails: Include the most suspicious images.
            allow_lossy: Let a stream pass although the enrolled images had lost the generator's traces.
            enrol_with: What the remedy calls an enrolment.
        """
        from seatrial.models.fare.report import audit_report

        return audit_report(self, thumbnails, allow_lossy, enrol_with)

    @property
    def p_value(self) -> float:
        """Of "the generator and the content are as enrolled". It holds however often it is read as the stream grows."""
        return stream_p_value(self.log_evidence)

    @property
    def alarm_after(self) -> int | None:
        """How many images it took for `p_value` to reach `alpha`, if it did."""
        return alarm_after(self.log_evidence, self.alpha)
