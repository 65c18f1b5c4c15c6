"""`seatrial knowing`: whether a language model knows what it knows, and training that keeps it so."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.chat import Assignments, ChatOptions, RequestOptions, assigned
from seatrial.commands.contract import Command
from seatrial.commands.options import HoldsSpec, HubModel, Positional
from seatrial.commands.registry import require_extra
from seatrial.commands.training import MODEL, SavingOptions, TuningOptions
from seatrial.core.errors import InputError, warn
from seatrial.core.result import Result
from seatrial.io.answerers import answerer_in, named_base, read_answerer, write_answerer
from seatrial.io.specs import Spec
from seatrial.llm import knowing
from seatrial.llm.knowing import meanings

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

    def arguments(self) -> dict[str, Any]:
        """What `measure` and `train` both take, beside the model."""
        from seatrial.io.questions import read_questions
        from seatrial.llm.knowing.grading import function_grader, model_grader

        named, spec = self.named("compare", "target_accuracy", "samples", "split_by", "seed"), Spec.parse(self.grader)
        named["questions"] = read_questions(self.questions, self.table_format())
        if spec.kind == "python":
            named["grader"] = function_grader(spec.load_function())
        elif spec.kind == "model":
            warn("The grades are model-labelled. Read some with --show-replies before you rely on them.")
            named["grader"] = model_grader(self.second_model("grader", spec.target), max(16, self.reply_tokens or 0))
        return named | ({"max_tokens": self.reply_tokens} if self.reply_tokens else {})


class MeasureOptions(QuestionOptions, ChatOptions):
    """Grades the model's answers, and finds how well each kind of confidence tells the right ones from the wrong."""

    model: Annotated[str, Positional, HubModel]
    """A chat model: a folder, such as one that `knowing train` wrote, or a name on the hub or at the endpoint."""
    before: Annotated[str | None, HubModel] = None
    """The model before the update. Each estimator is fitted to it, and applied unchanged to the new one."""
    before_revision: str | None = None
    """As --revision, for that model (default: main, or --revision if both are endpoints)."""
    before_local: bool = False
    """Load that model here, though --base-url serves the new one."""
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
        self.check_compared("before")
        return self


class TrainOptions(TuningOptions, QuestionOptions, SavingOptions):
    """Teaches the model answers, then to tell which it knows, then to abstain. Rates and lengths follow its size."""

    teach_share: float = Field(default=5 / 6, ge=0, le=1)
    """The share of the wrong answers to correct; 0 trains the self-assessment alone, after an update of your own."""
    replay_share: float = Field(default=0.8, ge=0, le=1)
    """The share of the right answers to rehearse meanwhile. The rest show what is forgotten."""
    anchor: bool = True
    """Hold the model to its old answers on questions that are spliced from the taught ones, so that it forgets less."""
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
    """Stage 3: whether the reply reasons before its yes or no. auto does from a width of 1,536; below, it drafts."""
    lora_rank: int | None = Field(default=None, ge=1, le=1024)
    """The rank of stage 1's LoRA adapter (default: 32 below a width of 256, 16 below 1,536, and else 64)."""
    batch_size: int | None = Field(default=None, ge=2, le=65_536)
    """Questions in a step. GRPO takes half as many, with four replies to each, or two from a width of 1,536."""

    @model_validator(mode="after")
    def _trains_adapters(self) -> Self:
        if self.full_fine_tuning:
            raise ValueError("this method switches between three adapters.\nLeave --full-fine-tuning out.")
        return self


