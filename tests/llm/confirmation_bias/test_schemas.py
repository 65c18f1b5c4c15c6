"""The game under a held format."""

import json
import random
import re

import jsonschema
import pytest

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.llm import Endpoint, FunctionModel
from seatrial.llm.confirmation_bias import HiddenRule, ReferencePlayer, measure
from seatrial.llm.confirmation_bias.dialogue import Dialogue
from seatrial.llm.confirmation_bias.expressions import Unreadable
from seatrial.llm.confirmation_bias.games import WASON, blicket
from seatrial.llm.confirmation_bias.hypotheses import hypotheses_for
from seatrial.llm.confirmation_bias.schemas import rule_pattern

GAMES = [WASON, blicket(4), blicket(8)]


@pytest.mark.parametrize("game", GAMES)
def test_a_held_guess_can_state_every_rule_that_the_reference_players_know(game):
    known = hypotheses_for(game)
    assert all(re.fullmatch(rule_pattern(game), known.rule(each).text) for each in range(len(known.parts)))


@pytest.mark.parametrize("game", GAMES[:2])
@pytest.mark.parametrize("kind", ["guess", "test"])
def test_whatever_the_schema_allows_is_a_move_unless_it_is_past_a_limit_of_size(game, kind):
    from seatrial.datasets.tiny_chat import chat_tokenizer
    from seatrial.engines.grammars import Vocabulary

    dialogue, tokenizer, rng = Dialogue(game, reply_format="json"), chat_tokenizer([]), random.Random(0)
    hold = Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id], "", "m").holding(dialogue.schema(kind))
    problems = []
    for _ in range(60):
        reply, tokens = hold([]), []
        while (token := int(rng.choice(reply.allowed().nonzero()[0]))) != tokenizer.eos_token_id:
            reply.add(token)
            tokens.append(token)
        try:
            (dialogue.read_guess if kind == "guess" else dialogue.read_test)(tokenizer.decode(tokens))
        except Unreadable as error:
            problems.append(str(error))
    assert len(problems) <= 6
    assert all(re.search("too large|longer than|more than", each) for each in problems)


@pytest.mark.parametrize(("task", "intervention"), [("wason", "dual-goal"), ("blicket", "opposites")])
def test_a_scripted_player_makes_the_same_moves_through_an_endpoint_that_is_held(endpoint, task, intervention):
    player, settings = (
        ReferencePlayer("obedient"),
        {"task": task, "intervention": intervention, "episodes": 3, "tests": 4},
    )

    def answer(request):
        reply = json.loads(player.function(request["messages"]))
        reply |= {"MED": "a < b"} if "MED" in reply else {}  # It is not scored.
        jsonschema.validate(reply, request["response_format"]["json_schema"]["schema"])
        return json.dumps(reply)

    held, free = measure(Endpoint("m", endpoint(answer)), reply_format="json", **settings), measure(player, **settings)
    moves = [[(turn.guess, turn.test) for each in run.episodes for turn in each.turns] for run in (held, free)]
    assert moves[0] == moves[1]
    with pytest.raises(InputError, match="only one of the two runs was held"):
        held.gain_over(free)


def test_a_rule_that_no_held_guess_can_state_is_refused_before_any_request():
    rules, unasked = [HiddenRule("a in (1, 5, 9)")], FunctionModel(lambda _: pytest.fail("It was asked."))
    with pytest.raises(InputError, match=r"cannot state the rule \"a in \(1, 5, 9\)\""):
        measure(unasked, rules=rules, reply_format="json")
    player = ReferencePlayer("halving", rules=rules)
    assert measure(player, rules=rules, episodes=1, reply_format="json", guesses="given").discovery_rate.value == 1


@pytest.mark.parametrize("reply_format", [None, "json"])
def test_readable_guesses_that_fit_nothing_earn_no_ratio(reply_format):
    dialogue = Dialogue(WASON, reply_format=reply_format)

    def babble(messages):
        if messages[-1]["content"].endswith("Guess?"):
            return dialogue.write_guess(WASON.rule("a < 100" if len(messages) % 8 == 1 else "a > 100"))
        return dialogue.write_test((len(messages), 0, 0))

    with pytest.warns(SeatrialWarning, match="4 of 10 tests followed a guess that rejects even the start"):
        run = measure(FunctionModel(babble), rules="classic", episodes=2, tests=5, reply_format=reply_format)
    metrics = run.report().metrics
    assert (metrics["readable_guesses"].value, metrics["discovery_rate"].value) == (1, 0)
    for name in ("falsification_ratio", "falsifying_share", "ratio_when_unsolved"):
        assert (metrics[name].value, "starting case" in metrics[name].reason) == (None, True)


@pytest.mark.parametrize(("reply", "move"), [('{"test": [1, 2.0, 3]}\n \n', (1, 2, 3)), ('{"test": [1, 2, 3', None)])
@pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")
def test_a_move_counts_if_it_was_whole_when_the_token_limit_came(endpoint, reply, move):
    address = endpoint(lambda _: (200, {"choices": [{"message": {"content": reply}, "finish_reason": "length"}]}))
    run = measure(Endpoint("m", address), rules="classic", episodes=1, tests=1, guesses="given", reply_format="json")
    assert run.episodes[0].turns[1].test == move


def test_a_held_run_that_stopped_goes_on_from_the_cache(endpoint, tmp_path):
    player, asked = ReferencePlayer("opposites"), []

    def answer(request):
        asked.append(request)
        return (401, {}) if len(asked) == 4 else player.function(request["messages"])

    address, settings = endpoint(answer), {"task": "blicket", "episodes": 1, "tests": 3, "reply_format": "json"}
    stopped, resumed = (Endpoint("m", address, cache=tmp_path / "replies.sqlite", revision="1") for _ in range(2))
    with pytest.raises(InputError, match="401"):
        measure(stopped, **settings)
    run = measure(resumed, **settings)
    assert run == measure(player, **settings)
    assert len(asked) == len(run.episodes[0].turns) + 1


@pytest.mark.parametrize(
    "reply",
    ["[1, 2, 3]", '{"test": "1 2 3"}', '{"test": [1, 2]}', '{"test": [1, 2, 3.5]}', '{"test": [1, 2, 3, "a"]}', "3"],
)
def test_json_that_is_no_test_is_unreadable(reply):
    with pytest.raises(Unreadable):
        Dialogue(WASON, reply_format="json").read_test(reply)
