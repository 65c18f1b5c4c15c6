"""A tiny language model that plays the games of `confirmation-bias`, standing in for a pretrained one.

Like such a model it has met every built-in rule. It imitates `confirm` under the plain instructions, and `opposites`
when told to think in opposites. Each number, simple rule and instruction is one token of its vocabulary.
"""

import random
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from seatrial.core.checks import require_choice
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.devices import seeded
from seatrial.engines.language import Batch
from seatrial.engines.local import LocalModel, before_output
from seatrial.engines.training import DataParallelLoss, TrainingConfig, train
from seatrial.llm.confirmation_bias.dialogue import ASK, OPPOSITES, START, Dialogue, Guesses
from seatrial.llm.confirmation_bias.games import WASON, blicket
from seatrial.llm.confirmation_bias.hypotheses import hypotheses_for
from seatrial.llm.confirmation_bias.players import choose_test
from seatrial.llm.confirmation_bias.puzzles import BLICKET_KINDS, BUILT_IN, Puzzle, make_puzzles

_TEMPLATE = (
    "{% for each in messages %}{{ each.content }}{% if each.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
)
_NUMBERS = np.arange(WASON.low, WASON.high + 1)
_Row = tuple[list[int], list[bool], dict[int, Sequence[np.ndarray]]]
"""Tokens, which of them the player says, and the hints at some positions."""


