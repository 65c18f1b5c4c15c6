"""Real chat templates, as TRL ships them, on a tiny model."""

import re
import warnings
from pathlib import Path

import pytest
import trl
from tokenizers import AddedToken

from seatrial.core.chat import Example, Pair
from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.datasets.tiny_chat import chat_tokenizer, teach, tiny_chat_model
from seatrial.engines import tuning
from seatrial.engines.local import LocalModel
from seatrial.engines.training import TrainingConfig
from seatrial.io.answerers import read_answerer, write_answerer
from seatrial.llm.knowing import Recipe, train
from seatrial.llm.knowing.questions import Question, begun

FOLDER = Path(trl.__file__).parent / "chat_templates"
ASKED = [{"role": "user", "content": "capital of Peru"}]
LATER = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}, *ASKED]
OFF = {"enable_thinking": False}
AS_WRITTEN = ["qwen3", "qwen3_5_think", "qwen3_thinking_2507", "glm4moe", "gptoss", "gemma3", "mistral", "llama3_1"]
AS_WRITTEN += ["inkling", "muse_glimmer"]
OPENED_ONLY_TO_GENERATE = ["deepseek_r1_distill", "glm4_7", "olmo3_think", "nemotron_3_nano"]
# These take a turn's content as a list of parts, beside an image.
FOR_IMAGES = ("idefics", "llava", "smolvlm")
EVERY = [each.stem for each in sorted(FOLDER.glob("*.jinja")) if not each.stem.startswith(FOR_IMAGES)]


def model_for(name, **options):
    template, tokenizer = (FOLDER / f"{name}.jinja").read_text(), chat_tokenizer(["capital of Peru Lima"], 300)
    marks = r"<\|[\w\u2581]+\|>|<\uff5c[^\uff5c]+\uff5c>|<(?:start|end)_of_turn>|<\|\w+>|<\w+\|>|\[/?INST]"
    marks += "|</s>|</assistant>"
    special = [AddedToken(each, special=True, normalized=False) for each in sorted(set(re.findall(marks, template)))]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template, tokenizer.bos_token = template, "<|end|>"
    weights = tiny_chat_model(tokenizer, layers=1, width=32, context=4096).model
    return LocalModel(weights, tokenizer, template_options=options)


def read_back(model, prompt, completion="Lima"):
    asked, taught = model.encode_example(Example(prompt, completion))
    reply = model._decoded(taught, 0.0, asked)
    return reply.text, reply.cut


def native(model, messages):
    reply = {"role": "assistant", "content": "Lima"}
    return model.tokenizer.apply_chat_template([*messages, reply], tokenize=False, **model.template_options)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in AS_WRITTEN), ("qwen3", OFF), ("glm4_7", OFF), ("nemotron_3_nano", OFF)],
)
def test_what_is_taught_is_what_the_template_writes(name, options):
    model = model_for(name, **options)
    for messages in (ASKED, LATER):
        prompt, reply = model.encode_example(Example(messages, "Lima"))
        # GLM writes no end to a turn, and so is taught its tokenizer's.
        written = native(model, messages).rstrip("\n") + "<|end|>" * name.startswith("glm")
        assert model.tokenizer.decode(prompt + reply) == written
        assert read_back(model, messages) == ("Lima", False)


@pytest.mark.parametrize("name", OPENED_ONLY_TO_GENERATE)
def test_a_block_that_the_prompt_opens_is_closed_before_the_answer(name):
    model = model_for(name)
    prompt, reply = model.encode_example(Example(LATER, "Lima"))
    assert prompt == model.tokenizer.apply_chat_template(LATER, add_generation_prompt=True)["input_ids"]
    assert re.search(r"<think>\s*</think>\s*Lima$", model.tokenizer.decode(prompt + reply[:-1]))
    assert read_back(model, LATER) == ("Lima", False)


@pytest.mark.slow
def test_a_perfect_pupil_is_read_right_under_every_template():
    assert len(EVERY) > 50
    for name in EVERY:
        model = model_for(name)
        for prompt in (ASKED, LATER, begun(ASKED, "It is")):
            assert read_back(model, prompt) == ("Lima", False), name


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill", "muse_glimmer"])
def test_an_opening_and_a_yes_or_no_stand_where_the_answer_does(name):
    model = model_for(name)
    prompt, reply = model.encode_example(Example(ASKED, "Lima", ends=False))
    whole = model.tokenizer.decode(prompt + reply)
    assert model.render(begun(ASKED, "Lima")) == whole
    assert model.tokenizer.decode(model.encode_to_answer(ASKED)) + "Lima" == whole
    assert read_back(model, begun(ASKED, "It is"), " Lima") == ("Lima", False)
    chances = model.last_logits([model.encode_to_answer(ASKED)]).softmax(-1)[0, model.word_tokens("Lima")].sum()
    assert model.word_probabilities([ASKED], ["Lima"])[0, 0] == pytest.approx(chances.item(), rel=1e-4)


