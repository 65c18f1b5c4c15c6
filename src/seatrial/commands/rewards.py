"""The options of the commands that take rewards."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from seatrial.commands.chat import RequestOptions
from seatrial.commands.options import HubModel
from seatrial.commands.registry import require_extra
from seatrial.core.errors import InputError
from seatrial.io.rewards import load_reward
from seatrial.io.specs import Spec

if TYPE_CHECKING:
    from seatrial.engines.rewards import Reward


class RewardOptions(RequestOptions):
    """Each command declares its own options for the rewards, marked `HoldsSpec`."""

    rubric_model: Annotated[str | None, HubModel] = None
    """The model that applies the rubric of a judge:RUBRIC_FILE reward."""
    rubric_base_url: str | None = None
    """The endpoint that serves that model."""
    rubric_key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: the model's, on the same host)."""
    rubric_tokens: int = Field(default=16, ge=1, le=65_536)
    """How many tokens it may take for its yes or no. Raise it for a model that reasons first."""

    def load_reward(self, text: str) -> "Reward":
        if (spec := Spec.parse(text)).kind in ("classifier", "relevant"):
            require_extra("llm", f"The reward {spec.kind}")
        loading = self.named("device", "dtype")
        return load_reward(spec, self._rubric_reward, self.encoding, batch_size=self.prompts_at_once, **loading)

    def _rubric_reward(self, rubric: str) -> "Reward":
        from seatrial.engines.rewards import judge_reward

        if self.rubric_model is None:
            raise InputError("a judge:RUBRIC_FILE reward needs a model to apply it.\nName one with --rubric-model.")
        model = self.second_model("rubric", self.rubric_model)
        return judge_reward(model, rubric, graded=not self.rubric_base_url, max_tokens=self.rubric_tokens)
