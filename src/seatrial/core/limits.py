"""Input past a stated limit is refused before it can exhaust the machine."""

from seatrial.core.errors import InputError


def require_within(found: int, limit: int, *, where: str, unit: str, remedy: str) -> None:
    if found > limit:
        raise InputError(f"{where}: {found:,} {unit} is over the limit of {limit:,}.\n{remedy}")
