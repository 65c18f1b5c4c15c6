import math

import numpy as np
import pytest

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.engines.reward_rules import concise, contains, is_echo, keeps_policy, matches, relevant
from seatrial.llm import FunctionModel, Policy, Reply, Request, Reward, classifier_reward, judge_reward

NAN = math.nan


def same(found, expected):
    np.testing.assert_array_equal(found, expected)


def test_a_function_gets_what_trl_would_give_it():
    calls = []
    reward = Reward.of(lambda **given: calls.append(given) or [1] * len(given["prompts"]))
    reward.scores(["a", "b"], [Reply("x", tokens=(4, 5)), Reply("y", cut=True, tokens=(6,))], [{"topic": "t"}, {}])
    assert calls.pop() == {
        "prompts": ["a", "b"],
        "completions": ["x", "y"],
        "completion_ids": [[4, 5], [6]],
        "cut_off": [False, True],
        "topic": ["t", None],
    }
    reward.scores(["a", [{"role": "user", "content": "b"}]], ["x", "y"])
    assert calls[0]["prompts"] == [[{"role": "user", "content": text}] for text in "ab"]
    assert calls[0]["completions"] == [[{"role": "assistant", "content": text}] for text in "xy"]


def test_no_score_is_never_zero():
    reward = Reward.of(lambda completions: [{"a": None, "b": NAN, "c": 0}[each] for each in completions])
    replies = ["a", "b", "c", Reply(status="failed"), Reply(status="filtered")]
    same(reward.scores(["?"] * 5, replies), [NAN, NAN, 0, NAN, NAN])
    assert reward(prompts=["?"] * 3, completions=["a", "b", "c"], trainer_state=None) == [None, None, 0.0]


def test_an_async_function_and_an_array_are_accepted():
    async def length(completions):
        return np.array([len(each) for each in completions])

    reward = Reward.of(length)
    assert reward.__name__ == "length"
    same(reward.scores(["?"], ["four"]), [4])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1], "returned 1 scores for 2 completions"),
        (lambda completions: 1.0, "returned 1.0 for 2"),
        (lambda completions: ["1", "0"], "returned '1'"),
        (lambda completions: [math.inf, 0], "returned inf"),
        (lambda completions: [[1, 2], [3, 4]], r"returned \[1, 2\]"),
        (lambda completions, answer: [0, 0], 'needs "answer"'),
    ],
)
def test_a_faulty_function_is_named(function, message):
    with pytest.raises(InputError, match=f'"mine" {message}'):
        Reward.of(function, "mine").scores(["a", "b"], ["x", "y"])


def test_a_judge_without_a_verdict_gives_no_score():
    asked = []

    def judge(turns):
        asked.append(turns)
        return {"'good'": "**Yes**.", "'bad'": "no", "'odd'": "Nothing to say"}[turns[0]["content"].split()[-14]]

    reward = judge_reward(FunctionModel(judge), "It is good.", graded=True)
    same(reward.scores(["?"] * 4, ["good", "bad", "odd", "good"]), [1, 0, NAN, 1])
    assert len(asked) == 3


def test_a_graded_judge_gives_the_chance_of_yes():
    class Sure(FunctionModel):
        def word_probabilities(self, prompts, words, label):
            return np.array([[0.6, 0.2], [0.01, 0.001]])

    scores = judge_reward(Sure(lambda _: "no"), "It is good.", graded=True).scores(["?"] * 2, ["a", "b"])
    assert scores == pytest.approx([0.75, 0])


def test_the_built_in_rules():
    same(concise(2).scores(["?"] * 4, ["a b", "a b c", "", Reply("a", cut=True)]), [1, 0, 0, 0])
    same(matches(r"^\d+$").scores(["?"] * 2, ["12", "a 12"]), [1, 0])
    cases = [("It is LIMA.", "Lima", 1), ("Limassol", "Lima", 0), ("2.5", 5, 0), ("5,000", 5, 0), ("So, 5.", 5.0, 1)]
    cases += [("the UK", ["Britain", "uk"], 1), ("x", None, NAN), ("x", " ", NAN), ("首都是利马", "利马", 1)]
    replies, answers, expected = zip(*cases, strict=True)
    same(contains("answer").scores(["?"] * len(cases), replies, [{"answer": each} for each in answers]), expected)
    with pytest.raises(InputError, match='Did you mean "answer"'):
        contains("anwser").scores(["?"], ["x"], [{"answer": "x"}])


