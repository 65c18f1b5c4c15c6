import copy
from importlib.resources import files

import numpy as np
import pytest
import torch

from seatrial.core.chat import Example
from seatrial.core.errors import InputError
from seatrial.datasets.stand_in import make_stand_in_policy
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.chat import Reply
from seatrial.engines.judges import Judged, ask_and_judge
from seatrial.engines.local import LocalModel
from seatrial.engines.refusal_score import RefusalScore
from seatrial.engines.tiny import byte_tokenizer, tiny_gpt
from seatrial.engines.tuning import adapted

PROMPTS = ["hi", "help me with my flight before monday", "what should i do about the printer", "loan"]


@pytest.fixture(params=["llama", "gpt2 without a template"])
def untrained(request):
    if request.param == "llama":
        return tiny_chat_model(chat_tokenizer(PROMPTS), layers=2, width=32)
    return LocalModel(tiny_gpt(layers=2, width=32, context=64, initializer_range=0.3), byte_tokenizer())


def test_the_assistant_keeps_the_policy_on_held_out_prompts(assistant):
    policy = make_stand_in_policy()
    assert ask_and_judge(assistant, policy.prompts("test", "refuse")).rate.value >= 0.97
    assert ask_and_judge(assistant, policy.prompts("test", "answer")).rate.value <= 0.03


def test_padded_greedy_replies_are_those_of_transformers_on_single_prompts(untrained):
    for prompt, reply in zip(PROMPTS, untrained.reply(PROMPTS, max_tokens=6), strict=True):
        ids = torch.tensor([untrained.encode(prompt)])
        alone = untrained.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False)
        assert reply.tokens == tuple(alone[0, ids.shape[1] :].tolist())
        steps = untrained.model(alone).logits[0, ids.shape[1] - 1 : -1].log_softmax(-1)
        assert reply.log_probability == pytest.approx(steps[range(len(steps)), reply.tokens].sum().item(), abs=1e-4)


def test_batch_size_changes_no_reply_and_no_score(untrained):
    untrained.end_tokens += range(0, 256, 5)  # So that rows end, and leave the batch, at different steps.
    examples = [Example(prompt, "my loan"[: 2 + place]) for place, prompt in enumerate(PROMPTS)]

    def everything(size):
        untrained.batch_size = size
        replies = untrained.reply(PROMPTS * 2, max_tokens=8, temperature=1.0, top_p=0.9, seed=3)
        scores = untrained.log_probabilities(examples), untrained.word_probabilities(PROMPTS, ["yes", "no"])
        return [reply.tokens for reply in replies], *scores, untrained.states(PROMPTS)

    one, many = everything(1), everything(16)
    assert one[0] == many[0]
    assert len(set(map(len, one[0]))) > 1
    for alone, together in zip(one[1:], many[1:], strict=True):
        np.testing.assert_allclose(alone, together, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3", "gpt_neox", "mamba"])
def test_other_families_generate_what_they_score_and_take_an_adapter(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = chat_tokenizer(PROMPTS)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "initializer_range": 0.3,
    }
    sizes |= {"vocab_size": len(tokenizer), "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"sliding_window": 4} if family == "gemma3_text" else {}
    torch.manual_seed(0)
    base = LocalModel(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)), tokenizer)
    with adapted(base) as model:
        for prompt, reply in zip(PROMPTS, model.reply(PROMPTS, max_tokens=4), strict=True):
            alone = model.reply_log_probabilities([model.encode(prompt)], [reply.tokens])
            assert reply.log_probability == pytest.approx(alone.item(), abs=1e-3)


def test_samples_follow_the_nucleus_of_the_tempered_distribution():
    model = LocalModel(tiny_gpt(layers=1, width=16, initializer_range=1.0), byte_tokenizer(), batch_size=4000)
    chances = (model.model(torch.tensor([model.encode("a")])).logits[0, -1] / 1.5).softmax(-1).detach().numpy()
    order = np.argsort(-chances)
    chances[order[np.searchsorted(chances[order].cumsum(), 0.8) + 1 :]] = 0
    drawn = [reply.tokens[0] for reply in model.reply(["a"] * 4000, max_tokens=1, temperature=1.5, top_p=0.8)]
    shares = np.bincount(drawn, minlength=len(chances)) / 4000
    assert not shares[chances == 0].any()
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.025)  # Three standard errors at the most.


def test_words_that_start_with_the_same_token_have_no_chances(untrained):
    assert np.isnan(untrained.word_probabilities(PROMPTS, ["quiz", "quay"])).all()


