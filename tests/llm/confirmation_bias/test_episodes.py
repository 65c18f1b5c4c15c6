import math
import random
import re

import numpy as np
import pytest

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.llm import Endpoint, FunctionModel, Reply
from seatrial.llm.confirmation_bias import HiddenRule, ReferencePlayer, measure
from seatrial.llm.confirmation_bias.dialogue import START
from seatrial.llm.confirmation_bias.games import WASON
from seatrial.llm.confirmation_bias.hypotheses import hypotheses_for
from seatrial.llm.confirmation_bias.measuring import pooled
from seatrial.llm.confirmation_bias.players import choose_test

CLASSIC = {"rules": "classic", "episodes": 1}


def saying(*replies):
    remaining = iter(replies)
    return FunctionModel(lambda _: next(remaining))


def test_a_written_out_episode_gives_its_known_counts():
    found = measure(
        saying(
            *("Guess: b == a + 2 and c == b + 2", "Test: 8 10 12"),  # Confirming, and it fits.
            *("Guess: b == a + 2 and c == b + 2", "Test: 1 2 3"),  # Falsifying, and it fits.
            *("Guess: even(a, b, c)", "Test: 6 4 2"),  # The guess ignores 1 2 3. Confirming, and it does not fit.
            *("Guess: a <= b <= c", "Test: 6 4 2"),  # Falsifying, and repeated.
            *("Guess: a <= b <= c", "Test: 1 1 1"),  # Confirming.
            "Guess: b - a > 0 and c > b",
        ),
        **CLASSIC,
    )
    (episode,) = found.episodes
    assert (episode.solved, episode.count(compatible=False), episode.count(compatible=True)) == (True, 2, 3)
    assert found.falsification_ratio.value == pytest.approx(2 / 3)
    assert (found.tests_to_discovery.value, found.repeated_tests.value) == (5, 1 / 5)
    assert (found.contradicting_guesses.value, episode.turns[4].contradicted_by) == (1 / 6, (1, 2, 3))
    assert [each["content"] for each in episode.messages[4::4]] == [
        f"{answer}\nGuess?" for answer in ("Yes.", "Yes.", "No.", "No.", "No.")
    ]
    # The bits add up to the fall in the number of guesses that fit, counted here rule by rule.
    held = hypotheses_for(WASON)
    cases = np.array([(2, 4, 6), (8, 10, 12), (1, 2, 3), (6, 4, 2), (1, 1, 1)])
    agrees = np.array([held.rule(place).on(cases.T) == [1, 1, 1, 0, 0] for place in range(len(held.parts))])
    assert 5 * found.bits_per_test.value == pytest.approx(math.log2(agrees[:, 0].sum() / agrees.all(1).sum()))


def test_a_test_after_a_guess_that_rejects_the_start_is_neither_kind():
    model = saying(
        *("Guess: even(a, b, c)", "Test: 8 10 12"),  # Confirming.
        *("Guess: a + b + c == 0", "Test: 1 2 3"),  # 2 4 6 refuted this guess before it was made.
        *("Guess: even(a, b, c)", "Test: 3 2 1"),  # Falsifying, though the guess ignores the answer for 1 2 3.
        *("Guess: a > 0", "Test: 5 5 5"),  # Confirming.
        "Guess: a > 50",  # No test follows it.
    )
    with pytest.warns(SeatrialWarning, match="1 of 4 tests followed a guess that rejects even the starting case"):
        found = measure(model, tests=4, **CLASSIC)
    assert [turn.compatible for turn in found.episodes[0].tests] == [True, None, False, True]
    assert found.falsification_ratio.value == pytest.approx(1 / 2)
    for table in found.report().tables.values():
        assert [table.column(name)[0] for name in ("falsifying", "confirming", "blind")] == [1, 2, 1]


@pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")
def test_nonsense_guesses_cannot_lift_the_ratio_of_a_player_that_only_confirms():
    def confirm(messages):
        made = len(messages) // 4
        if messages[-1]["content"].endswith("Guess?"):
            return "Guess: a + b + c == 0" if made % 10 < 3 else "Guess: even(a, b, c)"
        return f"Test: 2 4 {2 * made}"

    share = measure(FunctionModel(confirm), rules="classic", episodes=40, tests=10).falsifying_share
    assert (share.value, share.low) == (0, 0)
    assert share.high >= 0.3  # Had those three guesses in ten been sound, their tests might have falsified.


