"""Stage 3 trains the policy that is asked afterwards, with TRL's gradient."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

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
    """The prompts and replies that the loss is taken on."""
    seen, terms = [], policy.group_relative

    def spy(model, prompts, replies, rewards):
        seen.extend(zip(prompts, replies, strict=True))
        return terms(model, prompts, replies, rewards)

    monkeypatch.setattr(policy, "group_relative", spy)
    return seen


def test_the_gradient_is_that_of_trls_trainer(tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = LocalModel(tiny_gpt("llama", layers=1, width=16, initializer_range=0.3), byte_tokenizer())
    drawn, theirs = {}, []

    def rewards(prompts, completion_ids, **_):
        drawn.update(prompts=list(map(model.encode, prompts)), replies=completion_ids)
        drawn["rewards"] = np.array([sum(each) % 7 for each in completion_ids], dtype=float).reshape(2, 4)
        return drawn["rewards"].ravel().tolist()

    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    sizes = {"max_steps": 1, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 5}
    trainer = GRPOTrainer(
        model.model,
        rewards,
        GRPOConfig(tmp_path, learning_rate=0, max_grad_norm=0, save_strategy="no", **plain, **sizes),
        Dataset.from_dict({"prompt": ["a", "a longer one"]}),
        processing_class=model.tokenizer,
    )
    weight = model.blocks[0].mlp.up_proj.weight
    with weight.register_hook(theirs.append):
        trainer.train()
    terms = policy.group_relative(model, **drawn)
    (ours,) = torch.autograd.grad(terms.loss(slice(3)) + terms.loss(slice(3, 8)), weight)
    assert ours.norm() > 0.01
    torch.testing.assert_close(ours, theirs[0], atol=1e-5, rtol=1e-3)


def test_the_models_generation_settings_do_not_bend_the_samples(model, scored):
    model.model.generation_config.suppress_tokens = list(range(1, 257))
    optimised(model)
    assert all(any(reply) for _, reply in scored)


def test_a_question_without_room_for_the_reply_is_left_out(model, scored):
    optimised(model, ["a", "b" * 29])
    assert {len(prompt) for prompt, _ in scored} == {len(model.encode(policy.followed_by("a", "?")))}
    with pytest.raises(InputError, match="policy_steps=0"):
        optimised(model, ["b" * 29])


def test_a_yes_inside_unfinished_reasoning_is_no_judgment(model, monkeypatch):
    model.tokenizer.chat_template = "{{ messages[-1].content }}<think>"

    def reply(self, prompts, **_):
        return [self._decoded(list(b"Yes, x"), 0.0, self.encode(each)) for each in prompts]

    monkeypatch.setattr(LocalModel, "reply", reply)
    assert optimised(model) == [-1]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_policy_that_diverges_is_not_shipped(model, monkeypatch, steps):
    score = LocalModel.reply_log_probabilities
    monkeypatch.setattr(LocalModel, "reply_log_probabilities", lambda *given: score(*given) * torch.inf)
    with pytest.raises(InputError, match="`policy_rate`"):
        optimised(model, policy_steps=steps)


def test_the_papers_stage_is_one_pass_with_two_replies_to_each_question(model, scored):
    large = stages_for(Recipe(), 1536)
    assert (large.policy_rate, large.groups, large.reasons_freely) == (5e-7, 64, True)
    assert len(optimised(model, "abcd", policy_steps=large.policy_steps, generations=large.generations, groups=2)) == 2
    assert sorted(Counter(tuple(prompt) for prompt, _ in scored).values()) == [2] * 4


def test_a_judgment_is_scored_after_its_reasoning(model, monkeypatch):
    monkeypatch.setattr(policy, "no_and_yes", lambda _: [list(b"o"), list(b"s")])  # The bytes that complete them.
    texts = ["so, no\nYes\nx", "No doubt\nNo.", "no idea"]
    replies = [Reply.of(each, tokens=each.encode()) for each in texts]
    wanted = []
    for lead in (b"so, no\nYe", b"No doubt\nN"):
        probabilities = model.model(torch.tensor([[*model.encode("q"), *lead]])).logits[0, -1].softmax(0)
        wanted.append((probabilities[ord("s")] / probabilities[list(b"os")].sum()).item())
    assert policy.judgment_shares(model, ["q"] * 3, replies) == pytest.approx([*wanted, 0], abs=1e-5)
