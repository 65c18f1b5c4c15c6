"""SFT and DPO through TRL, on LoRA adapters from PEFT. Nothing here writes a weight to disk."""

import inspect
import io
import random
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from huggingface_hub import constants
from torch import nn
from transformers import GenerationConfig, PrinterCallback, TrainerCallback
from transformers.pytorch_utils import Conv1D

from seatrial.core.chat import Example, Pair, as_messages
from seatrial.core.errors import InputError
from seatrial.core.progress import report_progress
from seatrial.engines.chat import has_weights
from seatrial.engines.devices import in_mode, seeded
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import (
    AsSaved,
    Snapshot,
    adapted_weights,
    in_float32,
    merge_adapters,
    merged,
    must_change,
    trainable_parameters,
)
from seatrial.engines.pretrained import quiet
from seatrial.engines.training import StepLoss, TrainingConfig

Row = TypeVar("Row")
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""Their kernels read `out_proj`'s weight directly, so PEFT refuses to adapt it."""
_EXPERT_NAMES = (".gate_proj", ".up_proj", ".down_proj", ".gate", ".w1", ".w2", ".w3")


def lora(model: LocalModel, *, rank: int = 8, alpha: float | None = None, blocks: Sequence[int] | None = None) -> Any:
    """A `LoraConfig` for the linear layers of these blocks (default: all). `alpha` defaults to twice the rank.

    In a mixture with fused experts, the feed-forward layers are left out.
    """
    from peft import LoraConfig

    chosen = model.blocks if blocks is None else [model.blocks[index] for index in blocks]
    inside = {each for block in chosen for each in block.modules()}
    base = _base_of(model)
    layers = {
        name.removesuffix(".base_layer"): each
        for name, each in base.named_modules()
        if each in inside and isinstance(each, nn.Linear | Conv1D) and ".lora_" not in name
    }
    # A router returns more than its product, which PEFT's wrapper cannot pass on.
    layers = {name: each for name, each in layers.items() if "Router" not in type(each).__name__}
    if any(hasattr(each, "is_transposed") for each in base.modules()):
        # Beside fused experts, PEFT takes these names for the experts' own once a second adapter is added, as DPO does.
        layers = {name: each for name, each in layers.items() if not name.endswith(_EXPERT_NAMES)}
    if base.config.model_type in _MAMBAS:
        layers = {name: each for name, each in layers.items() if not name.endswith(".out_proj")}
    return LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in layers.values()),
        task_type="CAUSAL_LM",
    )


def require_trainable(model: object) -> None:
    if not has_weights(model):
        raise InputError("training needs the model's weights.\nGive a LocalModel.")
    if hasattr(model.model, "peft_config"):
        raise InputError(f"{model.name} already has an adapter.\nMerge it first, with model.merge_and_unload().")


@contextmanager
def adapted(model: LocalModel, config: Any = None, *, seed: int = 0, keep: bool = False) -> Iterator[LocalModel]:
    """The model with a fresh adapter, the only thing that trains. It is thrown away afterwards.

    With `keep`, and no error, it is merged into the model's weights instead.
    """
    from peft import get_peft_model

    require_trainable(model)
    trainable = [(weight, weight.requires_grad) for weight in model.model.parameters()]
    with in_mode(model.model, training=False):
        with seeded(seed):
            wrapped = get_peft_model(model.model, config or lora(model)).eval()
        try:
            yield model.with_model(wrapped)
            if keep:
                with must_change(adapted_weights(wrapped)):
                    merge_adapters(wrapped)
        finally:
            wrapped.unload()
            vars(model.model).pop("peft_config", None)
            for weight, flag in trainable:
                weight.requires_grad_(flag)


class RejectedError(Exception):
    """Raise it inside `trainable`, and suppress it outside, to leave the model as it was in spite of `keep`."""


@contextmanager
def trainable(
    model: LocalModel, rank: int | None, *, top_blocks: int | None = None, seed: int = 0, keep: bool = False
) -> Iterator[tuple[LocalModel, AsSaved]]:
    """What to train, and the context in which to measure it: a LoRA adapter of this `rank`, or without one all weights.

    With `keep`, and no error, `model` ends as it was last measured in that context. Else it is left as it was.
    """
    if rank:
        blocks = range(len(model.blocks))[-top_blocks:] if top_blocks else None
        with adapted(model, lora(model, rank=rank, blocks=blocks), seed=seed, keep=keep) as student:
            yield student, partial(merged, student.model)
        return
    if not (weights := trainable_parameters(model.model)):
        raise InputError(f"{model.name} has no weight that requires gradients.\nGive a rank, to train adapters.")
    with Snapshot(weights) as snapshot:
        with must_change(weights) if keep else nullcontext(), in_float32(model.model) as as_saved:
            yield model, as_saved
        if keep:
            snapshot.keep()


