"""What both commands tell the user about the files that they could not use."""

from collections.abc import Sequence
from pathlib import PurePath

from seatrial.core.errors import listing, warn
from seatrial.core.wording import count
from seatrial.io.images import ImageFolder

_WHICH = "The table `images` names them."


def warn_of_left_out(folder: ImageFolder, fates: Sequence[str], crop: tuple[int, int]) -> None:
    """No file is named: warnings are shared, and generators name their files after the prompt."""
    if folder.strays:
        kinds = sorted({PurePath(name).suffix[:6] or "none" for name in folder.strays})
        warn(f"Passed over {count(len(folder.strays), 'file')} with other extensions: {listing(kinds, 3)}.")
    if folder.problems:
        warn(f"Skipped {count(len(folder.problems), 'unreadable image')}. {_WHICH}")
    for fate, why in (
        ("too small", f"smaller than the enrolled crop of {crop[1]} x {crop[0]} pixels"),
        ("duplicate", "with the same pixels as another"),
        ("near copy", "with nearly the same picture as another"),
        ("enrolled", "that the detector was enrolled on"),
    ):
        if found := fates.count(fate):
            warn(f"Left out {count(found, 'image')} {why}. {_WHICH}")
