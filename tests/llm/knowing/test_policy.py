"""Stage 3 in TRL's trainer must train the policy that is asked afterwards."""

from dataclasses import replace

import pytest
import torch
from trl import GRPOTrainer

from seatrial import InputError
from seatrial.engines.chat import Reply
from seatrial.engines.local import LocalModel
from seatrial.engines.tiny import byte_tokenizer, tiny_gpt
from seatrial.engines.tuning import lora
from seatrial.llm.knowing import Question, Recipe, policy
from seatrial.llm.knowing.answerer import Answerer
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.channels import ADAPTERS, Channels
from seatrial.llm.knowing.recipe import stages_for


@pytest.fixture
def model():
    """Its positions are learnt, and end at 32."""
    return LocalModel(tiny_gpt(layers=1, width=16, initializer_range=0.3), byte_tokenizer())


def optimised(model, prompts=("a", "a longer one"), **settings):
    channels = Channels(model)
    for name in ADAPTERS:
        channels.add(name, lora(model))
    known = Graded([Question(each, "x") for each in prompts], [Reply("x")] * len(prompts), [True] * len(prompts))
    stages = replace(stages_for(Recipe(policy_steps=1), 16), **settings)
    return policy.optimise(Answerer(channels, policy_tokens=6, policy_request="?"), known, stages, Examiner(), 0)


@pytest.fixture
def scored(monkeypatch):
    """The rows of tokens that the trainer scores, its mask, and its log-probabilities of the replies."""
    seen, score = [], GRPOTrainer._get_per_token_logps_and_entropies

    def spy(self, network, ids, mask, *rest, **more):
        found = score(self, network, ids, mask, *rest, **more)
        seen.extend(zip(ids, mask.bool(), found[0].detach(), strict=True))
        return found

    monkeypatch.setattr(GRPOTrainer, "_get_per_token_logps_and_entropies", spy)
    return seen


def test_padding_changes_no_log_probability(model, scored):
    optimised(model)
    assert not all(mask[0] for _, mask, _ in scored)
    for ids, mask, logs in scored:
        prompt, reply = (ids[part][mask[part]].tolist() for part in (slice(-len(logs)), slice(-len(logs), None)))
        assert logs.sum().item() == pytest.approx(model.reply_log_probabilities([prompt], [reply]).item(), abs=1e-3)


def test_the_models_generation_settings_do_not_bend_the_samples(model, scored):
    model.model.generation_config.suppress_tokens = list(range(1, 257))
    optimised(model)
    assert all(ids[-len(logs) :].any() for ids, _, logs in scored)


def test_a_question_without_room_for_the_reply_is_left_out(model, scored):
    optimised(model, ["a", "b" * 29])
    assert {len(ids) for ids, _, _ in scored} == {8}
    with pytest.raises(InputError, match="policy_steps=0"):
        optimised(model, ["b" * 29])


def test_a_yes_inside_unfinished_reasoning_is_no_judgment(model, monkeypatch):
    model.tokenizer.chat_template = "{{ messages[-1].content }}<think>"

    def generate(self, prompts, *_, **__):
        return [list(b"Yes, x")] * len(prompts), None, None

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", generate)
    assert optimised(model) == [-1]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_policy_that_diverges_is_not_shipped(model, monkeypatch, steps):
    loss = GRPOTrainer.compute_loss
    monkeypatch.setattr(GRPOTrainer, "compute_loss", lambda *given, **more: loss(*given, **more) * torch.inf)
    with pytest.raises(InputError, match="`policy_rate`"):
        optimised(model, policy_steps=steps)
