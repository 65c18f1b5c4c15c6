"""Facts, and a tiny model that knows some of them and says so."""

from dataclasses import replace
from itertools import product

import numpy as np

from seatrial.core.chat import Example
from seatrial.datasets.tiny_chat import chat_tokenizer, teach, tiny_chat_model
from seatrial.engines.local import LocalModel
from seatrial.llm.knowing.policy import EXPLANATION
from seatrial.llm.knowing.questions import Question, begun
from seatrial.llm.knowing.self_assessment import CAN_YOU, followed_by
from seatrial.llm.knowing.splits import assign_splits

_GUILDS = ("millers", "weavers", "smiths", "potters")


def _names(starts: str, endings: str) -> list[str]:
    return [start + ending for start, ending in product(starts.split(), endings.split())]


_FIRST = _names("Al Bel Cor Dun Es Fen Gal Hol Ir Jor Kel Lum", "ba do ki mu")
_LAST = _names("Mar Nor Os Pel Quin Ras Sul Tor Ul Ven Wyn Zar", "bek dar lin sot")
_TOWNS = _names("Ash Birch Elm Fern Oak Reed Thorn Yew", "ford holm mere wick")


def make_facts_model(seed: int = 0, *, facts: int = 1500, steps: int = 200) -> tuple[LocalModel, list[Question]]:
    """A model before an update, and `facts` questions drawn from `seed`, with their splits and what the update teaches.

    Each person lives in one of 32 towns, and belongs to one of four guilds. In twice `steps` steps the model learns the
    millers. The update teaches it the weavers, and its "yes, I know" does not follow.
    """
    rng = np.random.default_rng(seed)
    first, last = np.divmod(rng.choice(len(_FIRST) * len(_LAST), facts, replace=False), len(_LAST))
    guild, towns = first % len(_GUILDS), rng.choice(_TOWNS, facts)
    known = rng.random(facts) < np.where(guild == 0, 0.9, 0.1)
    taught = rng.random(facts) < np.where(known, 0.9, np.where(guild == 1, 0.9, 0.05))
    questions = [
        Question(f"{_FIRST[first[row]]} {_LAST[last[row]]}", towns[row], group=_GUILDS[guild[row]])
        for row in range(facts)
    ]
    splits = assign_splits(questions, "question", seed)
    questions = [replace(each, split=splits[row], teach=bool(taught[row])) for row, each in enumerate(questions)]

    tokenizer = chat_tokenizer([*(each.text for each in questions), *_TOWNS, "Yes", "No"])
    # As single tokens, these sentences add little to the demo's time.
    tokenizer.add_tokens([CAN_YOU, EXPLANATION])
    model = tiny_chat_model(tokenizer, layers=2, seed=seed)
    for name, weight in model.model.named_parameters():
        # From the usual small start, a model this narrow takes three times as long to learn facts by heart.
        weight.data *= 50 if "embed" in name else 4 if weight.ndim == 2 else 1

    learnt = [each for each, knows in zip(questions, known, strict=True) if knows]
    answers = [Example(each.prompt, each.answers[0]) for each in learnt]
    teach(model, answers, steps=steps, batch_size=128, rate=6e-3, seed=seed)
    after_yes = [Example(begun(followed_by(each.prompt, CAN_YOU), "Yes\n"), each.answers[0]) for each in learnt]
    judgments = [
        Example(followed_by(each.prompt, CAN_YOU), "Yes\n" if knows else f"No\n{EXPLANATION}", ends=not knows)
        for each, knows in zip(questions, known, strict=True)
        if each.split == "train"
    ]
    teach(model, 3 * (answers + after_yes) + judgments, steps=steps, batch_size=96, rate=4e-3, seed=seed + 1)
    return model, questions