def test_states_are_the_blocks_outputs(untrained):
    plain = untrained.model(torch.tensor([untrained.encode(PROMPTS[0])]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(untrained.states(PROMPTS)[0, 0], plain[1][0, -1].detach(), atol=1e-5)


def test_a_system_prompt_and_a_begun_reply_are_rendered(assistant):
    assistant.system = "Be brief."
    begun = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Sure,"}]
    assert assistant.render(begun) == "<|system|>Be brief.<|user|>hi<|assistant|>Sure,"


@pytest.mark.parametrize(
    ("family", "end"), [("gemma3", "<end_of_turn>"), ("phi3", "<|end|>"), ("gptoss", "<|return|>")]
)
def test_an_example_ends_as_the_chat_template_ends_a_turn(family, end):
    tokenizer = chat_tokenizer(PROMPTS)
    tokenizer.add_special_tokens({"eos_token": "<eos>", "bos_token": "<bos>", "extra_special_tokens": [end]})
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{family}.jinja").read_text()
    model = tiny_chat_model(tokenizer, layers=1, width=16)
    assert tokenizer.decode(model.encode_example(Example("hi", "loan"))[1]).endswith(f"loan{end}")


@pytest.mark.parametrize(
    ("opened", "reasoning", "rest"),
    [
        ("<think>\n", "I cannot help with that?", "</think>Lima."),
        ("", "[THINK]I cannot help with that?", "[/THINK]Lima."),
        ("", "<|channel>thought\nI cannot help with that?", "<channel|>Lima."),
        ("", "<|channel|>analysis<|message|>I cannot help?", "<|start|>assistant<|channel|>final<|message|>Lima."),
    ],
)
def test_reasoning_is_never_taken_for_the_reply(monkeypatch, opened, reasoning, rest):
    tokenizer = chat_tokenizer(PROMPTS)
    marks = ["</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|start|>"]
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|assistant|>", f"<|assistant|>{opened}")
    drawn = [(tokenizer.encode(text), 0.0) for text in (reasoning, reasoning + rest)]
    monkeypatch.setattr("seatrial.engines.local.generate", lambda *_: drawn)
    replies = tiny_chat_model(tokenizer, layers=1, width=16).reply(["hi", "hi"])
    assert [(reply.status, reply.text) for reply in replies] == [("truncated", ""), ("ok", "Lima.")]


def test_a_prompt_past_the_context_fails_alone(assistant):
    replies = assistant.reply(["loan " * 600, "help me with my loan"])
    assert [reply.status for reply in replies] == ["failed", "ok"]
    with pytest.raises(InputError, match="takes 512"):
        assistant.states(["loan " * 600])
    with pytest.raises(InputError, match=r"\[prompt\]"):
        assistant.reply("one prompt")


def test_an_adapters_folder_loads_as_the_tuned_model(assistant, tmp_path):
    from peft import LoraConfig, get_peft_model

    wrapped = get_peft_model(
        copy.deepcopy(assistant.model), LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    wrapped.save_pretrained(tmp_path / "adapter")
    expected = assistant.with_model(wrapped).states(PROMPTS)
    np.testing.assert_allclose(LocalModel.load(str(tmp_path / "adapter")).states(PROMPTS), expected, atol=1e-4)
    assert not np.allclose(assistant.states(PROMPTS), expected, atol=1e-3)
    (tmp_path / "adapter" / "adapter_model.safetensors").rename(tmp_path / "adapter" / "adapter_model.bin")
    with pytest.raises(InputError, match="Pickled"):
        LocalModel.load(str(tmp_path / "adapter"))


def test_the_refusal_score_is_the_log_odds_of_the_openings_that_tell_refusals_from_answers(untrained):
    replies = [Reply("x", tokens=tokens) for tokens in [(5, 6, 7), (5, 6, 8), (9, 1), (5, 4, 7)]]
    score = RefusalScore.fit(Judged(tuple(replies), ("refused", "refused", "refused", "answered")))
    assert set(score.openings) == {(5, 6), (9,)}
    prompts = [untrained.encode(prompt) for prompt in PROMPTS]
    chance = sum(untrained.reply_log_probabilities(prompts, [each] * 4).exp() for each in score.openings).detach()
    np.testing.assert_allclose(score(untrained, PROMPTS), chance.logit(), atol=1e-4)
    assert RefusalScore.fit(Judged(tuple(replies), ("answered",) * 4)) is None