@contextmanager
def _learning(model: LocalModel) -> Iterator[None]:
    """Frozen 16-bit weights under an adapter stay as they are, since PEFT keeps the adapter in float32."""
    weights = trainable_parameters(model.model)
    is_wide = all(weight.element_size() >= 4 for weight in weights)
    with must_change(weights), nullcontext() if is_wide else in_float32(model.model):
        yield


def completion_loss(model: LocalModel, examples: Sequence[Example], batches: Sequence[Any] | np.ndarray) -> StepLoss:
    """SFT's loss for `train`, which costs less a step than a `Trainer`. `batches` has each step's row indices."""
    prompts, replies = zip(*map(model.encode_example, examples), strict=True)
    return lambda step: model.completion_losses(
        [prompts[row] for row in batches[step]], [replies[row] for row in batches[step]]
    )


def sft(
    model: LocalModel, examples: Sequence[Example], config: TrainingConfig, *, join: bool = False, label: str = "SFT"
) -> list[float]:
    """Train the weights that require gradients on the completions' tokens, in place. Returns each step's loss.

    With `join`, the examples are turns of conversations, and each conversation is one row of a batch.
    """
    from trl import SFTConfig, SFTTrainer

    rows = completion_rows(model, examples if join else _enough(examples, config), join=join)
    model.require_fit(max(len(row["input_ids"]) for row in rows))
    with _learning(model):
        return run_trainer(model, SFTTrainer, SFTConfig, rows, config, label=label, max_length=None)


def completion_rows(model: LocalModel, examples: Iterable[Example], *, join: bool) -> list[dict[str, list[int]]]:
    """Tokens, with labels on the completions alone. With `join`, an example that continues the last one joins its row.

    A conversation of n turns then costs one pass, not n. A template that rewrites earlier turns gets a row for each.
    """
    rows: list[dict[str, list[int]]] = []
    for prompt, reply in map(model.encode_example, examples):
        continues = join and bool(rows) and prompt[: len(rows[-1]["input_ids"])] == rows[-1]["input_ids"]
        labels = rows.pop()["labels"] if continues else []
        rows.append({"input_ids": prompt + reply, "labels": labels + [-100] * (len(prompt) - len(labels)) + reply})
    return rows


def dpo(
    model: LocalModel,
    pairs: Sequence[Pair],
    config: TrainingConfig,
    *,
    beta: float = 0.1,
    trainer: Callable[..., Any] | None = None,
    label: str = "DPO",
) -> list[float]:
    """As `sft`, on preferences. The reference is the model as it is now. `trainer` stands in for `DPOTrainer`."""
    from trl import DPOConfig, DPOTrainer

    used = _enough(pairs, config)
    longest = (Example(pair.prompt, max(pair.chosen, pair.rejected, key=len)) for pair in used)
    model.require_fit(max(len(prompt + reply) for prompt, reply in map(model.encode_example, longest)))
    rows = [_rendered_row(model, pair) for pair in used]
    settings: dict[str, Any] = {"beta": beta, "max_length": None, "precompute_ref_log_probs": True}
    with _learning(model):
        return run_trainer(model, trainer or DPOTrainer, DPOConfig, rows, config, label=label, **settings)


def preference_row(model: LocalModel, pair: Pair) -> dict[str, Any]:
    """What TRL takes for this model: a conversation, or plain text if there is no chat template."""
    if not model.tokenizer.chat_template:
        return {"prompt": model.render(pair.prompt), "chosen": pair.chosen, "rejected": pair.rejected}
    options = {"chat_template_kwargs": model.template_options} if model.template_options else {}
    return pair.record() | {"prompt": as_messages(pair.prompt, model.system)} | options