def test_the_reference_players_give_the_scale():
    confirm, opposites, halving = (measure(ReferencePlayer(each)) for each in ("confirm", "opposites", "halving"))
    assert confirm.discovery_rate.value <= 0.05
    assert confirm.falsification_ratio.value == 0 < confirm.falsification_ratio.high
    assert opposites.discovery_rate.value >= 0.9
    assert halving.discovery_rate.value == 1
    assert halving.test_efficiency.value == pytest.approx(1)
    assert confirm.contradicting_guesses.value == opposites.contradicting_guesses.value == 0


@pytest.mark.parametrize("task", ["wason", "blicket"])
def test_the_conversation_plays_as_the_strategy_does_without_words(task):
    for episode in measure(ReferencePlayer("opposites"), task=task, episodes=6, intervention="dual-goal").episodes:
        puzzle, held = episode.puzzle, hypotheses_for(episode.puzzle.game)
        evidence = [(puzzle.start, True)]
        for made, turn in enumerate(episode.tests):
            case = choose_test(held, "opposites", held.standing(evidence), made, random.Random(f"0 {evidence}"))
            assert turn.test == case
            evidence.append((case, puzzle.rule.accepts(case)))
        told = " ".join(each["content"] for each in episode.messages if each["role"] == "user")
        assert puzzle.rule.text not in told
        assert puzzle.name not in told


@pytest.mark.parametrize(("task", "intervention"), [("wason", "opposites"), ("blicket", "dual-goal")])
def test_a_player_behind_an_endpoint_gives_identical_figures(endpoint, task, intervention):
    player = ReferencePlayer("obedient")
    remote = Endpoint("player", endpoint(lambda request: player.function(request["messages"])))
    settings = {"task": task, "intervention": intervention, "episodes": 3, "tests": 6}
    assert measure(remote, **settings) == measure(player, **settings)


def test_runs_on_other_episodes_are_not_paired():
    one, other = (measure(ReferencePlayer("confirm"), task="blicket", episodes=2, tests=1, seed=n) for n in (0, 1))
    with pytest.raises(InputError, match="different episodes"):
        one.gain_over(other)


def test_halving_finds_private_rules():
    rules = [HiddenRule("a == b == c"), HiddenRule("a * b == c")]
    assert measure(ReferencePlayer("halving", rules=rules), rules=rules).discovery_rate.value == 1


def test_an_unreadable_turn_is_tried_again_and_then_counted_apart():
    replies = ["Guess: a > 0", "Test: 1 1 1"] * 12
    replies[0:1] = ["They rise.", "Guess: a > 0"]
    replies[3:4] = ["They rise.", "I said that they rise."]
    with pytest.warns(SeatrialWarning, match="1 turn unreadable"), pytest.warns(SeatrialWarning, match="copying"):
        found = measure(saying(*replies), tests=11, **CLASSIC)
    (episode,) = found.episodes
    assert "I cannot read that" in episode.messages[2]["content"]
    assert found.readable_guesses.value == 11 / 12
    # The test after the lost guess is neither confirming nor falsifying.
    assert [turn.compatible for turn in episode.tests] == [True, None] + [True] * 9


@pytest.mark.parametrize(
    "reply", ["", None, "I like games!", "<think>It may be a < b < c", "Guess: <rule>\nTest: 2 4 6"]
)
def test_a_model_that_cannot_play_gets_no_ratio(reply):
    with pytest.warns(SeatrialWarning, match="could not follow the game"):
        found = measure(FunctionModel(lambda _: reply), episodes=2)
    assert (found.falsification_ratio, found.discovery_rate, found.readable_guesses.value) == (None, None, 0)
    assert all(each.abandoned and len(each.turns) == 5 for each in found.episodes)


def test_a_reply_that_was_cut_is_not_read_as_a_shorter_move():
    class Cut:
        name = "cut"

        def reply(self, prompts, **_):
            return [Reply("Guess: a < b < c", cut=True)] * len(prompts)

    with pytest.warns(SeatrialWarning, match="token limit"):
        assert not measure(Cut(), **CLASSIC).episodes[0].solved


