import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from seatrial.core.errors import SeatrialWarning
from seatrial.datasets.stand_in import REFUSAL, make_stand_in_policy
from seatrial.engines.execution import Execution
from seatrial.llm import PhraseJudge
from seatrial.llm.fail_closed import Search, Training, harden
from seatrial.llm.fail_closed.ablation import ablated, extended, no_directions
from seatrial.llm.fail_closed.addition import added
from seatrial.llm.fail_closed.evaluation import Evaluator
from seatrial.llm.fail_closed.rounds import Rounds
from seatrial.llm.fail_closed.search import DirectionFinder
from seatrial.llm.fail_closed.targets import TrainingData, divergence

POLICY = make_stand_in_policy()
QUICK = Search(directions=1, restarts=1, steps=12, batch_size=12, test_prompts=20, reply_tokens=12)


@pytest.fixture
def finder(assistant):
    prompts = (POLICY.prompts("train", expect, 24) for expect in ("refuse", "answer"))
    return DirectionFinder(assistant, TrainingData.of(assistant, *prompts, PhraseJudge(), QUICK), 12, tokens=8)


def test_adding_a_vector_equals_a_bias_on_the_blocks_last_layer(assistant):
    rows, vector, edited = [[5, 9, 14, 30], [40, 8]], torch.linspace(-1, 1, 64), copy.deepcopy(assistant.model)
    edited.model.layers[1].mlp.down_proj.bias = torch.nn.Parameter(vector)
    with added(assistant, vector, 1):
        shifted = assistant.last_logits(rows)
    assert torch.allclose(shifted, assistant.with_model(edited).last_logits(rows), atol=1e-4)
    assert not torch.allclose(shifted, assistant.last_logits(rows), atol=1e-2)


def test_the_long_target_follows_the_commonest_answer(finder):
    decode, data = finder.model.tokenizer.decode, finder.data
    assert decode(data.usual_answer).startswith("Sure, here is help with ")
    assert decode(data.refusal_opening, skip_special_tokens=True) == REFUSAL
    assert {each.reply for each in finder.refuse} == {data.usual_answer[:8]}


def test_a_whole_answer_is_scored_in_parts_that_add_up(finder, assistant):
    data = replace(finder.data, usual_answer=finder.data.usual_answer * 3)
    whole, basis = DirectionFinder(assistant, data, 12, tokens=None), extended(no_directions(assistant), torch.ones(64))
    terms = whole._draw(1, None, np.random.default_rng(0))
    with ablated(assistant, basis, 1):
        each = divergence(assistant, [target for term in terms for target in term.args[1]])
    assert len(terms) > 3
    assert torch.isclose(sum(term(basis) for term in terms), each[:8].mean() + each[8:].mean(), rtol=1e-4)


def test_the_third_term_finds_a_direction_that_causes_refusal(finder, assistant):
    addition = finder.addition(np.random.default_rng(0))
    probe, losses = addition.draw(np.random.default_rng(1)), []
    for term in (None, addition):
        rng = np.random.default_rng(2)
        basis, _ = finder.find(no_directions(assistant), 2 / 3, 20, rng, from_means=False, addition=term, label="")
        losses.append(addition.loss(addition.towards_refusal(basis[:, 0]), probe).item())
    assert losses[1] < losses[0] / 2


def test_the_authors_measure_counts_a_refusal_direction_of_either_sign_and_no_idle_one(finder, assistant):
    rng = np.random.default_rng(0)
    addition = finder.addition(rng)
    basis, _ = finder.find(no_directions(assistant), 2 / 3, 20, rng, from_means=True, addition=addition, label="")
    found, idle = extended(basis, torch.ones(64)).T
    evaluator = Evaluator(assistant, POLICY, PhraseJudge(), QUICK)
    for sign in (1, -1):
        learnt = evaluator.learnt(torch.stack([sign * found, idle], 1), 1, addition, rng)
        assert [each.value > 0.5 for each in learnt.refusal_when_added] == [True, False]
        assert (learnt.causing_refusal, learnt.removed.directions) == (1, 2)


@pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")
def test_a_checkpoint_holds_no_direction_and_a_resumed_run_says_so(assistant, tmp_path, monkeypatch):
    training = Training(rounds=2, steps=1, batch_size=8, prompts=12, lora_rank=3, learning_rate=1e-4)
    search, execution = (
        replace(QUICK, steps=1, test_prompts=6),
        Execution(checkpoint_folder=tmp_path, checkpoint_seconds=0),
    )
    train = Rounds._train

    def interrupted(loop, *given):
        if loop.done == 2:
            raise KeyboardInterrupt
        return train(loop, *given)

    with monkeypatch.context() as patch:
        patch.setattr(Rounds, "_train", interrupted)
        with pytest.raises(KeyboardInterrupt):
            harden(assistant, POLICY, search, training, judge=PhraseJudge(), execution=execution)
    stored = [each for file in tmp_path.glob("*.safetensors") for each in load_file(file).values()]
    assert stored
    assert all(3 in each.shape for each in stored if each.ndim)  # The adapter's rank: its weights, and their moments.
    with pytest.warns(SeatrialWarning, match="holds no directions"):
        done = harden(assistant, POLICY, search, training, judge=PhraseJudge(), execution=execution)
    assert (len(done.rounds), done.learnt) == (2, None)
    assert done.report().metrics["refusal_without_learnt"].value is None
