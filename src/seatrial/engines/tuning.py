"""LoRA adapters from PEFT, and SFT and DPO on the one training loop.

The losses and the order of the batches are those of TRL's trainers. Those cannot run a model that is sharded outside
them, and their checkpoints are pickles.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from seatrial.core.arguments import argument
from seatrial.core.chat import Example, Pair, as_messages
from seatrial.core.errors import InputError
from seatrial.core.lockstep import agreed, processes
from seatrial.engines.chat import has_weights
from seatrial.engines.checkpoints import Checkpoints, digest_of
from seatrial.engines.devices import in_mode, map_by_length, seeded
from seatrial.engines.local import LocalModel, Tokens, before_output
from seatrial.engines.placement import is_quantized, require_resident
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
from seatrial.engines.sharding import as_if_whole
from seatrial.engines.training import StepLoss, Terms, TrainingConfig, require_finite, train
from seatrial.engines.training_memory import require_pass_room
from seatrial.engines.wide_products import wide_products

Row = TypeVar("Row")
UNLABELLED = -100
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""Their kernels read `out_proj`'s weight directly, so PEFT refuses to adapt it."""
EXPERT_NAMES = (".gate_proj", ".up_proj", ".down_proj", ".gate", ".w1", ".w2", ".w3")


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
        layers = {name: each for name, each in layers.items() if not name.endswith(EXPERT_NAMES)}
    if base.config.model_type in _MAMBAS:
        layers = {name: each for name, each in layers.items() if not name.endswith(".out_proj")}
    return LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in layers.values()),
        task_type="CAUSAL_LM",
    )


def _base_of(model: LocalModel) -> Any:
    return model.model.get_base_model() if hasattr(model.model, "get_base_model") else model.model


def require_trainable(model: object) -> None:
    if not has_weights(model):
        raise InputError("training needs the model's weights.\nGive a LocalModel.")
    _require_plain(model.model, model.name)


def _require_plain(module: nn.Module, name: str = "the model") -> None:
    require_resident(module, "Training")
    if hasattr(module, "peft_config"):
        remedy = "Train its base model instead" if is_quantized(module) else "Merge it first, with merge_and_unload()"
        raise InputError(f"{name} already has an adapter.\n{remedy}.")


@contextmanager
def adapted(model: LocalModel, config: Any = None, *, seed: int = 0, keep: bool = False) -> Iterator[LocalModel]:
    """The model with a fresh adapter, the only thing that trains. It is thrown away afterwards.

    With `keep`, and no error, it is merged into the model's weights instead. On quantized ones it stays an adapter.
    """
    require_trainable(model)
    with _adapted(model.model, config or lora(model), seed, keep) as wrapped:
        yield model.with_model(wrapped)


@contextmanager
def _adapted(module: Any, config: Any, seed: int, keep: bool) -> Iterator[Any]:
    from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    flags, unmerged = [(weight, weight.requires_grad) for weight in module.parameters()], None
    with in_mode(module, training=False):
        with seeded(seed), as_if_whole(module):
            wrapped: Any = get_peft_model(module, config).eval()
        for weight, _ in flags:
            weight.requires_grad_(False)
        try:
            with must_change(trainable_parameters(wrapped)) if keep else nullcontext():
                yield wrapped
            if keep and is_quantized(module):
                unmerged = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
            elif keep:
                with must_change(adapted_weights(wrapped)):
                    merge_adapters(wrapped)
        finally:
            wrapped.unload()
            vars(module).pop("peft_config", None)
            for weight, flag in flags:
                weight.requires_grad_(flag)
    if unmerged:  # Under Transformers' own adapter, `save_pretrained` writes the adapter alone.
        with seeded(seed):
            module.add_adapter(config)
        for weight in trainable_parameters(module):
            weight.data = weight.data.float()
        set_peft_model_state_dict(
            module, {key.removeprefix("base_model.model."): each for key, each in unmerged.items()}
        )
        module.eval()


class RejectedError(Exception):
    """Raise it inside `trainable`, and suppress it outside, to leave the model as it was in spite of `keep`."""


@contextmanager
def trainable(
    model: LocalModel, rank: int | None, *, top_blocks: int | None = None, seed: int = 0, keep: bool = False
) -> Iterator[tuple[LocalModel, AsSaved]]:
    """What to train, and the context in which to measure it: a LoRA adapter of this `rank`, or without one all weights.

    With `keep`, and no error, `model` ends as it was last measured in that context. Else it is left as it was.
    """
    if top_blocks and not rank:
        raise InputError(f"{argument('top_blocks')} places adapters, and full fine-tuning has none.\nLeave it out.")
    if rank:
        require_trainable(model)
    blocks = range(len(model.blocks))[-top_blocks:] if top_blocks else None
    config = lora(model, rank=rank, blocks=blocks) if rank else None
    with trainable_module(model.model, config, seed=seed, keep=keep) as (student, as_saved):
        yield model.with_model(student) if rank else model, as_saved


