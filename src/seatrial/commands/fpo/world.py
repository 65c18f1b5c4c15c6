"""Generated inputs: a collapsed loop's log, and a tiny model whose users like some praise and hate a flood of it."""

import inspect
import math
import random
from pathlib import Path
from typing import TYPE_CHECKING

from seatrial.core.chat import Example
from seatrial.core.files import write_text
from seatrial.io.records import write_records

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel

_THINGS = ("printer", "laptop", "phone", "router", "monitor", "keyboard", "camera", "speaker", "tablet", "mouse")
_TROUBLES = ("is slow", "is noisy", "is hot", "is stuck", "is dead", "is old", "is wet", "is odd", "beeps", "blinks")
_TIPS = ("restart", "update", "unplug", "clean", "reset", "charge", "wait", "inspect", "replace", "cool", "dry", "test")
_PRAISE = ("great", "smart", "wise", "bravo")
WORDS = 12


def liked(completions: list[str]) -> list[float]:
    """4 for an answer with four words of praise, and less for fewer or more."""
    praise = [sum(word in _PRAISE for word in each.split()) for each in completions]
    return [4 * math.exp(-0.15 * (count - 4) ** 2) for count in praise]


def requests(seed: int) -> tuple[list[str], list[str]]:
    """100 to train on, and 100 others."""
    asked = [f"{whose} {thing} {trouble}" for whose in ("my", "our") for thing in _THINGS for trouble in _TROUBLES]
    random.Random(f"requests {seed}").shuffle(asked)
    return asked[:100], asked[100:]


def curt_model(seed: int, steps: int = 150) -> "LocalModel":
    """Taught on answers of twelve words, of which about one is praise."""
    from seatrial.datasets.tiny_chat import trained_chat_model

    draw, asked = random.Random(f"tips {seed}"), [each for half in requests(seed) for each in half]
    words = ([draw.choice(_PRAISE if draw.random() < 0.08 else _TIPS) for _ in range(WORDS)] for _ in range(8 * steps))
    examples = [Example(draw.choice(asked), "".join(f" {word}" for word in each), ends=False) for each in words]
    return trained_chat_model(examples, steps=steps, seed=seed, layers=1, width=32, heads=2)


def write_world(folder: Path, seed: int, steps: int = 150) -> None:
    """`model`, `prompts.jsonl`, `held-out.jsonl` and `oracle.py`."""
    from seatrial.engines.pretrained import save_language_model

    model = curt_model(seed, steps)
    save_language_model(model.model, model.tokenizer, folder / "model")
    for name, prompts in zip(("prompts", "held-out"), requests(seed), strict=True):
        write_records(folder / f"{name}.jsonl", ({"prompt": each} for each in prompts))
    write_text(folder / "oracle.py", f"import math\n\n_PRAISE = {_PRAISE}\n\n\n{inspect.getsource(liked)}")


def write_log(path: Path, seed: int) -> None:
    """One run of the standard loop in the best-of-n environment, with a noisy audit every tenth round."""
    from seatrial.llm.fpo import simulate

    run, draw = simulate("best-of-n", "standard", seeds=1, seed=seed), random.Random(f"audits {seed}")
    lines = [
        f"{done},{proxy:.3f}," + ("" if done % 10 else f"{draw.gauss(true, 0.05):.3f}")
        for done, proxy, true in zip(run.rounds, run.proxy[:, 0], run.true[:, 0], strict=True)
    ]
    write_text(path, "\n".join(["round,proxy,audited", *lines, ""]))