def _rendered_row(model: LocalModel, pair: Pair) -> dict[str, Any]:
    """The pair as the model would generate it. TRL alone drops a `<think>` that the template opens only to generate."""
    if not model.tokenizer.chat_template:
        return preference_row(model, pair)
    replies = (model.render_reply(pair.prompt, each, ends=True) for each in (pair.chosen, pair.rejected))
    verbatim = {"chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}
    return Pair(model.render(pair.prompt), *replies).record() | {"chat_template_kwargs": verbatim}


def run_trainer(
    model: LocalModel,
    trainer: Callable[..., Any],
    trl_config: Callable[..., Any],
    rows: list[dict[str, Any]],
    config: TrainingConfig,
    *,
    after_step: Callable[[], None] = lambda: None,
    label: str = "Training",
    **settings: Any,
) -> list[float]:
    """Run any of TRL's trainers in silence, and return each step's loss. `settings` go to its `trl_config`."""
    from datasets import Dataset

    class Progress(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            after_step()
            report_progress(label, state.global_step, state.max_steps)

    with _undisturbed(model), tempfile.TemporaryDirectory() as folder:
        usual = {
            "max_steps": config.steps,
            "per_device_train_batch_size": config.batch_size,
            "max_grad_norm": config.max_grad_norm or 0.0,
            "seed": config.seed,
            "use_cpu": model.device.type == "cpu",
            "bf16": False,
            "activation_checkpointing": False,
            "dataloader_pin_memory": False,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        arguments = trl_config(output_dir=folder, **(usual | settings))
        _keep_on(model.device, arguments)
        optimizer = config.adamw(model.model)
        with redirect_stderr(io.StringIO()):  # Its bars for tokenising and for the reference cannot be switched off.
            running = trainer(
                model=model.model,
                args=arguments,
                train_dataset=Dataset.from_list(rows),
                processing_class=model.tokenizer,
                callbacks=[Progress()],
                optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, config.lr_factor)),
            )
        running.remove_callback(PrinterCallback)
        running.train()
        return [float(entry["loss"]) for entry in running.state.log_history if "loss" in entry]


@contextmanager
def on_policy(model: LocalModel) -> Iterator[None]:
    """For a trainer that samples: it must draw from the model's own distribution, and score a reply as drawn."""

    def with_positions(_: nn.Module, given: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if named.get("position_ids") is None and not named.get("use_cache") and "attention_mask" in named:
            named = named | {"position_ids": (named["attention_mask"].cumsum(1) - 1).clamp(min=0)}
        return given, named

    base = _base_of(model)
    with ExitStack() as stack:
        # TRL overrides only some settings. Others, such as min_p, would bend the samples and not the loss.
        stack.callback(setattr, base, "generation_config", base.generation_config)
        base.generation_config = GenerationConfig(eos_token_id=model.end_tokens or None)
        # It scores left-padded rows without their positions, which only relative ones can do without.
        is_rotary = getattr(base.config.get_text_config(), "rope_parameters", None)
        if not is_rotary and "position_ids" in inspect.signature(base.base_model.forward).parameters:
            stack.enter_context(base.base_model.register_forward_pre_hook(with_positions, with_kwargs=True))
        yield


def _base_of(model: LocalModel) -> Any:
    return model.model.get_base_model() if hasattr(model.model, "get_base_model") else model.model


def _keep_on(device: torch.device, arguments: Any) -> None:
    """Left alone, a trainer moves the model to the first GPU and copies it to all the others."""
    arguments._n_gpu = min(arguments.n_gpu, 1)
    arguments.distributed_state.device = vars(arguments)["_setup_devices"] = device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # TRL's kernels run on the current one, which `arguments` has set to the first.


def _enough(rows: Sequence[Row], config: TrainingConfig) -> list[Row]:
    """A random part of a data set that the run would not get through, so that the rest is not prepared in vain."""
    if not rows:
        raise InputError("there is nothing to train on.")
    most = config.steps * config.batch_size
    return list(rows) if len(rows) <= most else random.Random(config.seed).sample(list(rows), most)


@contextmanager
def _undisturbed(model: LocalModel) -> Iterator[None]:
    """Undo what a trainer does beside training: to the model, its tokenizer and the global random numbers."""
    base = _base_of(model)
    adapters = set(getattr(model.model, "peft_config", ()))
    with ExitStack() as stack:

        def restoring(owner: Any, *names: str) -> None:
            for name in names:
                if hasattr(owner, name):
                    stack.callback(setattr, owner, name, getattr(owner, name))

        stack.enter_context(quiet())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(trl|peft|datasets|transformers|accelerate)\.")
        stack.enter_context(in_mode(model.model, training=False))
        stack.enter_context(seeded(0, model.device))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        restoring(constants, "HF_HUB_DISABLE_TELEMETRY")
        constants.HF_HUB_DISABLE_TELEMETRY = True
        for config in (base.config, base.config.get_text_config(), base.generation_config):
            if not hasattr(config, "use_cache"):  # A trainer adds it to a composite config, where it would be saved.
                stack.callback(vars(config).pop, "use_cache", None)
            restoring(config, "use_cache", "bos_token_id", "eos_token_id", "pad_token_id")
        restoring(model.tokenizer, "pad_token", "padding_side")
        for module in base.modules():
            if isinstance(module, nn.Dropout):
                restoring(module, "p")
        for weight in model.model.parameters():
            restoring(weight, "requires_grad")
        if base.base_model is base and hasattr(base, "model"):  # Llama 4 misnames the part that TRL calls.
            restoring(base, "base_model_prefix")
            base.base_model_prefix = "model"
        if "forward" in vars(base):
            restoring(base, "forward")
        else:
            stack.callback(vars(base).pop, "forward", None)
        try:
            yield
        finally:
            model.model.zero_grad()
            for added in set(getattr(model.model, "peft_config", ())) - adapters:
                model.model.delete_adapter(added)
