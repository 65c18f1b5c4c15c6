"""How much memory is free, how much a model and its batches will take, and what to say when it runs out.

A GPU that is full raises an error, but Linux kills a process that outgrows main memory. So estimates come first.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.core.errors import InputError, clipped
from seatrial.core.lockstep import processes

if TYPE_CHECKING:
    import torch

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|CUBLAS_STATUS_ALLOC_FAILED")
# For each version of cgroups: its folder, the files of its limit and its usage, and the cache that it can drop.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def gigabytes(count: float) -> str:
    """
    >>> gigabytes(12_345_000_000), gigabytes(3_200_000)
    ('12.3 GB', '3.2 MB')
    """
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def free_memory(device: "torch.device") -> int | None:
    """The bytes that this process can still take on `device`, or `None` if the device does not say."""
    import psutil
    import torch

    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + held)
    if device.type == "mps":
        return max(0, int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()))
    if device.type != "cpu":
        return None
    if sys.platform != "linux":  # The others grow their swap on demand.
        return max(0, int(psutil.virtual_memory().total - psutil.Process().memory_info().rss))
    return int(min([psutil.virtual_memory().available + psutil.swap_memory().free, *cgroup_headrooms()]))


def own_free_memory(device: "torch.device") -> int | None:
    """`free_memory`, or of main memory this process's share among torchrun's on the machine."""
    if (free := free_memory(device)) is None or device.type != "cpu":
        return free
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", processes().count))


def cgroup_headrooms(root: Path = Path("/")) -> Iterator[int]:
    """What is left under each limit of a container or a batch job, which /proc/meminfo knows nothing of."""
    lines: list[str] = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, caches = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No such group in this container, or "max" for no limit.
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stated = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield max(0, left + sum(int(stated.get(name, 0)) for name in caches))


def weight_bytes(model: Any, element_size: float | None = None, quantized_bits: float | None = None) -> int:
    """What the weights take, as they are or at `element_size` bytes each. The model may be on the meta device.

    With `quantized_bits`, that is the size in the linear layers, but for the output layer.
    """
    from torch import nn

    packed = set()
    if quantized_bits:
        head = model.get_output_embeddings()
        linear = (each for each in model.modules() if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D")
        packed = {each.weight for each in linear if each is not head}
    sizes = (
        each.numel() * ((quantized_bits or 0) / 8 if each in packed else element_size or each.element_size())
        for each in model.parameters()
    )
    return round(sum(sizes))


def row_bytes(config: Any, element_size: int, *, read: int, cached: int = 0, scored: int = 1) -> dict[str, int]:
    """What one row of a batch takes without gradients, by part.

    The model reads `read` tokens at once, keeps the keys and values of `cached`, and gives logits for `scored`.
    """
    text = config.get_text_config()

    def size(name: str, default: int) -> int:
        try:
            value = getattr(text, name, None) or default
        except RuntimeError:  # A config whose layers differ has no single value.
            value = getattr(text.per_layer_config[0], name, None) or default
        return int(max(value) if isinstance(value, list | tuple) else value)

    width, heads = size("hidden_size", 0), size("num_attention_heads", 1)
    per_token = 2 * size("num_key_value_heads", heads) * size("head_dim", width // heads) * element_size
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * size("num_hidden_layers", 0)
    # A sliding window holds the whole prompt until the first new token.
    spans = {"full_attention": cached, "sliding_attention": min(cached, max(read, size("sliding_window", cached)))}
    kept = sum(spans.get(kind, cached if "attention" in kind and "linear" not in kind else 0) for kind in kinds)
    inner = max(size("intermediate_size", 4 * width), size("moe_intermediate_size", 0) * size("num_experts_per_tok", 1))
    scores = 2 * 4 * heads if text._attn_implementation == "eager" else 1 + element_size  # Else only the mask.
    return {
        "the key-value cache": (kept + cached) * per_token,  # One layer is there twice as it grows.
        "activations": read * (3 * inner + 6 * width) * element_size + read * read * scores,
        "logits": scored * size("vocab_size", 0) * (element_size + 2 * 4),
    }


def require_memory(parts: Mapping[str, int], free: int | None, *, what: str, where: object, advice: str) -> None:
    """Refuse `what`, such as "Training this model", if its `parts` take more than the bytes that are `free`."""
    if free is not None and (needed := sum(parts.values())) > free:
        shares = ", ".join(f"{gigabytes(size)} for {name}" for name, size in parts.items() if size >= needed / 100)
        raise InputError(
            f"{what} needs about {gigabytes(needed)} ({shares}), and {where} has {gigabytes(free)} free.\n{advice}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


@contextmanager
def explaining_full_memory(advice: Callable[[], str]) -> Iterator[None]:
    """Turn an allocator's failure into an `InputError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = clipped(str(error).strip().partition("\n")[0], 160)
        raise InputError(f"memory ran out{f' ({cause})' if cause else ''}.\n{advice()}") from error
