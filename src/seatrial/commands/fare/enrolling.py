"""`fare enroll`."""

from dataclasses import asdict
from functools import partial

import numpy as np

from seatrial.commands.fare import figures
from seatrial.commands.fare.files import warn_of_left_out
from seatrial.commands.fare.options import EnrollOptions
from seatrial.commands.registry import require_extra
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Metric, Result, Table
from seatrial.core.wording import number
from seatrial.io.detectors import DETECTOR_FILE, write_detector
from seatrial.io.images import ImageFolder
from seatrial.io.images.delivery import Expected
from seatrial.models.fare import Detector

_PARAMETERS = {"scorer", "alpha", "calibration_share", "crop", "period", "steps", "mining", "device"}
_UNITS = {"blur": "sigma {:g}", "noise": "{:g} levels", "JPEG": "quality {:g}"}


def run(options: EnrollOptions) -> Result:
    options.require_out("the detector")
    if options.scorer != "closed-form":
        require_extra("torch", f"the {options.scorer} scorer")
    folder = ImageFolder(options.images)
    detector = Detector(**options.model_dump(include=_PARAMETERS), random_state=options.seed, n_jobs=options.jobs)
    try:
        detector.fit(folder)
    except InputError as error:
        if not str(error).startswith("too few"):
            raise
        broken = [folder.names[place] for place in sorted(folder.problems)]
        raise InputError(
            f"{shown(options.images)}: {error}" + f"\nUnreadable: {listing(broken, 5)}." * bool(broken)
        ) from error
    warn_of_left_out(folder, detector.roles_, detector.crop_)
    used = [place for place, role in enumerate(detector.roles_) if role in ("fitted", "calibration")]
    deliveries = {folder.deliveries[place] for place in used}
    if len(compressions := Expected(deliveries).words["compression"]) > 1:
        warn(
            f"The images are compressed in several ways ({listing(compressions, 4)}), which widens what is accepted. "
            "A detector for each is more sensitive."
        )
    state = detector.to_state() | {"deliveries": sorted(map(asdict, deliveries), key=str)}
    caught = {f"{name}, {_UNITS[name].format(level)}": share for (name, level), share in detector.sensitivity_.items()}
    # Every alteration is tried on the same images, so their errors do not cancel.
    sensitivity, low, high = np.mean([(each.value, each.low, each.high) for each in caught.values()], axis=0).tolist()
    rate, tried = detector.false_alarm_rate_, next(iter(caught.values())).n
    return Result(
        headline=f"Enrolled {len(used):,} images: the detector will reject about {number(100 * rate.value, 2)}% of "
        f"honest images, and rejects {sensitivity:.0%} of slightly altered ones.",
        metrics={
            "false_alarm_rate": Metric.of(rate, better="lower", range=SHARE),
            "sensitivity": Metric.of(Estimate(sensitivity, low, high, n=tried), better="higher", range=SHARE),
            "enrolled_images": Metric.of(len(used)),
            "calibration_images": Metric.of(len(detector.calibration_)),
        },
        tables={
            "sensitivity": Table.of(
                alteration=list(caught), rejected_share=[share.value for share in caught.values()]
            ).shared(),
            "images": Table.of(
                file=folder.names,
                role=detector.roles_,
                problem=[folder.problems.get(place, "") for place in range(len(folder))],
            ),
        },
        figures=[figures.sensitivity(caught), figures.scores(detector, detector.threshold_)],
        remedy="This detector would miss most small changes. Enrol more images, of one size and without compression."
        if sensitivity < 0.3
        else None,
        artifacts={"detector": Artifact(DETECTOR_FILE, partial(write_detector, state))},
    )
