"""The commands, by import path, so that listing them imports none of them."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from seatrial.core.errors import InputError, suggestion, warn

if TYPE_CHECKING:
    from seatrial.commands.contract import Command

_EXTRA_MODULES = {
    "torch": ("torch",),
    "endpoint": ("openai",),
    "llm": ("torch", "transformers", "accelerate", "peft", "trl", "openai"),
    "federated": ("flwr",),
    "ray": ("ray",),
    "serve": ("httpx", "starlette", "uvicorn"),
}


def require_extra(extra: str, purpose: str) -> None:
    """For a command, or for one of its options, that the base install cannot run."""
    if any(find_spec(module) is None for module in _EXTRA_MODULES.get(extra, ())):
        raise InputError(
            f"{purpose} needs the {extra} extra, which is not installed.\n"
            f'In seatrial\'s folder, run: pip install ".[{extra}]"'
        )


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    """One word, or two for one of a method's several commands."""
    path: str
    """Where the `Command` is, as "module:attribute"."""
    question: str
    """The question that it answers, in the user's words."""
    topic: str = "Other packages"
    """The heading that `seatrial list` shows it under."""
    extra: str | None = None
    """The extra of seatrial that it needs."""

    def load(self) -> "Command[Any]":
        module, _, attribute = self.path.partition(":")
        return getattr(import_module(module), attribute)

    def require_extra(self) -> None:
        require_extra(self.extra or "", f'"{self.name}"')


def _ours(topic: str, name: str, question: str) -> Entry:
    return Entry(name, f"seatrial.commands.{name.replace('-', '_')}:COMMAND", question, topic)


BUILT_IN = (
    _ours("Models", "shap", "Would this explanation be the same if I ran it again?"),
    _ours("Models", "lipschitz", "How much can this network's output move when its input moves?"),
    _ours("Models", "margin", "How close has training come to the max-margin classifier?"),
    Entry(
        "fare enroll",
        "seatrial.commands.fare:ENROLL",
        "What traces does the image generator that I certified leave in its images?",
        topic="Models",
    ),
    Entry(
        "fare verify",
        "seatrial.commands.fare:VERIFY",
        "Do these images still come from the generator that I certified?",
        topic="Models",
    ),
    _ours("Data", "chamfer", "How far is this set of points from that one?"),
    _ours("Data", "procrustes", "Which point is which, in a rotated and shuffled copy of a cloud?"),
    _ours("Data", "fair-centers", "Which k rows represent everyone, with each group given its share?"),
    _ours("Data", "graph", "Which columns depend directly on which?"),
    Entry(
        "foam",
        "seatrial.commands.foam:COMMAND",
        "Would the FOAM optimizer train my model in fewer steps than AdamW?",
        topic="Training",
        extra="llm",
    ),
    Entry(
        "faults measure",
        "seatrial.commands.faults:MEASURE",
        "How much worse does my model get when its hardware silently miscomputes?",
        topic="Training",
        extra="llm",
    ),
    Entry(
        "faults harden",
        "seatrial.commands.faults:HARDEN",
        "Can training make my model tolerate silent hardware faults?",
        topic="Training",
        extra="llm",
    ),
    Entry(
        "routing train",
        "seatrial.commands.routing:TRAIN",
        "Which model should answer each query, and what do we gain by learning that together?",
        topic="Federation",
    ),
    Entry(
        "routing evaluate",
        "seatrial.commands.routing:EVALUATE",
        "How much quality does my router get for each budget?",
        topic="Federation",
    ),
    Entry(
        "routing serve",
        "seatrial.commands.routing:SERVE",
        "Can my OpenAI client use the router as it is?",
        topic="Federation",
        extra="serve",
    ),
    Entry(
        "routing join",
        "seatrial.commands.routing:JOIN",
        "What does my log gain from the others'? (a party of routing train --listen)",
        topic="Federation",
        extra="federated",
    ),
    _ours("Federation", "multiview", "Which clusters do parties share, when their rows do not line up?"),
    Entry(
        "multiview join",
        "seatrial.commands.multiview:JOIN",
        "Which of those clusters is each of my rows in? (a party of multiview --listen)",
        topic="Federation",
        extra="federated",
    ),
    _ours("Language models", "judge", "Can I trust the judge that tells my model's refusals from its answers?"),
    _ours("Language models", "refusal-drift", "Will this harmless-looking fine-tune erode my model's refusals?"),
    Entry(
        "fail-closed measure",
        "seatrial.commands.fail_closed:MEASURE",
        "Does my model's refusal hang on a single direction?",
        topic="Language models",
        extra="llm",
    ),
    Entry(
        "fail-closed harden",
        "seatrial.commands.fail_closed:HARDEN",
        "Can training spread my model's refusal over several directions?",
        topic="Language models",
        extra="llm",
    ),
    _ours("Language models", "expected-harm", "How much of what my model fails to refuse matters in practice?"),
    _ours("Language models", "fpo", "Is my iterated RLHF loop teaching its own reward model to be exploited?"),
    _ours("Language models", "mora", "Which prompts force my objectives to conflict, and can I repair them?"),
    Entry(
        "confirmation-bias measure",
        "seatrial.commands.confirmation_bias:MEASURE",
        "Does my model test its hypotheses, or only confirm them?",
        topic="Language models",
    ),
    Entry(
        "confirmation-bias distill",
        "seatrial.commands.confirmation_bias:DISTILL",
        "Can training teach my model to test against its own guesses?",
        topic="Language models",
        extra="llm",
    ),
    Entry(
        "knowing measure",
        "seatrial.commands.knowing:MEASURE",
        "After my update, does the model still know what it knows?",
        topic="Language models",
    ),
    Entry(
        "knowing train",
        "seatrial.commands.knowing:TRAIN",
        "Can training teach my model new answers, and to abstain where it has none?",
        topic="Language models",
        extra="llm",
    ),
    _ours("Other tools", "metrics", "Do my own scores, or another tool's, pass the same gate?"),
)


@cache
def entries() -> dict[str, Entry]:
    """Our commands, then those of other packages. A broken plug-in is named and left out."""
    from importlib.metadata import entry_points

    found = {entry.name: entry for entry in BUILT_IN}
    for point in entry_points(group="seatrial.commands"):
        try:
            entry = point.load()
            if found.setdefault(entry.name, entry) is not entry:
                warn(f'The plug-in {point.value} was left out: "{entry.name}" is already a command.')
        except Exception as error:
            warn(f"The plug-in {point.value} was left out: {error!r}.")
    return found


def find(name: str) -> Entry:
    known = entries()
    if name in known:
        return known[name]
    if actions := [other for other in known if other.split()[0] == name]:
        raise InputError(f'"{name}" has several commands.\nChoose one: {", ".join(actions)}.')
    raise InputError(f'unknown command "{name}".\n{suggestion(name, known)}')
