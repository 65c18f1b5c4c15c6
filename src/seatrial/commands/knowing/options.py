"""The options of `knowing measure` and `knowing train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.assignments import Assignments
from seatrial.commands.chat import ChatOptions, RequestOptions
from seatrial.commands.options import HoldsSpec, HubModel, Positional
from seatrial.commands.training import SavingOptions
from seatrial.core.errors import warn
from seatrial.io.specs import Spec

if TYPE_CHECKING:
    from seatrial.llm.knowing.grading import Grader

Baseline = Literal["likelihood", "probe", "verbal", "p_true", "consistency"]


class QuestionOptions(RequestOptions):
    model: Annotated[str, Positional, HubModel]
    """A chat model: a folder, or a name on the hub."""
    questions: Path
    """Records of question and answers, and optionally choices, group, opening, split and teach."""
    compare: list[Baseline] = Field(default=["verbal", "p_true", "probe"])
    """An estimator to show beside likelihood, where the back end allows it. Repeatable."""
    target_accuracy: float | None = Field(default=None, gt=0, lt=1)
    """Choose the threshold that answers most questions with at least this accuracy (default: a threshold of 0.5)."""
    reply_tokens: int | None = Field(default=None, ge=1, le=65_536)
    """The longest answer (default: 32, or what the model was trained with). Raise it for a model that reasons first."""
    samples: int = Field(default=10, ge=1, le=1000)
    """How many answers to sample for consistency."""
    split_by: Literal["question", "group"] = "question"
    """What stays together in a split, a fold and a resample. Choose group if a group's questions share their facts."""
    grader: Annotated[str, HoldsSpec] = "aliases"
    """What tells a right answer: aliases, python:FILE.py:FUNCTION or model:MODEL."""
    grader_base_url: str | None = None
    """The endpoint that serves the grader's model."""
    grader_key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: the model's, on the same host)."""
    grader_request_field: Assignments = Field(default=[])
    """NAME=VALUE to add to each request to the grader's endpoint. Repeatable."""

    @field_validator("grader")
    @classmethod
    def _is_a_grader(cls, text: str) -> str:
        spec = Spec.parse(text)
        if text != "aliases" and (spec.label or spec.kind not in ("python", "model") or not spec.target):
            raise ValueError("expected aliases, python:FILE.py:FUNCTION or model:MODEL.")
        return text

    @model_validator(mode="after")
    def _address_is_a_models(self) -> Self:
        if self.grader_base_url and not self.grader.startswith("model:"):
            raise ValueError("--grader-base-url needs --grader model:MODEL.")
        if self.grader_request_field and not self.grader_base_url:
            raise ValueError("--grader-request-field needs --grader-base-url.")
        return self

    def shared(self) -> dict[str, Any]:
        """The arguments that `measure` and `train` both take."""
        plain = self.model_dump(include={"compare", "target_accuracy", "samples", "split_by", "seed"})
        return plain | {"grader": self._grader()} | ({"max_tokens": self.reply_tokens} if self.reply_tokens else {})

    def _grader(self) -> "Grader":
        from seatrial.llm.knowing.grading import by_aliases, function_grader, model_grader

        spec = Spec.parse(self.grader)
        if spec.kind != "model":
            return function_grader(spec.load_function()) if spec.kind == "python" else by_aliases
        warn("The grades are model-labelled. Read some with --show-replies before you rely on them.")
        tokens = max(16, self.reply_tokens or 0)
        return model_grader(self.second_model("grader", spec.target), tokens)


class MeasureOptions(QuestionOptions, ChatOptions):
    """Grades the model's answers, and finds how well each kind of confidence tells the right ones from the wrong."""

    model: Annotated[str, Positional, HubModel]
    """A chat model: a folder, such as one that `knowing train` wrote, or a name on the hub or at the endpoint."""
    before: Annotated[str | None, HubModel] = None
    """The model before the update. Each estimator is fitted to it, and applied unchanged to the new one."""
    before_base_url: str | None = None
    """The endpoint that serves the model before the update (default: --base-url)."""
    before_key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: the model's, on the same host)."""
    estimator: Literal["confidence", "channel", "calibrated"] | Baseline | None = None
    """What the metrics describe (default: a trained model's confidence, else calibrated likelihood)."""
    base: Annotated[str | None, HubModel] = None
    """The model to put a trained folder's adapters on, if not the one that it names."""

    @model_validator(mode="after")
    def _compares_two_models(self) -> Self:
        if self.before_base_url and not (self.before and self.base_url):
            raise ValueError("--before-base-url compares two endpoints.\nGive --before and --base-url too.")
        if self.before_key_variable and not self.before_base_url:
            raise ValueError("--before-key-variable is for another endpoint.\nGive --before-base-url too.")
        return self


class TrainOptions(QuestionOptions, SavingOptions):
    """Teaches the model answers, then to tell which it knows, then to abstain. Rates and lengths follow its size."""

    teach_share: float = Field(default=5 / 6, ge=0, le=1)
    """The share of the wrong answers to correct; 0 trains the self-assessment alone, after an update of your own."""
    replay_share: float = Field(default=0.8, ge=0, le=1)
    """The share of the right answers to rehearse meanwhile. The rest show what is forgotten."""
    states: int = Field(default=6, ge=0, le=100)
    """How many states of stage 1 to train the channel in, beside the first; 0 takes the last alone."""
    knowledge_epochs: float | None = Field(default=None, gt=0, le=1000)
    """Stage 1: passes over the corrections."""
    knowledge_rate: float | None = Field(default=None, gt=0)
    """Stage 1: the learning rate."""
    feeling_epochs: float | None = Field(default=None, gt=0, le=1000)
    """Stage 2: passes over the training questions, in all states together."""
    feeling_rate: float | None = Field(default=None, gt=0)
    """Stage 2: the learning rate."""
    policy_steps: int | None = Field(default=None, ge=0, le=1_000_000)
    """Stage 3: the steps of GRPO; 0 leaves the stage out."""
    policy_rate: float | None = Field(default=None, gt=0)
    """Stage 3: the learning rate."""
    policy_form: Literal["auto", "short", "reasoned"] = "auto"
    """Stage 3: whether the reply reasons before its yes or no; auto does from a width of 1,536."""
    rank: int | None = Field(default=None, ge=1, le=1024)
    """The rank of the knowledge adapter."""
    batch_size: int | None = Field(default=None, ge=2, le=65_536)
    """Questions in a step. GRPO takes half as many, with four replies to each."""