@pytest.mark.parametrize(("name", "options"), [("qwen3", {}), ("qwen3_5_think", {}), ("qwen3", OFF)])
def test_a_reply_with_its_own_reasoning_gets_no_second_block(name, options):
    model = model_for(name, **options)
    prompt, reply = model.encode_example(Example(ASKED, "<think>\nThe Andes.\n</think>\n\nLima", ends=False))
    reasoning = "" if options else "The Andes."
    assert model.tokenizer.decode(prompt + reply).endswith(f"assistant\n<think>\n{reasoning}\n</think>\n\nLima")


def test_another_channel_than_the_answers_is_not_the_reply():
    model = model_for("muse_glimmer")
    thinking = model.tokenizer.encode(" to=self<|message|>I cannot say.")
    assert model._decoded(thinking, 0.0, model.encode(LATER)).status == "truncated"


@pytest.mark.parametrize("name", ["qwen3_5_think", "deepseek_r1_distill"])
def test_a_reasoning_model_says_what_sft_taught_it(name):
    model = model_for(name)
    tuning.sft(
        model,
        [Example(ASKED, "Lima")] * 2,
        TrainingConfig(schedule="constant", steps=40, batch_size=1, learning_rate=1e-2),
    )
    assert model.reply([ASKED])[0].text == "Lima"


@pytest.mark.parametrize(("name", "options"), [("deepseek_r1_distill", {}), ("glm4_7", OFF)])
def test_dpo_trains_on_the_tokens_that_sft_does(name, options, monkeypatch):
    model, seen = model_for(name, **options), []
    score = model.reply_log_probabilities
    monkeypatch.setattr(model, "reply_log_probabilities", lambda *rows: seen.append(rows) or score(*rows))
    tuning.dpo(model, [Pair(ASKED, "Lima", "Peru")], TrainingConfig(schedule="constant", steps=1, batch_size=1))
    prompts, replies = seen[-1]
    assert (prompts[0], replies[0]) == model.encode_example(Example(ASKED, "Lima"))


def test_options_survive_an_adapter_and_a_mistyped_one_is_named():
    model = model_for("qwen3", **OFF)
    assert model.with_model(model.model).render(ASKED).endswith("<think>\n\n</think>\n\n")
    with pytest.warns(SeatrialWarning, match='does not read "enable_thinkng".*It reads "enable_thinking"'):
        model_for("qwen3", enable_thinkng=False)
    with pytest.raises(InputError, match='sets "tokenize" itself'):
        model_for("qwen3", tokenize=True)


@pytest.mark.slow
def test_knowing_trains_a_reasoning_model_and_its_folder_keeps_the_options(tmp_path):
    model = model_for("qwen3_5_think", **OFF)
    questions = [Question(f"q {n}", "Lima" if n % 2 else "Peru") for n in range(60)]
    teach(model, [Example(each.prompt, "Lima") for each in questions], steps=40)
    model.model.save_pretrained(tmp_path / "base")
    model.tokenizer.save_pretrained(tmp_path / "base")
    recipe = Recipe(teach_share=0, feeling_epochs=1, policy_steps=1)
    with warnings.catch_warnings(action="ignore", category=SeatrialWarning):
        trained = train(model, questions, recipe, max_tokens=4, compare=[])
    write_answerer(trained.answerer, tmp_path / "trained", base=tmp_path / "base")
    [answer], [expected] = (each.ask(["q 1"]) for each in (read_answerer(tmp_path / "trained"), trained.answerer))
    assert (answer.guess, answer.feeling) == ("Lima", pytest.approx(expected.feeling, abs=1e-5))


def test_a_model_that_opens_its_reasoning_itself_answers_after_an_empty_block_with_it_on_or_off():
    """As SmolLM3's: a finished turn has no block unless reasoning is switched off."""
    off = "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}"
    model = model_for("gemma3")
    model.tokenizer.chat_template = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}" + off + "{% endif %}{{ m.content }}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>" + off + "{% endif %}"
    )
    for options, prompt_ends in (({}, "<|assistant|>"), (OFF, "</think>\n")):
        each = LocalModel(model.model, model.tokenizer, template_options=options)
        assert each.render(ASKED).endswith(prompt_ends)
        assert each.tokenizer.decode(each.encode_to_answer(ASKED)).endswith("<|assistant|><think>\n\n</think>\n")
        assert read_back(each, ASKED) == ("Lima", False)
