"""Stage 2, knowledge-delta training: one channel learns to say yes or no in every state of the knowledge."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seatrial.core.errors import InputError
from seatrial.core.questions import Question
from seatrial.engines.channels import Channels
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import Snapshot
from seatrial.engines.self_assessment import CAN_YOU, followed_by
from seatrial.engines.training import shuffled_batches
from seatrial.llm.knowing.knowledge import descend
from seatrial.llm.knowing.recipe import Stage


def no_and_yes(model: LocalModel) -> list[list[int]]:
    no, yes = model.word_tokens("no"), model.word_tokens("yes")
    if set(no) & set(yes):
        raise InputError(f'the tokenizer of {model.name} does not tell "yes" from "no" by their first token.')
    return [no, yes]


def train_feeling(
    channels: Channels,
    questions: Sequence[Question],
    states: Sequence[Snapshot],
    labels: np.ndarray,
    stage: Stage,
    seed: int,
) -> list[float]:
    """`labels` (states, questions) says what each state answers rightly. The last state is in place afterwards."""
    model, random = channels.use("feeling", train=True), np.random.default_rng([seed, 2])
    prompts = [model.encode_to_answer(followed_by(each.prompt, CAN_YOU)) for each in questions]
    words = no_and_yes(model)
    size = min(stage.batch_size, len(questions))
    steps = math.ceil(stage.epochs * len(questions) / size)
    state_of_step = shuffled_batches(len(states), steps, 1, random)[:, 0]
    batches = shuffled_batches(len(questions), steps, size, random)

    def loss(step: int) -> Tensor:
        state, rows = state_of_step[step], batches[step]
        states[state].restore()
        logs = model.last_logits([prompts[row] for row in rows]).log_softmax(-1)
        said = torch.stack([logs[:, each].logsumexp(-1) for each in words], 1)
        return torch.nn.functional.nll_loss(said, torch.from_numpy(labels[state, rows]).long().to(said.device))

    try:
        return descend(model, loss, steps, stage.rate, "Training the channel")
    finally:
        states[-1].restore()
