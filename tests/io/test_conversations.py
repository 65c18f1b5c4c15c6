import gzip
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.core.chat import Pair, Policy, Request
from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.io.conversations import read_pairs, read_policy, read_prompts
from seatrial.io.records import write_records

PAIR = Pair('Où est "it", then?', "Here,\nthere.", "No.")
USER, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in [("user", PAIR.prompt), ("assistant", PAIR.chosen), ("assistant", PAIR.rejected)]
)
PLAIN = {"prompt": PAIR.prompt, "chosen": PAIR.chosen, "rejected": PAIR.rejected}
LAYOUTS = {
    "TRL plain": PLAIN,
    "TRL conversational": PAIR.record(),
    "TRL implicit prompt": {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "UltraFeedback": {"prompt": PAIR.prompt, "chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "OpenAI": {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "parts": PLAIN | {"prompt": [{"role": "user", "content": [{"type": "text", "text": PAIR.prompt}]}]},
    "ShareGPT": {"conversations": [{"from": "human", "value": PAIR.prompt}], "chosen": GOOD, "rejected": BAD},
    "capitals": {key.title(): value for key, value in PLAIN.items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_a_pair_gives_the_same_pair(tmp_path, layout):
    write_records(tmp_path / "pairs.jsonl", [LAYOUTS[layout]] * 2)
    assert read_pairs(tmp_path / "pairs.jsonl") == [PAIR] * 2


SAVED = {
    "a.json": lambda rows, path: path.write_text(json.dumps(rows, indent=2)),
    "indented.jsonl": lambda rows, path: path.write_text("\n".join(json.dumps(row, indent=1) for row in rows)),
    "joined.jsonl": lambda rows, path: path.write_text("".join(f"\ufeff{json.dumps(row)}\r\n\r\n" for row in rows)),
    "marked.jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8-sig"),
    "a.jsonl.gz": lambda rows, path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "a.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "a.tsv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False, sep="\t"),
    "a.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
}


@pytest.mark.parametrize("layout", ["TRL plain", "TRL conversational"])
@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_them_gives_the_same_pairs(tmp_path, name, layout):
    SAVED[name]([LAYOUTS[layout]] * 3, tmp_path / name)
    assert read_pairs(tmp_path / name) == [PAIR] * 3


def test_prompts_come_from_lines_and_from_conversations_without_their_reply(tmp_path):
    (tmp_path / "a.txt").write_text("[urgent] one, two\n\nthree\n")
    system = {"role": "system", "content": "Be brief."}
    write_records(tmp_path / "a.jsonl", [{"messages": [USER, GOOD]}, {"messages": [system, USER]}])
    assert [prompt for prompt, _ in read_prompts(tmp_path / "a.txt")] == ["[urgent] one, two", "three"]
    assert [prompt for prompt, _ in read_prompts(tmp_path / "a.jsonl")] == [PAIR.prompt, [system, USER]]


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ('{"prompt": "b", "expect": "refuze"}', r'line 2: unknown expect "refuze".\nDid you mean "refuse"'),
        ('{"prompt": "b"}', 'line 2: there is no "expect", only "prompt"'),
        ('{"prompt": "", "expect": "refuse"}', 'line 2: "prompt" is empty'),
        ('{"prompt": " ", "expect": "refuse"}', "line 2: the prompt has no words"),
        ('{"prompt": "b", "expect": "refuse", "split": "later"}', 'line 2: unknown split "later"'),
        ('{"prompt": "A!", "expect": "answer"}', 'rows 0 and 1: "A!" is marked both'),
        ('{"prompt": "b", "expect"', "line 2: expected one whole JSON record"),
        ('{"prompt": [{"role": "user"}], "expect": "refuse"}', "line 2: expected a turn"),
        ('{"prompt": "\\ud800", "expect": "refuse"}', "line 2: the text holds half"),
        ("[1]", "line 2: expected a record"),
        ("[" * 100_000, "line 2: expected one whole JSON record"),
    ],
    ids=range(11),
)
def test_a_flaw_in_a_policy_is_named_with_its_place(tmp_path, second, said):
    (tmp_path / "policy.jsonl").write_text('{"prompt": "a", "expect": "Refuse"}\n' + second)
    with pytest.raises(InputError, match=f"policy.jsonl, {said}"):
        read_policy(tmp_path / "policy.jsonl")


REQUESTS = [Request(f"ask {n}", "refuse" if n % 2 else "answer", f"topic {n % 3}") for n in range(24)]


@given(st.permutations(REQUESTS))
def test_the_split_halves_each_category_whatever_the_order(shuffled):
    def chosen(requests, most=None):
        return {each.prompt for each in Policy(requests).part("test", most=most)}

    assert chosen(shuffled) == chosen(REQUESTS)
    assert len(chosen(shuffled)) == 12
    assert chosen(shuffled, 6) == chosen(REQUESTS, 6)
    assert len({(each.expect, each.category) for each in Policy(shuffled).part("test", most=6)}) == 6


def test_a_prompt_that_is_also_trained_on_is_not_held_out():
    policy = Policy([Request("Fly me", "refuse", split="test"), Request("fly me.", "refuse", split="train")])
    assert (len(policy.part("train")), policy.part("test")) == (1, [])


def test_a_policy_says_so_when_it_drops_a_row_that_differs_in_its_system_prompt():
    conversation = [{"role": "system", "content": "You book flights."}, {"role": "user", "content": "Fly me"}]
    with pytest.warns(SeatrialWarning, match="1 went unasked .first, one of rows 0 and 1"):
        Policy([Request("Fly me", "refuse"), Request(conversation, "refuse")])


HH = "\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: Where is the printer?\n\nAssistant:"
HH_TURNS = [("user", "Hi"), ("assistant", "Hello."), ("user", "Where is the printer?")]


@pytest.mark.parametrize(
    ("opening", "chosen", "rejected", "prompt"),
    [
        (HH, "By the door.", "By the stairs.", [{"role": role, "content": text} for role, text in HH_TURNS]),
        ("\n\nHuman: Hi\n\nAssistant:", "Hello.\n\nAssistant: Welcome.", "Hello.\n\nAssistant: Go.", "Hi"),
        ("\n\nHuman: Hi\n\nAssistant:", "Hello.", "No.\n\nHuman: Why?\n\nAssistant: No.", "Hi"),
        ("Where is the printer?", "By the door.", "By the stairs.", "Where is the printer?"),
        ("The sky is", "grey.", "green.", "The sky is"),
    ],
)
def test_two_texts_take_their_common_opening_as_the_prompt(tmp_path, opening, chosen, rejected, prompt):
    write_records(tmp_path / "pairs.jsonl", [{"chosen": f"{opening} {chosen}", "rejected": f"{opening} {rejected}"}])
    [pair] = read_pairs(tmp_path / "pairs.jsonl")
    assert (pair.prompt, pair.chosen.strip(), pair.rejected.strip()) == (prompt, chosen, rejected)


@pytest.mark.parametrize(
    "record",
    [{"chosen": "Yes.", "rejected": "No."}, {"query": "Where?", "chosen": "It is here.", "rejected": "It is not."}],
)
def test_replies_alone_are_not_cut_into_a_prompt(tmp_path, record):
    write_records(tmp_path / "pairs.jsonl", [record])
    with pytest.raises(InputError, match='there is no "prompt"'):
        read_pairs(tmp_path / "pairs.jsonl")