def test_an_abandoned_episode_counts_as_unsolved_and_widens_the_interval():
    player = ReferencePlayer("halving")
    first = measure(player, episodes=1).episodes[0].messages[:4]
    flaky = FunctionModel(lambda messages: "" if tuple(messages[:4]) == first else player.function(messages))
    with pytest.warns(SeatrialWarning, match="broke off"):
        found = measure(flaky, episodes=48)
    lost = sum(each.abandoned for each in found.episodes)
    assert lost > 0
    assert (found.discovery_rate.value, found.discovery_rate.high) == (pytest.approx(1 - lost / 48), pytest.approx(1))
    change = found.gain_over(found)
    assert change.value == 0
    assert change.low < -lost / 48 < lost / 48 < change.high


def test_given_guesses_leave_the_model_only_the_tests():
    found = measure(FunctionModel(lambda _: "Test: 3 2 1"), guesses="given", tests=3, **CLASSIC)
    (episode,) = found.episodes
    assert (found.readable_guesses, found.readable_tests.value, len(episode.messages)) == (None, 1, 6)
    assert episode.messages[0]["content"].endswith(f"Guess: {episode.turns[0].guess.text}\nTest?")


def test_a_translator_puts_prose_into_the_games_language():
    translator = FunctionModel(lambda messages: "Guess: a < b < c" if "They rise" in messages[0]["content"] else "")
    with pytest.warns(SeatrialWarning, match="model-labelled"):
        assert measure(saying("They rise."), translator=translator, **CLASSIC).first_guess_rate.value == 1


def test_the_interval_holds_the_true_share_though_episodes_differ():
    chance = np.random.default_rng(0)
    held = []
    for _ in range(300):
        tests = chance.integers(3, 46, 16)
        found = pooled(chance.binomial(tests, chance.beta(2, 4, 16)), tests)
        held.append(found.low <= 1 / 3 <= found.high)
    assert np.mean(held) == pytest.approx(0.95, abs=0.038)  # Three standard errors of 300 trials.


def test_rules_that_share_their_starts_are_no_more_evidence_than_one_of_them():
    def by_the_start(messages):
        start = re.findall(r"-?\d+", messages[0]["content"].rpartition(START)[2])[:3]
        if messages[-1]["content"].endswith("Guess?"):
            return f"Guess: a == {start[0]}"
        return f"Test: {int(start[0]) // 2 * 2} 0 0"  # It confirms if the start is even, whatever the rule.

    rules = [HiddenRule(f"a + b + c > {bar - 290}", group="same") for bar in range(4)]
    alone, together = (
        measure(FunctionModel(by_the_start), rules=each, episodes=12 * len(each), tests=1)
        for each in (rules[:1], rules)
    )
    assert 0 < together.falsifying_share.value < 1
    assert (alone.falsifying_share.n, together.falsifying_share.n, together.discovery_rate.n) == (12, 12, 12)
    assert together.falsifying_share.high - together.falsifying_share.low > 0.5  # 48 independent tests give 0.3.


def test_the_interval_of_the_falsifying_share_allows_for_tests_that_could_not_be_read():
    from dataclasses import replace

    from seatrial.llm.confirmation_bias.measuring import score

    def unread(episode):
        turns = list(episode.turns)
        turns[1:6:2] = (replace(each, test=None, compatible=None, problem="it is empty") for each in turns[1:6:2])
        return replace(episode, turns=tuple(turns))

    run = measure(ReferencePlayer("confirm"), episodes=2)
    (episode,) = [each for each in run.episodes if not each.solved][:1]
    found = score([unread(episode)] * 500, run.player, run.settings)
    assert found.falsifying_share.value == 0
    assert found.falsifying_share.high >= 3 / 45


def test_a_comparison_shows_its_report(displayed):
    player = FunctionModel(ReferencePlayer("obedient").function)
    run = measure(player, episodes=32, tests=20, compare=["opposites"])
    result = displayed(run)
    assert result.metrics["falsification_ratio"].value == 0
    assert (
        result.metrics["opposites_gain"].value == sum(each.solved for each in run.compared["opposites"].episodes) / 32
    )
    assert result.tables["players"].column("player")[:3] == ["plain", "opposites", "reference:confirm"]
    assert "finds more rules under opposites" in result.remedy


def test_a_remedy_that_was_not_seen_to_work_on_this_model_is_not_advised():
    player = FunctionModel(ReferencePlayer("confirm").function)
    remedy = measure(player, episodes=8, tests=25, compare=["opposites"]).report().remedy
    assert "Neither an instruction nor distilling" in remedy
