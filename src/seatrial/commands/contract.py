"""What a command declares, so that a suite can be validated before anything runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from seatrial.commands.options import Options
from seatrial.core.result import Result

Its = TypeVar("Its", bound=Options)


@dataclass(frozen=True, slots=True, kw_only=True)
class Command(Generic[Its]):
    """A command's options, its work, and the names of what it gives."""

    options: type[Its]
    """The model that gives its flags, suite keys and help."""
    run: Callable[[Its], Result]
    """Reads the files, calls the method and returns its report."""
    metrics: Mapping[str, str]
    """Every metric that `run` can return, and what it means in a line. `share.*` declares a family, whose members the
    input names. One that a baseline's family lacks was 0 there."""
    tables: Mapping[str, str] = field(default_factory=dict)
    """Every table, likewise."""
    artifacts: Mapping[str, str] = field(default_factory=dict)
    """Every artifact, likewise. A later check can take an artifact or a table as `@id/name`."""
    imports: tuple[str, ...] = ()
    """The modules that `run` imports late. They are loaded before the clock starts and the threads are limited."""
    comparable_on: tuple[str, ...] = ()
    """The options that change what the metrics mean. A baseline that differs in one is not compared."""
    sample_figures: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """For a metric that is exact for the rows of one input: that input, and the metric that has its sampling error.
    A baseline that had another file there is compared with that error."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The option for each argument of the method that the command calls otherwise, so that advice names the flag."""
    budget: str | None = None
    """How to narrow the confidence intervals, as in "raise `rows`"."""
    own_metrics: Callable[[Its], Iterable[str]] | None = None
    """For a command whose input names the metrics: finds those names."""
    demo: Callable[[Path, int], Its] | None = None
    """Given an empty folder and a seed, writes example inputs there and returns the options that run on them."""

    def __post_init__(self) -> None:
        # These switch a language model's reasoning on or off, which changes what any command measures.
        own = (name for name in self.options.model_fields if name.endswith(("template_option", "request_field")))
        object.__setattr__(self, "comparable_on", tuple(dict.fromkeys([*self.comparable_on, *own])))