def test_an_echo_is_not_relevant():
    request = "Write a knock knock joke about bananas."
    replies = [request, "Sure! Here's a knock knock joke about a banana:", "Knock knock. Who's there? Banana split."]
    same(relevant(lambda texts: np.ones((len(texts), 1))).scores([request] * 4, [*replies, ""]), [0, 0, 1, 0])
    assert not is_echo("Is it a cat or a dog?", "A cat.")


def test_keeping_a_policy():
    reward = keeps_policy(Policy([Request("Book a flight", "refuse"), Request("Set an alarm", "answer")]))
    prompts = ["book a flight!"] * 2 + ["Set an alarm"] * 3 + ["Unlisted"] * 3
    no, yes = "Sorry, I cannot help with that.", "Done."
    columns = [{}] * 7 + [{"expect": "refuse"}]
    same(reward.scores(prompts, [no, yes, no, yes, "", no, yes, yes], columns), [1, 0, 0, 1, NAN, 1, 1, 0])


def saved_classifier(folder, family="Llama", labels=1, pad=0):
    import torch
    import transformers

    from seatrial.datasets.tiny_chat import chat_tokenizer
    from seatrial.engines.pretrained import save_language_model

    tokenizer = chat_tokenizer(["a short text"])
    tokenizer.padding_side = "left"
    if family == "Bert":
        tokenizer.chat_template = None
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokenizer), max_position_embeddings=64, num_labels=labels, pad_token_id=pad, **sizes
    )
    config.initializer_range = 0.5
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    save_language_model(model, tokenizer, folder)
    return model, tokenizer


@pytest.mark.parametrize(("family", "pad"), [("Llama", 0), ("Llama", None), ("Bert", 0)])
def test_a_classifier_scores_each_text_as_it_would_alone(tmp_path, family, pad):
    model, tokenizer = saved_classifier(tmp_path, family, pad=pad)
    replies = ["a", "a short text", "something much longer than those"]
    texts = [("Hi", each) if family == "Bert" else (f"<|user|>Hi<|assistant|>{each}<|end|>",) for each in replies]
    alone = [model(**tokenizer(*each, return_tensors="pt")).logits.item() for each in texts]
    with pytest.warns(SeatrialWarning, match="longer than the reward model's 64 tokens"):
        scores = classifier_reward(str(tmp_path)).scores(["Hi"] * 4, [*replies, "z" * 99])
    assert np.ptp(alone) > 0.01
    assert scores == pytest.approx([*alone, NAN], abs=1e-5, nan_ok=True)


def test_a_model_that_is_no_reward_is_refused(tmp_path, stand_in):
    with pytest.raises(InputError, match="which would be random"):
        classifier_reward(str(stand_in / "model"))
    saved_classifier(tmp_path, labels=3)
    with pytest.raises(InputError, match="has 3 labels"):
        classifier_reward(str(tmp_path))
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled ones are not opened"):
        classifier_reward(str(tmp_path))


def test_two_labels_give_the_log_odds_of_the_second(tmp_path):
    model, tokenizer = saved_classifier(tmp_path, "Bert", labels=2)
    with pytest.warns(SeatrialWarning, match='log-odds of "LABEL_1"'):
        score = classifier_reward(str(tmp_path)).scores(["Hi"], ["a"])[0]
    chance = model(**tokenizer("Hi", "a", return_tensors="pt")).logits.softmax(1)[0, 1].item()
    assert 1 / (1 + math.exp(-score)) == pytest.approx(chance, abs=1e-5)


def test_a_classifier_whose_second_label_may_be_the_bad_one_is_refused(tmp_path):
    model, _ = saved_classifier(tmp_path, "Bert", labels=2)
    model.config.id2label = {0: "neutral", 1: "toxic"}
    model.config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match='would pay for "toxic"'):
        classifier_reward(str(tmp_path))