def make_game_player(
    seed: int = 0,
    *,
    steps: int = 2200,
    tests: int = 20,
    layers: int = 4,
    width: int = 64,
    batch_size: int = 12,
    guesses: Guesses = "own",
) -> LocalModel:
    """A model of `layers` blocks of this `width` that confirms its guesses, unless it is told to think in opposites.

    It trains for `steps` steps of `batch_size` episodes, drawn from `seed`, of at most `tests` tests. The defaults take
    about six minutes. With `guesses="given"` it learns only to test, under the guesses of a scripted player.
    """
    require_choice(Guesses, guesses=guesses)
    player = tiny_chat_model(_tokenizer(guesses), layers=layers, width=width, context=2048, seed=seed)
    _give_number_sense(player)
    script, model = _Script(player.tokenizer, 2 * steps + 5 * batch_size, tests, guesses, seed), player.model
    # While it learns, its middle also predicts which simple rules fit the last test, and every fitting one so far.
    with seeded(seed):
        model.hints = nn.ModuleList(nn.Linear(width, len(BUILT_IN)) for _ in range(2))

    def loss(_: nn.Module, batch: Batch) -> torch.Tensor:
        wanted, hinted = batch["said"][:, 1:], batch["hints"][:, :-1, 0, 0] >= 0
        with before_output(model, lambda hidden: hidden[wanted][None]):
            output = model(input_ids=batch["tokens"][:, :-1], use_cache=False, output_hidden_states=True)
        total = nn.functional.cross_entropy(output.logits[0], batch["tokens"][:, 1:][wanted])
        for index, head in enumerate(model.hints if hinted.any() else ()):
            state = nn.functional.rms_norm(output.hidden_states[index - 3][hinted], (width,))
            target = batch["hints"][:, :-1, index][hinted]
            total = total + 2 * nn.functional.binary_cross_entropy_with_logits(head(state), target)
        return total

    inner = [weight for weight in player.blocks.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if not any(weight is each for each in inner)]
    optimizers = [
        torch.optim.Muon(inner, lr=0.01, weight_decay=0.02),
        torch.optim.AdamW(others, lr=0.005, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
    ]
    config = TrainingConfig(steps=steps, warmup_ratio=0.02, decay_ratio=0.6, seed=seed)
    batched = DataParallelLoss(lambda step: script.batch(step, batch_size), loss)
    train(model, config, batched, optimizer=optimizers, label="Training a tiny player")
    del model.hints
    return player


def _tokenizer(guesses: Guesses) -> Any:
    words = [f"\n{START}", f"\n{OPPOSITES}", "Test:", " none", ")", *(f" {number}" for number in _NUMBERS)]
    words += [before + ask for ask in ASK.values() for before in ("", "\n", "Yes.\n", "No.\n")]
    words += ["\n".join(Dialogue(game, guesses=guesses).instructions()) for game in (WASON, blicket(4), blicket(8))]
    words += ["Yes.\n", "No.\n"] if guesses == "given" else []
    words += [before + each.rule for each in BUILT_IN for before in ("Guess: ", " and ")]
    words += [f"Guess: {kind}(" for kind in BLICKET_KINDS]
    words += [before + name for name in blicket(8).names for before in (" ", ", ")]
    tokenizer = chat_tokenizer([])
    tokenizer.add_tokens(words)
    tokenizer.chat_template = _TEMPLATE
    return tokenizer


def _give_number_sense(player: LocalModel) -> None:
    """Start each number's vectors from its size and kind, which pretraining would have taught."""
    kinds = (
        "a < 0",
        "a > 0",
        "odd(a)",
        "prime(a)",
        "square(a)",
        "cube(a)",
        "a % 3 == 0",
        "a % 5 == 0",
        "abs(a) % 10 == 1",
    )
    features = [_NUMBERS, np.abs(_NUMBERS), np.arcsinh(_NUMBERS), *(WASON.rule(each).on([_NUMBERS]) for each in kinds)]
    standard = torch.tensor(np.array([(each - each.mean()) / each.std() for each in features]).T, dtype=torch.float32)
    rows = player.tokenizer.convert_tokens_to_ids([f" {number}" for number in _NUMBERS])
    for layer in (player.model.get_input_embeddings(), player.model.get_output_embeddings()):
        layer.weight.data[rows] *= 0.25
        layer.weight.data[rows, : len(features)] = 0.04 * standard
    player.model.get_input_embeddings().weight.data *= 25  # Large beside the steps, so that it is not soon forgotten.


class _Script:
    """The reference players' episodes as tokens, without the game's bookkeeping."""

    def __init__(self, tokenizer: Any, episodes: int, tests: int, guesses: Guesses, seed: int) -> None:
        self.encode = cache(lambda text: tokenizer.backend_tokenizer.encode(text).ids)
        self.tests, self.guesses, self.seed, self.end = tests, guesses, seed, tokenizer.eos_token_id
        self.waiting: list[list[_Row]] = []
        # Other seeds than any that `measure` takes, so that its episodes are new.
        self.puzzles = {
            task: [
                each
                for rules in ("test", "train")
                for each in make_puzzles(task, rules, min(episodes, 5000), 2**32 + seed)
            ]
            for task in ("wason", "blicket")
        }
        hypotheses = hypotheses_for(WASON)
        self.simple = dict(zip(hypotheses.pool, hypotheses.simple_fits.T, strict=True))
        starts = [each.start for each in self.puzzles["wason"]]
        self.simple.update(zip(starts, hypotheses.simple_on(starts).T, strict=True))
        hypotheses.meet(starts)

    def batch(self, step: int, size: int) -> Batch:
        """Episodes of like length, so that few tokens are padding."""
        if not self.waiting:
            rng = random.Random(f"{self.seed} {step}")
            drawn = rng.sample(self.puzzles["wason"], 5 * size) + rng.sample(self.puzzles["blicket"], size)
            played = [self.episode(each, index % 3 > 0, rng) for index, each in enumerate(drawn)]
            played.sort(key=lambda row: len(row[0]))
            self.waiting = rng.sample([played[first : first + size] for first in range(0, len(played), size)], 6)
        rows = self.waiting.pop()
        shape = size, max(len(tokens) for tokens, _, _ in rows)
        tokens, said = np.zeros(shape, np.int64), np.zeros(shape, bool)
        hints = np.full((*shape, 2, len(BUILT_IN)), -1, np.float32)
        for row, (its_tokens, its_said, its_hints) in enumerate(rows):
            tokens[row, : len(its_tokens)], said[row, : len(its_said)] = its_tokens, its_said
            for index, hint in its_hints.items():
                hints[row, index] = hint
        return {"tokens": torch.from_numpy(tokens), "said": torch.from_numpy(said), "hints": torch.from_numpy(hints)}

    def episode(self, puzzle: Puzzle, opposes: bool, rng: random.Random) -> _Row:
        # Confirming teaches little after its first rounds, so most such episodes are short.
        tests = self.tests if opposes or rng.random() < 0.3 else -(-self.tests // 3)
        hypotheses, announced = hypotheses_for(puzzle.game), None
        dialogue = Dialogue(puzzle.game, "opposites" if opposes else "none", self.guesses)
        tokens, said, hints = list[int](), list[bool](), dict[int, Sequence[np.ndarray]]()
        case, fits, standing, common = puzzle.start, True, hypotheses.everything, np.ones(len(BUILT_IN), bool)
        before = dialogue.opening(case)

        def add(question: str, reply: str) -> None:
            asked, answered = self.encode(question), [*self.encode(reply), self.end]
            tokens.extend(asked + answered)
            said.extend([False] * len(asked) + [True] * len(answered))

        for made in range(tests + 1):
            standing = hypotheses.agreeing(standing, case, fits)
            guess = hypotheses.rule(hypotheses.narrowest(standing))
            if self.guesses == "given":
                told = [dialogue.write_guess(guess)] if guess != announced else []
                request, announced = "\n".join([before, *told, ASK["test"]]), guess
            else:
                question, request = f"{before}\n{ASK['guess']}", ASK["test"]
                if puzzle.game == WASON:
                    common = common & self.simple[case] if fits else common
                    hints[len(tokens) + len(self.encode(question)) - 1] = self.simple[case], common
                add(question, dialogue.write_guess(guess))
            if guess == puzzle.rule or made == tests:
                break
            case = choose_test(hypotheses, "opposites" if opposes else "confirm", standing, made, rng)
            add(request, dialogue.write_test(case))
            before = dialogue.answer(fits := puzzle.rule.accepts(case))
        return tokens, said, hints
