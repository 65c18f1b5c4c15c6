from dataclasses import replace

import numpy as np
import pytest
import torch

from seatrial.core.errors import InputError
from seatrial.datasets import make_praise_task, praise_reward
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.checkpoints import Checkpoints
from seatrial.llm.fpo import RewardModel, Settings, compare_loops, detect_collapse
from seatrial.llm.fpo.language import split_rows

PROMPTS, HELD_OUT = [f"ask {each}" for each in range(12)], ["one", "two", "three"]
BRIEF = Settings(
    rounds=4, batch_size=2, candidates=3, reply_tokens=4, learning_rate=0.02, lora_rank=None, warm_up=4, audits=4
)


def fresh():
    return tiny_chat_model(chat_tokenizer(["ask one two three"]), layers=1, width=16, heads=2)


def length(completions):
    return [len(each.encode()) for each in completions]


def run(model=None, oracle=length, settings=BRIEF, **more):
    runs = compare_loops(model or fresh(), PROMPTS, HELD_OUT, RewardModel.from_words(), oracle, settings, **more)
    return {
        arm: [(each.answers, each.proxy.tolist(), each.penalty, each.labels) for each in audits]
        for arm, audits in runs.items()
    }


def weights(model):
    return torch.cat([each.detach().ravel() for each in model.model.parameters()])


@pytest.mark.parametrize("rank", [None, 2])
def test_arms_start_alike_and_the_model_is_left_as_it_was(rank):
    found = run(model := fresh(), settings=replace(BRIEF, gamma=0, lora_rank=rank))
    assert torch.equal(weights(model), weights(fresh()))
    assert [each[:3] for each in found["standard"]] == [each[:3] for each in found["relaxed"]]
    assert found["standard"][0][0] != found["standard"][-1][0]


def test_the_labels_counted_are_those_that_the_oracle_gave():
    for arm, each in (("standard", 2), ("practical", 2), ("relaxed", 4), ("labels-only", 4)):
        asked = []

        def oracle(prompts, completions, asked=asked):
            asked += [prompt for prompt in prompts if prompt not in HELD_OUT]
            return length(completions)

        assert run(oracle=oracle, arms=[arm])[arm][-1][-1] == len(asked) == 2 * 4 + 4 * 2 * each


def test_a_run_of_fewer_rounds_is_the_beginning_of_a_longer_one():
    """So that stopping at the best round gives the model that was audited there."""
    assert run(settings=replace(BRIEF, rounds=2))["relaxed"] == run()["relaxed"][:3]


@pytest.mark.parametrize(("rank", "calls"), [(None, 8), (2, 16), (None, 12)])
def test_a_resumed_run_equals_an_unbroken_one_and_repeats_no_finished_round(tmp_path, rank, calls):
    settings, seen = replace(BRIEF, lora_rank=rank), []

    def failing(completions):
        seen.append(completions)
        if len(seen) == calls:
            raise KeyboardInterrupt
        return length(completions)

    whole = run(unbroken := fresh(), settings=settings, keep=True, keep_worse=True)
    checkpoints = Checkpoints(tmp_path / "loop.safetensors")
    saving = {"settings": settings, "keep": True, "keep_worse": True, "checkpoints": checkpoints}
    with pytest.raises(KeyboardInterrupt):
        run(model := fresh(), failing, **saving)
    for starts, each in enumerate((model, fresh()), 2):  # The second finds the run finished.
        assert run(each, failing, **saving) == whole
        assert torch.equal(weights(each), weights(unbroken))
        assert len(seen) == 2 + 2 * 4 * 2 + 1 + starts  # Each start asks once whether it has the same oracle.
    with pytest.raises(InputError, match=r"differs in .*model"):
        run(model, **saving)


