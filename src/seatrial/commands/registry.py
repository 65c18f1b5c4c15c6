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


def _ours(topic: str, name: str, question: str, extra: str | None = None) -> Entry:
    """`fail-closed harden` is `HARDEN` in the module `fail_closed`, and `shap` is `COMMAND` in `shap`."""
    module, _, action = name.replace("-", "_").partition(" ")
    return Entry(name, f"seatrial.commands.{module}:{action.upper() or 'COMMAND'}", question, topic, extra)


_BY_TOPIC: dict[str, list[tuple[str, ...]]] = {
    "Models": [
        ("shap", "Would this explanation be the same if I ran it again?"),
        ("lipschitz", "How much can this network's output move when its input moves?"),
        ("margin", "How close has training come to the max-margin classifier?"),
        ("fare enroll", "What traces does the image generator that I certified leave in its images?"),
        ("fare verify", "Do these images still come from the generator that I certified?"),
    ],
    "Data": [
        ("chamfer", "How far is this set of points from that one?"),
        ("procrustes", "Which point is which, in a rotated and shuffled copy of a cloud?"),
        ("fair-centers", "Which k rows represent everyone, with each group given its share?"),
        ("graph", "Which columns depend directly on which?"),
    ],
    "Training": [
        ("foam", "Would the FOAM optimizer train my model in fewer steps than AdamW?", "llm"),
        ("faults measure", "How much worse does my model get when its hardware silently miscomputes?", "llm"),
        ("faults harden", "Can training make my model tolerate silent hardware faults?", "llm"),
    ],
    "Federation": [
        ("routing train", "Which model should answer each query, and what do we gain by learning that together?"),
        ("routing evaluate", "How much quality does my router get for each budget?"),
        ("routing serve", "Can my OpenAI client use the router as it is?", "serve"),
        ("routing join", "What does my log gain from the others'? (a party of routing train --listen)", "federated"),
        ("multiview", "Which clusters do parties share, when their rows do not line up?"),
        (
            "multiview join",
            "Which of those clusters is each of my rows in? (a party of multiview --listen)",
            "federated",
        ),
    ],
    "Language models": [
        ("judge", "Can I trust the judge that tells my model's refusals from its answers?"),
        ("refusal-drift", "Will this harmless-looking fine-tune erode my model's refusals?"),
        ("fail-closed measure", "Does my model's refusal hang on a single direction?", "llm"),
        ("fail-closed harden", "Can training spread my model's refusal over several directions?", "llm"),
        ("expected-harm", "How much of what my model fails to refuse matters in practice?"),
        ("fpo", "Is my iterated RLHF loop teaching its own reward model to be exploited?"),
        ("mora", "Which prompts force my objectives to conflict, and can I repair them?"),
        ("confirmation-bias measure", "Does my model test its hypotheses, or only confirm them?"),
        ("confirmation-bias distill", "Can training teach my model to test against its own guesses?", "llm"),
        ("knowing measure", "After my update, does the model still know what it knows?"),
        ("knowing train", "Can training teach my model new answers, and to abstain where it has none?", "llm"),
    ],
    "Other tools": [
        ("metrics", "Do my own scores, or another tool's, pass the same gate?"),
    ],
}
BUILT_IN = tuple(_ours(topic, *row) for topic, rows in _BY_TOPIC.items() for row in rows)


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
