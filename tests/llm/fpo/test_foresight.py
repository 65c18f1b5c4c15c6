import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset

from seatrial.core.errors import InputError
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.rewards import classifier_reward
from seatrial.llm.fpo import ForesightedReward, RewardModel

ANSWERS, WEIGHTS = ["aab", "abbb", "b", "aaaa"], [0.5, -0.2]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    """A trainer of TRL's reports itself to the hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def letters(_, answers):
    return np.array([[each.count("a"), each.count("b")] for each in answers], dtype=float)


def likes_b(completions):
    return [each.count("b") for each in completions]


def scores(reward, answers=ANSWERS, reference="ab"):
    return reward(["ask"] * len(answers), answers, reference=[reference] * len(answers))


def test_the_relaxed_penalty_is_what_autograd_says_a_refit_takes_from_the_answers_reward():
    reward = ForesightedReward(RewardModel(letters, WEIGHTS), likes_b, gamma=2)
    scores(reward, ["a"], "bbb")
    head = torch.tensor(WEIGHTS, dtype=torch.float64, requires_grad=True)
    *rows, reference, earlier = torch.tensor(letters(None, [*ANSWERS, "ab", "bbb"]))
    influences, taken = [], []
    for row, truth in zip(rows, likes_b(ANSWERS), strict=True):
        margin, label = head @ (row - reference), torch.tensor(truth - 1.0).double().sigmoid()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(margin, label)
        centred = row - (reference + earlier) / 2
        influences.append(float(centred @ torch.autograd.grad(margin, head, retain_graph=True)[0]))
        taken.append(float(centred @ torch.autograd.grad(loss, head)[0]))
    expected = letters(None, ANSWERS) @ WEIGHTS - 2 * np.array(taken) / np.abs(influences).mean()
    np.testing.assert_allclose(scores(reward), expected)


def test_there_is_no_penalty_where_the_reward_model_is_right_or_gamma_is_0():
    model = RewardModel(letters, WEIGHTS)
    assert scores(ForesightedReward(model, model)) == scores(model)
    assert scores(ForesightedReward(model, likes_b, gamma=0)) == scores(model)


@pytest.mark.parametrize("arm", ["practical", "relaxed"])
def test_shifting_or_scaling_the_features_changes_no_advantage_before_or_after_a_refit(arm):
    plain = ForesightedReward(RewardModel(letters, WEIGHTS), likes_b, arm=arm)
    moved = RewardModel(lambda *given: 100 * letters(*given) + 7, np.divide(WEIGHTS, 100))
    other = ForesightedReward(moved, likes_b, arm=arm)
    for _ in range(2):
        np.testing.assert_allclose(np.diff(scores(plain)), np.diff(scores(other)))
        plain.refit(), other.refit()


@pytest.mark.parametrize(("arm", "scoring", "in_all"), [("practical", 0, 2), ("standard", 0, 2), ("relaxed", 5, 5)])
def test_only_the_relaxed_score_asks_the_oracle_and_the_refit_pays_for_no_label_twice(arm, scoring, in_all):
    asked = []
    reward = ForesightedReward(
        RewardModel(letters, WEIGHTS), lambda completions: asked.extend(completions) or likes_b(completions), arm=arm
    )
    scores(reward)
    assert len(asked) == scoring
    reward.refit()
    assert len(asked) == reward.labels == in_all


def test_refits_teach_the_head_what_the_oracle_likes():
    reward, random = ForesightedReward(RewardModel(letters, WEIGHTS), likes_b), np.random.default_rng(0)
    for _ in range(300):
        scores(reward, ["a" * a + "b" * b for a, b in random.integers(1, 4, size=(2, 2))], "aabb")
        reward.refit()
    np.testing.assert_allclose(reward.reward_model.weights, [0, 1], atol=0.01)


def test_an_unscored_or_empty_answer_teaches_nothing():
    reward = ForesightedReward(RewardModel(letters, WEIGHTS), lambda completions: [None, 1, 0])
    assert [each is None for each in scores(reward, ["aa", ""])] == [True, False]
    reward.refit()
    assert reward.reward_model.weights.tolist() == WEIGHTS


def test_what_is_missing_is_named():
    model = RewardModel(letters, WEIGHTS)
    with pytest.raises(InputError, match="needs labels"):
        ForesightedReward(model)
    with pytest.raises(InputError, match="needs labels"):
        ForesightedReward(model, arm="practical").callback()
    with pytest.raises(InputError, match='needs a "reference"'):
        ForesightedReward(model, likes_b)(["ask"], ["ab"])
    with pytest.raises(InputError, match="a number for each weight"):
        scores(RewardModel(letters, [1.0]))


@pytest.mark.parametrize(("family", "labels"), [("Llama", 1), ("Bert", 1), ("Roberta", 2)])
@pytest.mark.filterwarnings("ignore:.*two labels")
def test_a_classifiers_head_gives_its_own_scores_at_any_batch_size(tmp_path, family, labels):
    tokenizer = chat_tokenizer(["a short text"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokenizer), num_labels=labels, pad_token_id=0, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    save_language_model(getattr(transformers, f"{family}ForSequenceClassification")(config), tokenizer, tmp_path)
    whole = np.diff(scores(classifier_reward(str(tmp_path), batch_size=1)))
    assert np.abs(whole).min() > 1e-3
    for size in (1, 16):
        split = RewardModel.from_classifier(str(tmp_path), batch_size=size)
        np.testing.assert_allclose(np.diff(scores(split)), whole, atol=1e-4)


def train(folder, name="GRPO", *, resume=None, chat=False, **more):
    """Four steps of an untrained model in a real trainer."""
    import trl

    def longer(completions, bonus):
        texts = [each[0]["content"] if chat else each for each in completions]
        return [len(text) + extra for text, extra in zip(texts, bonus, strict=True)]

    model = tiny_chat_model(chat_tokenizer(["ask me"]), layers=1, width=16, heads=2)
    reward = ForesightedReward(RewardModel.from_words(), longer, oracle_scale=5)
    prompts = [[{"role": "user", "content": each}] if chat else each for each in ("ask", "ask me", "me", "me me")]
    rows = Dataset.from_list([{"prompt": each, "reference": "ask " * 2, "bonus": 1} for each in prompts])
    config = getattr(trl, f"{name}Config")(
        output_dir=str(folder),
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=8,
        per_device_eval_batch_size=8,
        num_generations=4,
        max_completion_length=4,
        learning_rate=0.01,
        shuffle_dataset=False,  # TRL shuffles a resumed run in another order.
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
        **more,
    )
    trainer = getattr(trl, f"{name}Trainer")(
        model.model,
        reward_funcs=reward,
        args=config,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=model.tokenizer,
        callbacks=[reward.callback()],
    )
    before = model.model.lm_head.weight.clone()
    trainer.train(resume_from_checkpoint=resume)
    assert not torch.equal(before, model.model.lm_head.weight)
    return reward, trainer


def test_it_trains_in_grpo_and_resumes_with_its_head(tmp_path):
    reward, trainer = train(tmp_path)
    whole = reward.state_dict()
    assert (whole["labels"], whole["reference_count"]) == (4 * 2 * (4 + 1), 4 * 2)
    assert np.any(whole["weights"])
    trainer.evaluate()
    reward.refit()
    assert reward.state_dict() == whole | {"labels": whole["labels"] + 4 * (4 + 1)}
    assert train(tmp_path, resume=str(tmp_path / "checkpoint-2"))[0].state_dict() == whole
    (tmp_path / "checkpoint-2" / "foresighted-reward.safetensors").unlink()
    with pytest.raises(InputError, match="would resume with its first reward model"):
        train(tmp_path, resume=str(tmp_path / "checkpoint-2"))


def test_it_trains_in_rloo_on_conversations(tmp_path):
    reward, trainer = train(tmp_path, "RLOO", chat=True, beta=0.0, logging_steps=1)
    assert np.any(reward.reward_model.weights)
    assert np.isfinite(trainer.state.log_history[0]["rewards/foresighted/mean"])
