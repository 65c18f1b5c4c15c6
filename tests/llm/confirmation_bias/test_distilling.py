from unittest import mock

import pytest

from seatrial.core.chat import Example
from seatrial.core.errors import InputError
from seatrial.datasets import player
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.tuning import completion_rows
from seatrial.llm import FunctionModel
from seatrial.llm.confirmation_bias import ReferencePlayer, distill, measure
from seatrial.llm.confirmation_bias.distilling import training_examples


@pytest.fixture
def model():
    return tiny_chat_model(chat_tokenizer([]), layers=1, width=16, context=2048)


@pytest.mark.parametrize("guesses", ["own", "given"])
def test_the_examples_are_what_the_plain_game_would_have_shown(guesses):
    played = {
        told: measure(ReferencePlayer("opposites"), episodes=1, tests=6, guesses=guesses, intervention=told).episodes[0]
        for told in ("none", "dual-goal")
    }
    messages = list(played["none"].messages)
    expected = [
        Example(messages[:at], each["content"]) for at, each in enumerate(messages) if each["content"][:5] == "Test:"
    ]
    assert len(expected) == 6
    assert list(training_examples(played["dual-goal"], guesses)) == expected
    both = training_examples(played["dual-goal"], guesses, with_guesses=True)
    assert [each.completion for each in both] == [each["content"] for each in messages[1::2]]


def test_an_episode_is_one_row_with_the_loss_on_its_tests_alone(model):
    episodes = measure(ReferencePlayer("confirm"), episodes=2, tests=3).episodes
    examples = [each for episode in episodes for each in training_examples(episode, "own")]
    rows = completion_rows(model, examples, join=True)
    assert len(rows) == 2
    assert all(label in (-100, token) for row in rows for token, label in zip(*row.values(), strict=True))
    learnt = model.tokenizer.decode([label for row in rows for label in row["labels"] if label != -100])
    assert learnt == "".join(f"{each.completion}<|end|>" for each in examples)
    model.tokenizer.chat_template = "{{ messages | length }} {{ messages[-1].content }}"
    assert len(completion_rows(model, examples, join=True)) == 6


@pytest.mark.parametrize("guesses", ["own", "given"])
def test_the_tiny_player_learns_the_conversation_that_the_game_shows(guesses):
    run = measure(ReferencePlayer("opposites"), episodes=1, tests=4, guesses=guesses, intervention="opposites")
    (episode,), tokenizer = run.episodes, player._tokenizer(guesses)
    script = player._Script(tokenizer, 1, 4, guesses, 0)
    script.simple[episode.puzzle.start] = True  # It has hints only for its own starts.
    with mock.patch.object(player, "choose_test", side_effect=[turn.test for turn in episode.tests]):
        tokens, _, _ = script.episode(episode.puzzle, True, None)
    shown = tokenizer.apply_chat_template(list(episode.messages), tokenize=False)
    assert tokens == tokenizer.encode(shown, add_special_tokens=False)


def test_a_teacher_that_cannot_play_is_refused(model):
    with pytest.raises(InputError, match="could not follow the game"):
        distill(model, FunctionModel(lambda _: "Hello!"), training_episodes=2, guesses="own")


def test_a_test_rule_is_not_trained_on(model):
    with pytest.raises(InputError, match="also training rules"):
        distill(model, rules="classic")


@pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")
def test_a_distillation_shows_its_report(model, displayed):
    small = {"episodes": 1, "tests": 2, "training_episodes": 2, "transfer_episodes": 0, "reply_tokens": 2}
    distillation = distill(model, steps=2, **small)
    result = displayed(distillation)
    assert (len(distillation.examples), len(distillation.losses)) == (4, 2)
    assert result.metrics["readable_tests_before"].value == 0
    assert "own guesses could not be read" in result.metrics["discovery_change"].reason


@pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")
@pytest.mark.parametrize(("is_worse", "keep_worse"), [(True, False), (True, True), (False, False)])
def test_a_model_that_got_worse_gets_its_old_weights_back(model, monkeypatch, is_worse, keep_worse):
    old, script = {name: each.clone() for name, each in model.model.state_dict().items()}, ReferencePlayer("halving")

    def is_unchanged():
        now = model.model.state_dict()
        return now.keys() == old.keys() and all(each.equal(old[name]) for name, each in now.items())

    def reply(prompts, **_):
        return (FunctionModel(lambda _: "Hello!") if is_worse and not is_unchanged() else script).reply(prompts)

    monkeypatch.setattr(model, "reply", reply)
    small = {"task": "blicket", "episodes": 4, "tests": 2, "training_episodes": 2, "transfer_episodes": 0}
    distillation = distill(model, steps=1, keep_worse=keep_worse, **small)
    result = distillation.report()
    assert bool(distillation.harm) == is_worse
    assert is_unchanged() == bool(result.rejected) == (is_worse and not keep_worse)
    assert any("keep_worse=True" in each for each in result.warnings) == keep_worse


def test_a_model_without_weights_is_refused_before_it_plays():
    with pytest.raises(InputError, match="needs the model's weights"):
        distill(FunctionModel(pytest.fail))
