"""What both commands tell the user about the files that they could not use."""

from collections.abc import Sequence

from seatrial.core.errors import clipped, listing, warn
from seatrial.core.wording import count
from seatrial.io.images import ImageFolder

_NAMED = 5


def warn_of_left_out(folder: ImageFolder, fates: Sequence[str], crop: tuple[int, int]) -> None:
    if folder.strays:
        warn(f"Passed over {count(len(folder.strays), 'file')} of other kinds: {listing(folder.strays, 3)}.")
    if problems := sorted(folder.problems.items()):
        named = "; ".join(f"{listing([folder.names[place]])} ({clipped(why, 80)})" for place, why in problems[:_NAMED])
        rest = ". The table `images` names the rest" if len(problems) > _NAMED else ""
        warn(f"Skipped {count(len(problems), 'unreadable image')}: {named}{rest}.")
    for fate, why in (
        ("too small", f"smaller than the enrolled crop of {crop[1]} x {crop[0]} pixels"),
        ("duplicate", "with the same pixels as another"),
        ("enrolled", "that the detector was enrolled on"),
    ):
        if names := [name for name, its_fate in zip(folder.names, fates, strict=True) if its_fate == fate]:
            warn(f"Left out {count(len(names), 'image')} {why}: {listing(names, 3)}.")