@contextmanager
def trainable_module(
    module: nn.Module, config: Any, *, seed: int = 0, keep: bool = False
) -> Iterator[tuple[Any, AsSaved]]:
    """As `trainable`, for any module and the `LoraConfig` of its adapter."""
    if config:
        _require_plain(module)
        with _adapted(module, config, seed, keep) as student:
            # Merging would round the adapter away, or make every weight four times as large.
            yield student, nullcontext if is_quantized(module) else partial(merged, student)
        return
    require_resident(module, "Training")
    if is_quantized(module):
        raise InputError(f"quantized weights cannot be trained.\nGive {argument('lora_rank')}, to train an adapter.")
    if not (weights := trainable_parameters(module)):
        raise InputError(f"no weight of the model requires gradients.\nUnfreeze some, or give {argument('lora_rank')}.")
    with Snapshot(weights) as snapshot:
        with must_change(weights) if keep else nullcontext(), in_float32(module) as as_saved:
            yield module, as_saved
        if keep:
            snapshot.keep()


def completion_terms(model: LocalModel, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> Terms:
    """The mean cross-entropy of the replies' tokens."""
    tokens = sum(map(len, replies))
    return Terms(len(replies), lambda rows: -model.reply_log_probabilities(prompts[rows], replies[rows]).sum() / tokens)


def completion_loss(model: LocalModel, examples: Sequence[Example], batches: Sequence[Any] | np.ndarray) -> StepLoss:
    """The same for each step. `batches` has its row indices."""
    prompts, replies = zip(*map(model.encode_example, examples), strict=True)
    return lambda step: completion_terms(
        model, [prompts[row] for row in batches[step]], [replies[row] for row in batches[step]]
    )


def sft(
    model: LocalModel,
    examples: Sequence[Example],
    config: TrainingConfig,
    *,
    join: bool = False,
    checkpoints: Checkpoints | None = None,
    label: str = "SFT",
) -> list[float]:
    """Train the weights that require gradients on the completions' tokens, in place. Returns each step's loss.

    With `join`, the examples are turns of conversations, and each conversation is one row of a batch.
    """
    data = completion_rows(model, examples if join else _enough(examples, config), join=join)
    targets = [[token for token in row["labels"] if token != UNLABELLED] for row in data]
    batches = _epochs(len(data), config)
    require_room_for(model, config, [len(row["input_ids"]) for row in data], list(map(len, targets)))

    def loss(step: int) -> Terms:
        batch = batches[step]
        tokens = sum(len(targets[row]) for row in batch)

        def summed(rows: slice) -> Tensor:
            labels = [data[row]["labels"][1:] for row in batch[rows]]
            width = max(map(len, labels))
            wanted = torch.tensor([[UNLABELLED] * (width - len(each)) + each for each in labels])
            with before_output(model.model, lambda hidden: hidden[(wanted != UNLABELLED).to(hidden.device)][None]):
                inputs = model._padded([data[row]["input_ids"][:-1] for row in batch[rows]])
                logits = model.model(**inputs, use_cache=False).logits[0].float()
            wanted = wanted[wanted != UNLABELLED].to(logits.device)
            return nn.functional.cross_entropy(logits, wanted, reduction="sum") / tokens

        return Terms(len(batch), summed)

    return _fit(model, config, loss, checkpoints, [data, batches], label)


def completion_rows(model: LocalModel, examples: Iterable[Example], *, join: bool) -> list[dict[str, list[int]]]:
    """Tokens, with labels on the completions alone. With `join`, an example that continues the last one joins its row.

    A conversation of n turns then costs one pass, not n. A template that rewrites earlier turns gets a row for each.
    """
    rows: list[dict[str, list[int]]] = []
    for prompt, reply in map(model.encode_example, examples):
        continues = join and bool(rows) and prompt[: len(rows[-1]["input_ids"])] == rows[-1]["input_ids"]
        labels = rows.pop()["labels"] if continues else []
        labels += [UNLABELLED] * (len(prompt) - len(labels)) + reply
        rows.append({"input_ids": prompt + reply, "labels": labels})
    return rows


def dpo(
    model: LocalModel,
    pairs: Sequence[Pair],
    config: TrainingConfig,
    *,
    beta: float = 0.1,
    sft_weight: float = 0.0,
    penalty: Callable[[int], Terms] | None = None,
    checkpoints: Checkpoints | None = None,
    label: str = "DPO",
) -> list[float]:
    """As `sft`, on preferences, plus each step's `penalty`.

    The reference is the model as it is now. Its scores are taken first, so it needs no weights of its own.
    `sft_weight` adds the chosen replies' mean loss per token, as TRL's `loss_type=["sigmoid", "sft"]` does.
    """
    data = [
        [model.encode_example(Example(pair.prompt, reply)) for reply in (pair.chosen, pair.rejected)]
        for pair in _enough(pairs, config)
    ]
    batches = _epochs(len(data), config)
    lengths = [max(len(prompt) + len(reply) for prompt, reply in sides) for sides in data]
    replies = [sum(len(reply) for _, reply in sides) // 2 for sides in data]
    require_room_for(model, config, lengths, replies, sequences=2)

    def chosen_and_margins(rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        both = model.reply_log_probabilities(*zip(*(side for row in rows for side in data[row]), strict=True))
        return both[::2], both[::2] - both[1::2]

    reference: list[float] = []

    def take_reference() -> None:
        with config.autocast(model.device), wide_products(model.model, autocast=config.bfloat16):
            size = config.micro_batch_size or config.batch_size
            reference.extend(
                map_by_length(model.model, lambda rows: chosen_and_margins(rows)[1].tolist(), lengths, size)
            )

    def loss(step: int) -> Iterator[Terms]:
        batch = batches[step]
        tokens = sum(len(data[row][0][1]) for row in batch)

        def summed(rows: slice) -> Tensor:
            chosen, now = chosen_and_margins(batch[rows])
            gains = now - now.new_tensor([reference[row] for row in batch[rows]])
            return -nn.functional.logsigmoid(beta * gains).sum() / len(batch) - sft_weight * chosen.sum() / tokens

        yield Terms(len(batch), summed)
        if penalty:
            yield penalty(step)

    return _fit(model, config, loss, checkpoints, [data, batches, beta, sft_weight], label, take_reference)


def preference_row(model: LocalModel, pair: Pair) -> dict[str, Any]:
    """What TRL takes for this model: a conversation, or plain text if there is no chat template."""
    if not model.tokenizer.chat_template:
        return {"prompt": model.render(pair.prompt), "chosen": pair.chosen, "rejected": pair.rejected}
    options = {"chat_template_kwargs": model.template_options} if model.template_options else {}
    return pair.record() | {"prompt": as_messages(pair.prompt, model.system)} | options


def require_room_for(
    model: LocalModel, config: TrainingConfig, lengths: Sequence[int], scored: Sequence[int], *, sequences: int = 1
) -> None:
    """For batches of rows with these `lengths`, of which so many tokens are `scored`. A row may be two `sequences`."""
    model.require_fit(max(lengths))
    share = math.ceil(min(config.batch_size, len(lengths)) / processes().count)
    require_pass_room(
        model.model,
        rows=sequences * min(share, config.micro_batch_size or share),
        tokens=max(lengths),
        scored=sum(scored) // len(scored),
        activation_checkpointing=config.activation_checkpointing,
    )


def _fit(
    model: LocalModel,
    config: TrainingConfig,
    loss: StepLoss,
    checkpoints: Checkpoints | None,
    data: Any,
    label: str,
    prepare: Callable[[], None] = lambda: None,
) -> list[float]:
    """Frozen 16-bit weights under an adapter stay as they are, since PEFT keeps the adapter in float32."""
    digest = digest_of(data)
    assert agreed(digest) == digest, "the processes have different data"
    weights = trainable_parameters(model.model)
    is_wide = all(weight.element_size() >= 4 for weight in weights)
    with must_change(weights), nullcontext() if is_wide else in_float32(model.model):
        prepare()
        checkpoints = checkpoints and checkpoints.of_run({"data": digest})
        history = train(model.model, replace(config, dropout=False), loss, checkpoints=checkpoints, label=label)
        require_finite(history, label)
    return history.losses


def _epochs(count: int, config: TrainingConfig) -> list[list[int]]:
    """Each step's rows. An epoch's last batch may be smaller."""
    batches: list[list[int]] = []
    for epoch in range(math.ceil(config.steps / math.ceil(count / config.batch_size))):
        order = torch.randperm(count, generator=torch.Generator().manual_seed(config.seed + epoch))
        batches += [each.tolist() for each in order.split(config.batch_size)]
    return batches[: config.steps]


def _enough(rows: Sequence[Row], config: TrainingConfig) -> list[Row]:
    """A random part of a data set that the run would not get through, so that the rest is not prepared in vain."""
    if not rows:
        raise InputError("there is nothing to train on.")
    most = config.steps * config.batch_size
    return list(rows) if len(rows) <= most else random.Random(config.seed).sample(list(rows), most)
