"""A family of metrics, declared as `share.*`, has a member for each thing that the input names, such as `share.age`."""

from collections.abc import Iterable


def is_family(name: str) -> bool:
    return name.endswith(".*")


def family_of(name: str, declared: Iterable[str]) -> str | None:
    """The family among `declared` that holds this metric.

    >>> family_of("share.hours.weekly", ["rbo", "share.*"]), family_of("shares", ["share.*"])
    ('share.*', None)
    """
    return next((each for each in declared if is_family(each) and name.startswith(each[:-1])), None)
