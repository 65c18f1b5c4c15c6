"""From an option such as `short=concise:40` or `python:rewards.py:helpful` to a reward, and the prompts it scores."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from seatrial.commands.chat import RequestOptions
from seatrial.commands.options import HubModel
from seatrial.commands.registry import require_extra
from seatrial.core.errors import InputError, clipped, suggestion, warn
from seatrial.core.files import require_exists
from seatrial.io.specs import Spec

if TYPE_CHECKING:
    from seatrial.core.chat import Prompt
    from seatrial.engines.rewards import Reward

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
KINDS = {
    "python": "python:FILE.py:FUNCTION",
    "classifier": "classifier:MODEL",
    "judge": "judge:RUBRIC_FILE",
    "concise": "concise:WORDS",
    "contains": "contains:COLUMN",
    "regex": "regex:PATTERN",
    "relevant": "relevant",
}


def checked_reward(text: str) -> str:
    """For an option's validator: the text, if it can name a reward."""
    spec = Spec.parse(text)
    if spec.kind not in KINDS:
        raise InputError(f'unknown kind of reward "{clipped(spec.kind)}".\n{suggestion(spec.kind, KINDS)}')
    is_count = spec.target.isdecimal() and len(spec.target) < 10 and int(spec.target) > 0
    if (not spec.target and spec.kind != "relevant") or (spec.kind == "concise" and not is_count):
        raise InputError(f'expected {KINDS[spec.kind]}, found "{clipped(text)}".')
    return text


class RewardOptions(RequestOptions):
    """For commands that take rewards. Each declares its own options for them, marked `HoldsSpec`."""

    rubric_model: Annotated[str | None, HubModel] = None
    """The model that applies the rubric of a judge:RUBRIC_FILE reward."""
    rubric_base_url: str | None = None
    """The endpoint that serves that model."""
    rubric_key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: the model's, on the same host)."""
    rubric_tokens: int = Field(default=16, ge=1, le=65_536)
    """How many tokens it may take for its yes or no. Raise it for a model that reasons first."""

    def load_reward(self, text: str) -> "Reward":
        """Its name is the spec's label, or else its function's name or its kind."""
        from seatrial.engines.rewards import Reward

        spec = Spec.parse(checked_reward(text))
        return Reward.of(self._unnamed_reward(spec), reward_name(spec))

    def _unnamed_reward(self, spec: Spec) -> Any:
        from seatrial.engines import reward_rules, rewards

        match spec.kind:
            case "python":
                return spec.load_function()
            case "concise":
                return reward_rules.concise(int(spec.target))
            case "contains":
                return reward_rules.contains(spec.target)
            case "regex":
                return reward_rules.matches(spec.target)
            case "judge":
                return self._judge_reward(Path(spec.target))
        require_extra("llm", f"The reward {spec.kind}")
        if spec.kind == "classifier":
            return rewards.classifier_reward(
                spec.target, device=self.device, dtype=self.dtype, batch_size=self.prompts_at_once
            )
        from seatrial.engines.encoders import load_sentence_encoder

        return reward_rules.relevant(load_sentence_encoder(spec.target or DEFAULT_ENCODER, self.device))

    def _judge_reward(self, rubric: Path) -> "Reward":
        from seatrial.engines.rewards import judge_reward
        from seatrial.io.text import read_text

        require_exists(rubric)
        if self.rubric_model is None:
            raise InputError("a judge:RUBRIC_FILE reward needs a model to apply it.\nName one with --rubric-model.")
        text = read_text(rubric, self.encoding)
        model = self.second_model("rubric", self.rubric_model)
        warn("A judge's scores are model-labelled. Read some replies beside them before you rely on the judge.")
        return judge_reward(model, text, graded=not self.rubric_base_url, max_tokens=self.rubric_tokens)

    def read_scored_prompts(self, path: Path) -> tuple[list["Prompt"], list[dict[str, Any]]]:
        """A file's prompts, and each one's other columns.

        A conversation stays one, even of a single turn, since TRL would give the reward function conversations.
        """
        from seatrial.core.chat import as_messages
        from seatrial.io.conversations import PROMPT_FIELDS, read_prompts

        prompts: list[Prompt] = []
        columns = []
        for prompt, record in read_prompts(path, self.table_format()):
            source = record.get(*PROMPT_FIELDS)
            prompts.append(as_messages(prompt) if isinstance(source, list | dict) else prompt)
            columns.append({name: value for name, value in record.fields.items() if name.casefold() != "prompt"})
        return prompts, columns


def reward_name(spec: Spec) -> str:
    return spec.label.strip() or spec.function or spec.kind
