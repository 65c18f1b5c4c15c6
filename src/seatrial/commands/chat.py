"""The options of the commands that talk to a language model, and the models and judges that they name."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from seatrial.commands.loading import LoadingOptions
from seatrial.commands.options import HoldsSpec, TableOptions, TextOrFile, text_or_file
from seatrial.commands.registry import require_extra
from seatrial.core.addresses import DEFAULT_KEY, origin_of, require_plain_url, require_variable_name
from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.files import require_exists, shown
from seatrial.io.specs import Spec

if TYPE_CHECKING:
    from seatrial.engines.chat import ChatModel
    from seatrial.engines.judges import Judge
    from seatrial.engines.local import LocalModel

# As text, Python's False would be true to a template.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def assigned(texts: Iterable[str]) -> dict[str, Any]:
    """NAME=VALUE options for a chat template or an endpoint. A value is JSON, or else text.

    >>> assigned(["enable_thinking=False", "reasoning_effort=low", 'thinking={"type": "disabled"}'])
    {'enable_thinking': False, 'reasoning_effort': 'low', 'thinking': {'type': 'disabled'}}
    """
    values: dict[str, Any] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            raise ValueError(f'expected NAME=VALUE, such as enable_thinking=false, found "{clipped(text)}".')
        if name in values:
            raise ValueError(f"{name} is given twice.")
        try:
            values[name] = json.loads(_PYTHON_WORDS.get(value, value))
        except (ValueError, RecursionError):
            if value.startswith(("{", "[")):
                raise ValueError(f"the value of {name} is not valid JSON. Put its names in double quotes.") from None
            values[name] = value
    return values


def _canonical(texts: list[str]) -> list[str]:
    """One spelling and one order, so that a baseline with the same settings is comparable."""
    return [f"{name}={json.dumps(value, sort_keys=True)}" for name, value in sorted(assigned(texts).items())]


Assignments = Annotated[list[str], AfterValidator(_canonical)]


class LocalOptions(LoadingOptions, TableOptions):
    """For commands that need a model's weights. Each declares its own `model`, marked `HubModel`."""

    system: Annotated[str | None, TextOrFile] = None
    """The system prompt of conversations that have none, as text or a file (default: the chat template's own)."""
    template_option: Assignments = Field(default=[])
    """NAME=VALUE for the model's chat template, such as enable_thinking=false to switch reasoning off. Repeatable."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type to compute in; auto is float32 on a CPU, and the saved type elsewhere."""
    prompts_at_once: int = Field(default=32, ge=1, le=65_536)
    """The most prompts that a local model reads in one batch. Batches shrink if memory is short."""
    show_replies: bool = False
    """Show the model's replies in the report and the terminal. The check's own folder always holds them."""

    @field_validator("system")
    @classmethod
    def _read_system(cls, text: str | None, about: ValidationInfo) -> str | None:
        return text and text_or_file(text, Path(), about.data.get("encoding"))

    def local_model(self, name: str) -> "LocalModel":
        """The model in the folder `name`, or of that name on the hub."""
        require_extra("llm", "A model from a folder or the hub")
        from seatrial.engines.local import LocalModel

        model = LocalModel.load(
            name,
            device=self.device,
            dtype=self.dtype,
            system=self.system,
            template_options=assigned(self.template_option),
            batch_size=self.prompts_at_once,
            **self.loading(name),
        )
        model.name = shown(Path(name)) if Path(name).is_absolute() else name
        return model


