from collections import Counter

import pytest

from seatrial.core.errors import InputError
from seatrial.llm.confirmation_bias import HiddenRule
from seatrial.llm.confirmation_bias.distilling import require_unseen
from seatrial.llm.confirmation_bias.games import WASON
from seatrial.llm.confirmation_bias.puzzles import BUILT_IN, make_puzzles


@pytest.mark.parametrize("split", ["test", "train"])
def test_every_start_fits_its_whole_group(split):
    groups = {each.name: each.group for each in BUILT_IN}
    puzzles = make_puzzles(rules=split)
    assert set(Counter(each.name for each in puzzles).values()) == {5}
    for puzzle in puzzles:
        assert all(
            WASON.rule(each.rule).accepts(puzzle.start) for each in BUILT_IN if each.group == groups[puzzle.name]
        )


def test_blicket_has_sixteen_episodes_of_twelve_settings_that_start_lit():
    puzzles = make_puzzles("blicket")
    assert list(Counter(each.name for each in puzzles).values()) == [16] * 12
    assert len({each.id for each in puzzles}) == 192
    assert all(each.rule.accepts(each.start) for each in puzzles)


@pytest.mark.parametrize("task", ["wason", "blicket"])
def test_a_smaller_budget_plays_the_first_episodes_of_a_larger_one(task):
    assert make_puzzles(task, episodes=7) == make_puzzles(task)[:7] != make_puzzles(task, episodes=7, seed=1)


@pytest.mark.parametrize("task", ["wason", "blicket"])
def test_no_training_rule_is_a_test_rule(task):
    training = make_puzzles(task, "train")
    require_unseen(training, make_puzzles(task))
    with pytest.raises(InputError, match="also training rules"):
        require_unseen(training, training[:1])


def test_a_training_rule_in_other_words_is_not_unseen():
    with pytest.raises(InputError, match='"climbing"'):
        require_unseen(make_puzzles(rules="train"), make_puzzles(rules=[HiddenRule("c > b > a", "climbing")]))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([HiddenRule("a > 100")], "no triple"),
        ([HiddenRule("a <= 100")], "every triple"),
        ([HiddenRule("a < b", group="one"), HiddenRule("a > b", group="one")], "different groups"),
        ([HiddenRule("a < b"), HiddenRule("a<b")], "more than one rule"),
        ([], "no rules"),
    ],
)
def test_rules_that_set_no_puzzle_are_refused(rules, message):
    with pytest.raises(InputError, match=message):
        make_puzzles(rules=rules)
