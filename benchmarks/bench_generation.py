"""Generation against Transformers' own batched `generate`, and the estimate of a batch's memory against its peak."""

import re
from functools import partial
from pathlib import Path

import torch
from harness import cpu_timed, peak_memory, print_table, run_parts, timed
from language_models import SMOLLM2, shared_policy

from seatrial.engines.local import LocalModel
from seatrial.engines.memory import row_bytes

TOKENS = 24


def transformers_replies(model: LocalModel, prompts: list[str], **drawing: float) -> list[tuple[int, ...]]:
    """Given the same batches, sorted by length. It computes no log-probabilities."""
    encoded, replies = [model.encode(prompt) for prompt in prompts], {}
    order = sorted(range(len(prompts)), key=lambda row: -len(encoded[row]))
    settings = {"do_sample": True, "top_k": 0, **drawing} if drawing else {"do_sample": False}
    torch.manual_seed(0)
    for start in range(0, len(order), model.batch_size):
        rows = order[start : start + model.batch_size]
        batch = model.tokenizer.pad({"input_ids": [encoded[row] for row in rows]}, padding_side="left")
        inputs = {name: torch.tensor(values, device=model.device) for name, values in batch.items()}
        written = model.model.generate(**inputs, max_new_tokens=TOKENS, eos_token_id=model.end_tokens, **settings)
        for row, tokens in zip(rows, written[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            end = next((place for place, token in enumerate(tokens) if token in model.end_tokens), TOKENS)
            replies[row] = tuple(tokens[: end + 1])
    return [replies[row] for row in range(len(prompts))]


def our_replies(model: LocalModel, prompts: list[str], **drawing: float) -> list[tuple[int, ...]]:
    return [reply.tokens for reply in model.reply(prompts, max_tokens=TOKENS, **drawing)]


def speed(data: Path, model_name: str = SMOLLM2, count: int = 16, repeats: int = 2, most_cases: int = 2) -> None:
    """One batch. On a CPU, in CPU time on one thread; on a GPU, in wall time. The best of runs taken in turn."""
    model, rows = LocalModel.load(model_name, batch_size=count), []
    prompts = shared_policy(data).prompts("test", "answer", count)
    model.reply(prompts[:1], max_tokens=1)  # The first pass is slower.
    clock = cpu_timed if model.device.type == "cpu" else timed
    cases = {"greedy": {}, "top-p 0.9": {"temperature": 0.7, "top_p": 0.9}}
    for name, drawing in list(cases.items())[:most_cases]:
        runs = [partial(each, model, prompts, **drawing) for each in (our_replies, transformers_replies)] * repeats
        results = [clock(run) for run in runs]
        ours, theirs = (min(results[start::2]) for start in (0, 1))
        rates = [sum(map(len, replies)) / seconds for seconds, replies in (ours, theirs)]
        same = "" if drawing else sum(a == b for a, b in zip(ours[1], theirs[1], strict=True))
        rows.append([name, *rates, rates[0] / rates[1], same])
    print_table(["Replies", "Tokens/s", "generate's tokens/s", "Ratio", f"Same replies, of {count}"], rows)


def _batch(rows: int, length: int, new_tokens: int) -> tuple[float, float]:
    """The megabytes in use before the batch, and the estimate of what it adds."""
    model = LocalModel.load(SMOLLM2, device="cpu", batch_size=rows)
    prompts = [" word" * (length - row) for row in range(rows)]
    model.reply(["Hello"], max_tokens=2)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of loading.
    before = int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    model.reply(prompts, max_tokens=new_tokens)
    read = len(model.encode(prompts[0]))
    return before, rows * sum(row_bytes(model.model.config, 4, read=read, cached=read + new_tokens).values()) / 2**20


def memory(_: Path) -> None:
    rows = []
    for case in ((32, 70, 4), (2, 1000, 4)):
        peak, (before, estimate) = peak_memory(_batch, *case)
        rows.append([*case, estimate, peak - before])
    print_table(["Prompts", "Words in each", "New tokens", "Estimate, MiB", "Peak, MiB"], rows)


if __name__ == "__main__":
    large = partial(speed, model_name="HuggingFaceTB/SmolLM2-1.7B-Instruct", count=8, repeats=1, most_cases=1)
    run_parts(__doc__, {"speed": speed, "speed-1.7b": large, "memory": memory})