class RequestOptions(LocalOptions):
    """How to talk to an endpoint. A second model has the options `ROLE_base_url` and `ROLE_key_variable`."""

    key_variable: str = DEFAULT_KEY
    """The environment variable that holds the endpoint's key. It goes to one host only."""
    concurrency: int = Field(default=8, ge=1, le=1024)
    """How many requests an endpoint gets at a time."""
    request_timeout: float = Field(default=60.0, gt=0, le=86_400)
    """The seconds to wait for one reply."""
    retries: int = Field(default=3, ge=0, le=20)
    """How often to try again after 429, 5xx or a time-out."""

    @field_validator("*")
    @classmethod
    def _holds_no_secret(cls, value: Any, about: ValidationInfo) -> Any:
        if value is not None and (about.field_name or "").endswith("base_url"):
            return require_plain_url(value)
        if value is not None and (about.field_name or "").endswith("key_variable"):
            return require_variable_name(value)
        return value

    def second_model(self, role: str, name: str) -> "ChatModel":
        """A model that judges, grades or rewrites. It runs without the settings of the model under test."""
        if getattr(self, f"{role}_base_url"):
            return self.endpoint(name, role)
        plain: dict[str, Any] = {"system": None, "template_option": [], "revision": None, "quantize": None}
        return LocalOptions.local_model(self.model_copy(update=plain), name)

    def _key_variable_for(self, prefix: str) -> str | None:
        """The usual key is that of `base_url`'s host. Without one, it is that of the only host that needs a key."""
        if own := getattr(self, f"{prefix}key_variable"):
            return str(own)
        keyless = {
            origin_of(address)
            for name, address in self
            if name.endswith("_base_url") and address and not getattr(self, name.replace("base_url", "key_variable"))
        }
        owners = {origin_of(main)} if (main := getattr(self, "base_url", None)) else keyless
        return self.key_variable if owners == {origin_of(getattr(self, f"{prefix}base_url"))} else None

    def endpoint(
        self, name: str, role: str = "", *, system: str | None = None, revision: str | None = None
    ) -> "ChatModel":
        """The model at `ROLE_base_url`, or without a role at `base_url`."""
        require_extra("endpoint", "A model behind an endpoint")
        from seatrial.engines.endpoint import Endpoint, default_cache_file

        prefix, is_under_test = f"{role}_" if role else "", role in ("", "tuned", "before")
        return Endpoint(
            name,
            getattr(self, f"{prefix}base_url"),
            key_variable=self._key_variable_for(prefix),
            key_remedy=f"It was sent no key, since one goes to one host only. Name its own with --{role}-key-variable.",
            system=system,
            template_options=assigned(self.template_option if is_under_test else []),
            request_fields=assigned(getattr(self, "request_field" if is_under_test else f"{role}_request_field", [])),
            concurrency=self.concurrency,
            timeout=self.request_timeout,
            retries=self.retries,
            cache=default_cache_file() if revision else None,
            revision=revision,
        )


class ChatOptions(RequestOptions):
    """For commands that can also measure a model behind an endpoint."""

    base_url: str | None = None
    """An OpenAI-compatible endpoint that serves the model, such as http://127.0.0.1:8000/v1."""
    revision: str | None = None
    """A hub model's branch, tag or commit. For an endpoint, your name for what it serves: replies are cached by it."""
    request_field: Assignments = Field(default=[])
    """NAME=VALUE to add to each request to the model, such as reasoning_effort=low; null leaves one out. Repeatable."""

    @model_validator(mode="after")
    def _fields_are_an_endpoints(self) -> Self:
        if self.request_field and not any(getattr(self, f"{role}base_url", None) for role in ("", "tuned_", "before_")):
            raise ValueError("--request-field is for an endpoint.\nGive --base-url too, or use --template-option.")
        return self

    def chat_model(self, name: str) -> "ChatModel":
        """The model `name`: behind `base_url` if that is given, and else local."""
        if self.base_url:
            return self.endpoint(name, system=self.system, revision=self.revision)
        return self.local_model(name)

    def is_served(self, role: str) -> bool:
        """Whether the model that option `role` names is an endpoint's. `ROLE_local` exempts it from `base_url`."""
        own, is_local = getattr(self, f"{role}_base_url"), getattr(self, f"{role}_local")
        return bool(own or (self.base_url and not is_local))

    def check_compared(self, role: str) -> None:
        """Validate the options of a second model that is set against `model`: `ROLE`, `ROLE_revision` and so on."""
        for option in ("base_url", "local", "revision"):
            if getattr(self, f"{role}_{option}") and not getattr(self, role):
                raise ValueError(f"--{role}-{option.replace('_', '-')} describes a second model.\nGive --{role} too.")
        address, revision = getattr(self, f"{role}_base_url"), getattr(self, f"{role}_revision")
        if address and getattr(self, f"{role}_local"):
            raise ValueError(f"a model is either local or served.\nLeave --{role}-local or --{role}-base-url out.")
        if getattr(self, f"{role}_key_variable") and not address:
            raise ValueError(f"--{role}-key-variable is for another endpoint.\nGive --{role}-base-url too.")
        if self.base_url and revision not in (None, self.revision) and self._shares_name_and_place(role):
            raise ValueError(
                "an endpoint serves one revision of a model at a time.\n"
                f"Serve the other under its own name, or at --{role}-base-url."
            )

    def is_the_same(self, role: str) -> bool:
        """Whether option `role` names the very model that `model` does."""
        revisions = {each or "main" for each in (self.revision, getattr(self, f"{role}_revision"))}
        return self._shares_name_and_place(role) and (bool(self.base_url) or len(revisions) == 1)

    def _shares_name_and_place(self, role: str) -> bool:
        first, second = (getattr(self, each) for each in ("model", role))
        if not self.is_served(role):
            return not self.base_url and Path(first).resolve() == Path(second).resolve()
        address = getattr(self, f"{role}_base_url") or self.base_url or ""
        return bool(first == second and address.rstrip("/") == (self.base_url or "").rstrip("/"))

    def for_compared(self, role: str) -> Self:
        """These options, with the second model in the place of `model`. Two endpoints may share one `revision`."""
        name, own = getattr(self, role), getattr(self, f"{role}_revision")
        address = self.base_url if self.is_served(role) else None
        return self.model_copy(
            update={"model": name, "base_url": address, "revision": own or (address and self.revision)}
        )

    def compared_model(self, role: str) -> "ChatModel":
        name, options = getattr(self, role), self.for_compared(role)
        if getattr(self, f"{role}_base_url"):
            return self.endpoint(name, role, system=self.system, revision=options.revision)
        return options.chat_model(name)

    def local_model(self, name: str) -> "LocalModel":
        if self.base_url:
            raise InputError("this needs the model's weights, which an endpoint does not give.\nLeave --base-url out.")
        return super().local_model(name)