def measure(options: MeasureOptions) -> Result:
    name, before, base = options.model, options.before, options.base
    if base and (options.base_url or not answerer_in(name)):
        raise InputError("--base goes with a folder that `knowing train` wrote.\nTo compare two models, give --before.")
    if before and options.is_the_same("before") and not (base or options.before_base_url):
        remedy = "Name the earlier one" + (", or give its --before-base-url." if options.base_url else ".")
        raise InputError(f"--before names the model under test, so no change could show.\n{remedy}")
    arguments, model = options.arguments() | options.named("estimator"), _open(name, options, base)
    if before and options.before_base_url:
        arguments["before"] = options.compared_model("before")
    elif before:
        arguments["before"] = _open(before, options.for_compared("before"))
    train_with = "seatrial knowing train MODEL --questions FILE --teach-share 0 --policy-steps 0 --out DIR"
    return knowing.measure(model, **arguments).report(train_with=train_with)


def _open(name: str, options: MeasureOptions, base: str | None = None) -> Any:
    if options.base_url or not (folder := answerer_in(name)):
        return options.chat_model(name)
    require_extra("llm", "A trained model")
    from seatrial.engines.adapter_bases import noted_quantization
    from seatrial.engines.local import LocalModel

    settings: dict[str, Any] = options.named("device", "dtype") | {"batch_size": options.prompts_at_once}
    below, revision = (base, options.revision) if base else named_base(folder)
    loading: dict[str, Any] = options.loading(below) | {"revision": revision}
    loading["quantize"] = options.quantize or noted_quantization(folder)
    answerer = read_answerer(folder, base=LocalModel.load(below, **settings, **loading))
    if options.system is not None and options.system != answerer.channels.base.system:
        warn("The confidence was calibrated under another system prompt than --system.")
        answerer.channels.base.system = options.system
    if (stated := assigned(options.template_option)) and stated != answerer.channels.base.template_options:
        warn("The confidence was calibrated under other template options than --template-option.")
        answerer.channels.base.template_options = stated
    return answerer


def train(options: TrainOptions) -> Result:
    options.require_out()
    options.protect_inputs(MODEL)
    reasoning = {"auto": None, "short": False, "reasoned": True}[options.policy_form]
    recipe = knowing.Recipe(reasoning=reasoning, **options.model_dump(include=set(knowing.Recipe.__slots__)))
    arguments = options.arguments()
    with options.model_to_train(options.model, 16) as (model, _):
        trained = knowing.train(model, recipe=recipe, execution=options.execution(), **arguments)
    result, write = trained.report(), partial(write_answerer, trained.answerer, base=options.model)
    return options.with_trained(result.replace(rejected=None), write, options.rejection(result.rejected))


def demo(folder: Path, seed: int, **sizes: int) -> TrainOptions:
    from seatrial.datasets import make_facts_model
    from seatrial.engines.pretrained import save_language_model
    from seatrial.io.records import write_records

    (model, questions), file = make_facts_model(seed, **sizes), folder / "questions.jsonl"
    save_language_model(model.model, model.tokenizer, folder / "model")
    fields = ("answers", "group", "split", "teach")
    write_records(file, ({"question": each.text} | {key: getattr(each, key) for key in fields} for each in questions))
    return TrainOptions(
        model=str(folder / "model"), questions=file, compare=["verbal", "probe"], reply_tokens=4, prompts_at_once=256
    )


_RENAMED = {"max_tokens": "reply_tokens", "template_options": "template_option", "request_fields": "request_field"}
MEASURE = Command(
    options=MeasureOptions,
    run=measure,
    metrics=meanings.METRICS | meanings.UPDATE_METRICS,
    tables=meanings.TABLES,
    imports=("seatrial.io.questions", "seatrial.llm.knowing.report"),
    comparable_on=("grader", "target_accuracy", "split_by", "estimator"),
    renamed=_RENAMED,
    budget="add questions",
)
TRAIN = Command(
    options=TrainOptions,
    run=train,
    metrics=meanings.TRAIN_METRICS,
    tables=meanings.TRAIN_TABLES,
    artifacts={"model": "The adapters and the confidence, for read_answerer. It names its base model."},
    imports=(*MEASURE.imports, "seatrial.llm.knowing.training"),
    comparable_on=("grader", "target_accuracy", "split_by"),
    renamed=_RENAMED,
    budget="add questions",
    demo=demo,
)