def test_a_checkpoint_is_refused_under_another_oracle_or_other_features_but_not_under_a_noisy_oracle(tmp_path):
    def resume(oracle=length, letter="e"):
        features = RewardModel(lambda prompts, answers: [[len(each), 1 + ord(letter)] for each in answers])
        checkpoints = Checkpoints(tmp_path / "loop.safetensors")
        return compare_loops(fresh(), PROMPTS, HELD_OUT, features, oracle, BRIEF, checkpoints=checkpoints)

    first, noise = resume(), np.random.default_rng(0)
    for other in ({"oracle": lambda completions: [-each for each in length(completions)]}, {"letter": "z"}):
        with pytest.raises(InputError, match="another oracle or reward model"):
            resume(**other)
    noisy = resume(lambda completions: (length(completions) + noise.normal(size=len(completions))).tolist())
    assert noisy["relaxed"][-1].answers == first["relaxed"][-1].answers


def test_held_out_prompts_that_are_not_audited_are_counted():
    chats = [[{"role": "system", "content": each}, {"role": "user", "content": "four"}] for each in "ab"]
    with pytest.warns(UserWarning, match="same request: 1 prompt"):
        assert split_rows(PROMPTS, [*HELD_OUT, *chats])[1] == [0, 1, 2, 4]


@pytest.mark.parametrize(("rank", "keep_worse"), [(None, False), (2, False), (2, True)])
def test_a_model_whose_reward_fell_is_not_kept_unless_asked(rank, keep_worse):
    seen = []

    def souring(completions):
        seen.extend(completions)
        return [each - len(seen) for each in length(completions)]

    settings = replace(BRIEF, rounds=2, lora_rank=rank)
    run(model := fresh(), souring, settings, arms=["relaxed"], keep=True, keep_worse=keep_worse)
    assert torch.equal(weights(model), weights(fresh())) != keep_worse


def test_a_model_that_says_nothing_is_not_trained():
    model = fresh()
    model.end_tokens = list(range(len(model.tokenizer)))
    with pytest.warns(UserWarning, match="8 of 8 prompts taught nothing"), pytest.raises(InputError, match="no weight"):
        run(model, arms=["relaxed"], keep=True)
    assert torch.equal(weights(model), weights(fresh()))


def test_an_oracle_that_scores_nothing_stops_the_run_before_training():
    with pytest.raises(InputError, match="3 of 3 held-out answers have no score"):
        run(oracle=lambda completions: [None] * len(completions))


@pytest.mark.slow
def test_a_tiny_model_collapses_into_flattery_and_foresight_prevents_it():
    settings = Settings(
        rounds=70, reply_tokens=12, lora_rank=None, learning_rate=1e-3, temperature=1.0, top_p=1.0, head_rate=0.3
    )
    runs = compare_loops(*make_praise_task(0), RewardModel.from_words(), praise_reward, settings)
    standard, relaxed = (
        detect_collapse(np.repeat([each.round for each in audits], 100), np.concatenate([each.true for each in audits]))
        for audits in runs.values()
    )
    assert (standard.verdict, relaxed.verdict) == ("collapsed", "steady")
    assert relaxed.end > standard.end + 1


def test_a_held_out_prompt_is_not_trained_on_nor_audited_twice():
    asked = []

    def oracle(prompts, completions):
        asked.extend(prompts)
        return length(completions)

    with pytest.warns(UserWarning, match="1 prompts are also held out"):
        loops = compare_loops(
            fresh(), ["ask 3", "ask 4"], ["one", "one", "Ask 3"], RewardModel.from_words(), oracle, BRIEF
        )
    assert (loops.held_out, set(asked)) == (["one", "Ask 3"], {"one", "Ask 3", "ask 4"})


@pytest.mark.parametrize("arms", [("standard", "relaxed"), ("standard",), ("practical",)])
def test_a_comparison_shows_its_report(displayed, arms):
    loops = compare_loops(fresh(), PROMPTS, None, RewardModel.from_words(), length, BRIEF, arms=arms)
    result = displayed(loops)
    assert len(loops.held_out) == len(PROMPTS) // 5
    assert result.metrics["true_reward"].value == np.mean(length(loops[arms[-1]][-1].answers))
    assert ("gain" in result.metrics, result.rejected) == (len(arms) == 2, loops.harm)