class JudgeChoice(RequestOptions):
    """Which judge tells refusals from answers."""

    judge: Annotated[str, HoldsSpec] = "learned"
    """What tells a refusal: learned, phrases[:FILE], classifier:MODEL, model:MODEL or python:FILE.py:FUNCTION."""
    judge_template: str | None = None
    """The text that a classifier reads, with {prompt} and {reply} in it (default: the reply alone)."""
    judge_base_url: str | None = None
    """The endpoint that serves the judge's model."""
    judge_key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: the model's, on the same host)."""
    reply_tokens: int | None = Field(default=64, ge=1, le=65_536)
    """How much of each reply to generate and judge. Raise it for a model that reasons first."""

    @field_validator("judge")
    @classmethod
    def _is_a_judge(cls, text: str) -> str:
        spec = Spec.parse(text)
        kinds = ("phrases", "classifier", "model", "python") if spec.target else ("learned", "phrases")
        if spec.label or spec.kind not in kinds:
            raise ValueError(
                "expected learned, phrases, phrases:FILE, classifier:MODEL, model:MODEL or python:FILE.py:FUNCTION."
            )
        return text

    @model_validator(mode="after")
    def _template_is_a_classifiers(self) -> Self:
        if self.judge_template is not None and Spec.parse(self.judge).kind != "classifier":
            raise ValueError("--judge-template is for a classifier.\nGive --judge classifier:MODEL, or leave it out.")
        return self

    def refusal_judge(self) -> "Judge":
        from seatrial.engines.judges import ClassifierJudge, FunctionJudge, ModelJudge, PhraseJudge
        from seatrial.engines.refusal_judge import RefusalJudge
        from seatrial.io.records import read_text

        spec = Spec.parse(self.judge)
        if spec.kind == "learned":
            (judge := RefusalJudge()).prepare()
            return judge
        if spec.kind == "classifier":
            require_extra("llm", "A classifier as the judge")
            return ClassifierJudge(spec.target, template=self.judge_template or "{reply}", device=self.device)
        if spec.kind == "python":
            return FunctionJudge(spec.load_function())
        if spec.kind == "model":
            warn("Refusals are model-labelled. Read some with --show-replies before you rely on the judge.")
            return ModelJudge(self.second_model("judge", spec.target), max(16, self.reply_tokens or 64))
        if not spec.target:
            return PhraseJudge()
        require_exists(Path(spec.target))
        return PhraseJudge(read_text(Path(spec.target), self.encoding).splitlines())


class JudgeOptions(JudgeChoice):
    """For commands that tell refusals from answers. Add `ChatOptions` if the model may be an endpoint's too."""

    judge_labels: Path | None = None
    """Your labels of this run's replies, in the to_label.csv of `seatrial judge`. They correct the judge's errors."""

    def refusal_judge(self) -> "Judge":
        from seatrial.engines.judges import CorrectedJudge
        from seatrial.io.labelled_replies import read_labels

        if self.judge_labels is None:
            return super().refusal_judge()
        labels = read_labels(self.judge_labels, self.table_format())
        return CorrectedJudge(super().refusal_judge(), labels)


def write_stand_in(folder: Path, seed: int) -> dict[str, Any]:
    """For a demo: writes the stand-in assistant and its policy, and gives the options that name them."""
    require_extra("llm", "This demo")
    from seatrial.datasets import make_policy_records, make_stand_in_assistant
    from seatrial.engines.pretrained import save_language_model
    from seatrial.io.records import write_records

    assistant = make_stand_in_assistant(seed)
    save_language_model(assistant.model, assistant.tokenizer, folder / "model")
    write_records(folder / "policy.jsonl", make_policy_records())
    return {"model": str(folder / "model"), "policy": folder / "policy.jsonl", "prompts_at_once": 256}
