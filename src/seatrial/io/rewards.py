"""Rewards from specs such as `short=concise:40`, the prompts that they score, and the pairs that they rank.

Suite validation reads the specs, so NumPy is imported late.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator

from seatrial.core.chat import Prompt, as_messages
from seatrial.core.errors import InputError, clipped, suggestion, warn
from seatrial.core.files import require_exists
from seatrial.io.specs import Spec

if TYPE_CHECKING:
    from seatrial.engines.rewards import Reward
    from seatrial.io.tables import TableFormat
    from seatrial.llm.fpo import RewardModel
    from seatrial.llm.mora.pairing import ScoredPair

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_KINDS = {
    "python": "python:FILE.py:FUNCTION",
    "classifier": "classifier:MODEL",
    "judge": "judge:RUBRIC_FILE",
    "concise": "concise:WORDS",
    "contains": "contains:COLUMN",
    "regex": "regex:PATTERN",
    "relevant": "relevant",
}


def _is_a_reward(text: str) -> str:
    spec = Spec.parse(text)
    if spec.kind not in _KINDS:
        raise InputError(f'unknown kind of reward "{clipped(spec.kind)}".\n{suggestion(spec.kind, _KINDS)}')
    is_count = spec.target.isdecimal() and len(spec.target) < 10 and int(spec.target) > 0
    if (not spec.target and spec.kind != "relevant") or (spec.kind == "concise" and not is_count):
        raise InputError(f'expected {_KINDS[spec.kind]}, found "{clipped(text)}".')
    return text


def _has_a_head(text: str) -> str:
    spec = Spec.parse(text)
    if (spec.kind, bool(spec.target)) not in (("classifier", True), ("encoder", True), ("words", False)):
        raise InputError("expected classifier:MODEL, encoder:MODEL or words.")
    return text


def _are_rewards(texts: list[str]) -> list[str]:
    names = [reward_name(text if is_policy(text) else _is_a_reward(text)) for text in texts]
    if len(names) < 2:
        raise InputError("a conflict takes at least 2 rewards.\nGive another.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'two rewards are called "{clipped(twice[0])}".\nName each, as in NAME=SPEC.')
    return texts


RewardSpec = Annotated[str | None, AfterValidator(lambda text: text and _is_a_reward(text))]
RewardSpecs = Annotated[list[str], AfterValidator(_are_rewards)]
RewardModelSpec = Annotated[str, AfterValidator(_has_a_head)]


def is_policy(text: str) -> bool:
    return (spec := Spec.parse(text)).kind == "policy" and not spec.target


def reward_name(text: str) -> str:
    return (spec := Spec.parse(text)).label.strip() or spec.function or spec.kind


def by_reward(flag: str, texts: Sequence[str], specs: Sequence[str], kind: type) -> dict[str, Any]:
    """The values of a repeated `flag NAME=VALUE`, where each NAME is a reward's. `kind` is `str` or `float`."""
    names = list(map(reward_name, specs))
    values: dict[str, Any] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not value:
            raise InputError(f'{flag}: expected NAME=VALUE, found "{clipped(text)}".')
        if name not in names:
            raise InputError(f'{flag}: there is no reward "{clipped(name)}".\n{suggestion(name, names)}')
        if name in values:
            raise InputError(f'{flag}: "{clipped(name)}" is given twice.\nKeep one.')
        try:
            values[name] = kind(value)
        except ValueError:
            values[name] = math.nan
        if kind is float and not math.isfinite(values[name]):
            raise InputError(f'{flag}: expected a number for "{name}", found "{clipped(value)}".')
    return values


def load_reward(spec: Spec, judge: Callable[[str], "Reward"], encoding: str | None, **loading: Any) -> "Reward":
    """`judge` makes a reward of a rubric, which is read in this `encoding`. `loading` is for `classifier_reward`."""
    from seatrial.engines import reward_rules, rewards
    from seatrial.io.records import read_text

    match spec.kind:
        case "python":
            function = spec.load_function()
        case "concise":
            function = reward_rules.concise(int(spec.target))
        case "contains":
            function = reward_rules.contains(spec.target)
        case "regex":
            function = reward_rules.matches(spec.target)
        case "judge":
            require_exists(Path(spec.target))
            function = judge(read_text(Path(spec.target), encoding))
            warn("A judge's scores are model-labelled. Read some replies beside them before you rely on the judge.")
        case "classifier":
            function = rewards.classifier_reward(spec.target, **loading)
        case _:
            from seatrial.engines.encoders import load_sentence_encoder

            function = reward_rules.relevant(load_sentence_encoder(spec.target or DEFAULT_ENCODER, loading["device"]))
    return rewards.Reward.of(function, reward_name(str(spec)))


def load_reward_model(text: str, device: str | None, batch_size: int) -> "RewardModel":
    from seatrial.llm.fpo import RewardModel

    if (spec := Spec.parse(text)).kind == "classifier":
        return RewardModel.from_classifier(spec.target, device=device, batch_size=batch_size)
    return RewardModel.from_encoder(spec.target, device=device) if spec.target else RewardModel.from_words()


def read_scored_prompts(path: Path, stated: "TableFormat") -> tuple[list[Prompt], list[dict[str, Any]]]:
    """A file's prompts, and each one's other columns. A conversation of one turn stays one, as it would in TRL."""
    from seatrial.io.conversations import PROMPT_FIELDS, read_prompts

    prompts: list[Prompt] = []
    columns = []
    for prompt, record in read_prompts(path, stated):
        prompts.append(as_messages(prompt) if isinstance(record.get(*PROMPT_FIELDS), list | dict) else prompt)
        columns.append({name: value for name, value in record.fields.items() if name.casefold() != "prompt"})
    return prompts, columns


def write_pairs(pairs: Sequence["ScoredPair"], model: Any, path: Path) -> None:
    """With the prompt as `model` read it: under its system prompt, and as plain text if it has no chat template."""
    from seatrial.io.records import write_records

    if hasattr(model, "tokenizer"):
        from seatrial.engines.tuning import preference_row

        rows = (each.record() | preference_row(model, each.pair) for each in pairs)
    else:
        rows = (each.record() | {"prompt": as_messages(each.pair.prompt, model.system)} for each in pairs)
    write_records(path, rows)
