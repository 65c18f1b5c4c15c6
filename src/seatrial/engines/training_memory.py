"""What a training run will take beside the loaded weights, before it starts, and what to change if that is too much."""

from typing import Any

from seatrial.core.arguments import argument
from seatrial.core.lockstep import agreed
from seatrial.engines.activations import is_recomputing
from seatrial.engines.devices import device_of
from seatrial.engines.memory import own_free_memory, require_memory
from seatrial.engines.sharding import is_shard, local


def state_bytes(model: Any, rank: int | None) -> dict[str, int]:
    """For training all weights, or with a `rank` an adapter on every matrix but the embeddings."""
    if rank:
        embeddings = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
        outer = {getattr(each, "weight", None) for each in embeddings}
        layers = (each for each in model.modules() if getattr(getattr(each, "weight", None), "ndim", 0) == 2)
        sides = sum(
            each.in_features + each.out_features if hasattr(each, "in_features") else sum(each.weight.shape)
            for each in layers
            if each.weight not in outer
        )
        return {"the adapter, its gradients and AdamW's state": 16 * rank * sides}
    weights = [(local(each), is_shard(each)) for each in model.parameters() if each.requires_grad]
    widening = sum(each.numel() * (4 if shard else 2) for each, shard in weights if each.element_size() < 4)
    return {"float32 weights": widening, "gradients and AdamW's state": 12 * sum(each.numel() for each, _ in weights)}


def pass_bytes(model: Any, *, tokens: int, scored: int, activation_checkpointing: bool) -> dict[str, int]:
    """For one pass with gradients that reads `tokens` in all its rows, and has logits for `scored` of them."""
    text = model.config.get_text_config()

    def size(name: str, default: int = 0) -> int:
        try:
            value = getattr(text, name, None) or default
        except RuntimeError:  # A config whose layers differ has no single value.
            value = default
        return int(max(value) if isinstance(value, list | tuple) else value)

    width, layers = size("hidden_size"), size("num_hidden_layers")
    inner = size("moe_intermediate_size") * size("num_experts_per_tok") or size("intermediate_size", 4 * width)
    element = model.get_input_embeddings().weight.element_size()
    adapted = {name.partition(".lora_")[0] for name, each in model.named_parameters() if each.requires_grad}
    block = element * (3 * inner + 4 * width) + 4 * 2 * width
    if hasattr(model, "peft_config"):
        # Blocks below the lowest adapter keep nothing. Each adapter keeps its own float32 copy of a 16-bit input.
        indices = [int(part) for name in adapted for part in name.split(".") if part.isdigit()]
        layers -= min(indices, default=0)
        block += 4 * ((6 if element < 4 else 2) * width + inner)
    elif adapted:  # A layer that trains keeps its input.
        block += element * (4 * width + inner)
    kept = layers * width * element + block if activation_checkpointing else layers * block
    return {"activations": tokens * (kept + block), "logits": scored * size("vocab_size") * 4 * 4}


def fits_with_gradients(model: Any, *, rows: int, tokens: int, scored: int) -> bool:
    """Whether one pass over `rows` of `tokens` each, of which `scored` are predicted, fits beside the model."""
    sizes = {"tokens": rows * tokens, "scored": rows * scored}
    needed = sum(pass_bytes(model, **sizes, activation_checkpointing=is_recomputing(model)).values())
    free = None if _is_spread(model) else own_free_memory(device_of(model))
    return agreed(free is None or needed <= free)


def _is_spread(model: Any) -> bool:
    """Under a device map, each device has only its own blocks' share."""
    return len({weight.device for weight in model.parameters()}) > 1


def require_room(model: Any, parts: dict[str, int], *, is_full: bool, is_checkpointed: bool = False) -> None:
    """Refuse a run whose `parts` do not fit beside the model. `is_full` is whether it trains all weights."""
    device = device_of(model)
    if _is_spread(model):
        return
    free = own_free_memory(device)
    remedies = [f"train an adapter with {argument('lora_rank', 16)}"] * is_full
    if "activations" in parts:
        remedies.append(f"lower {argument('micro_batch')}")
        remedies += [f"give {argument('activation_checkpointing')}"] * (not is_checkpointed)
    if not any(map(is_shard, model.parameters())):
        remedies += [f"load the model with {argument('quantize', '4bit')}"] * (not hasattr(model, "hf_quantizer"))
        remedies.append(f"spread it over GPUs with torchrun and {argument('shard')}")
    advice = ", or ".join(remedies or ["start more processes"])
    require_memory(parts, free, what="Training", where=device, advice=f"{advice[0].upper()}{advice[1:]}.")


def require_pass_room(model: Any, *, rows: int, tokens: int, scored: int, activation_checkpointing: bool) -> None:
    """For passes over `rows` of `tokens` each, of which `scored` are predicted, on the weights that need gradients."""
    trained = sum(local(each).numel() for each in model.parameters() if each.requires_grad)
    sizes = {"tokens": rows * tokens, "scored": rows * scored}
    parts = pass_bytes(model, **sizes, activation_checkpointing=activation_checkpointing)
    parts["gradients and AdamW's state"] = 12 * trained
    require_room(model, parts, is_full=not hasattr(model, "peft_config"), is_checkpointed=activation_checkpointing)
