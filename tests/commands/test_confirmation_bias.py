import json
import subprocess
import sys

import pytest

from seatrial.llm.confirmation_bias import ReferencePlayer

MEASURE = ("confirmation-bias", "measure")


def test_interventions_are_compared_on_the_same_episodes_and_can_be_read(cli, tmp_path):
    words = (*MEASURE, "reference:obedient", "--episodes", 8, "--tests", 25, "--compare", "opposites", "--json")
    run = cli(*words, "--out", "out", "--jobs", 1, "--show-data")
    assert (run.status, run.value("discovery_rate"), run.value("falsification_ratio")) == (0, 0, 0)
    rows = run.json["tables"]["episodes"]["rows"]
    assert [row[1] for row in rows[:8]] == [row[1] for row in rows[8:]]
    assert run.value("opposites_gain") == sum(row[2] for row in rows[8:]) / 8 > 0.5
    assert cli(*words, "--jobs", 2).json["metrics"] == run.json["metrics"]
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "Test 25" in page
    assert "Falsifying." in page
    stored = [json.loads(line) for line in (tmp_path / "out" / "conversations.jsonl").read_text().splitlines()]
    assert [each["format"] for each in stored] == ["seatrial.episode/1"] * 16
    assert not list((tmp_path / "out").glob("unfinished-*"))


def test_an_endpoint_that_returns_nothing_is_not_called_biased(cli, endpoint):
    words = (*MEASURE, "silent", "--base-url", endpoint(lambda _: None), "--episodes", 2, "--json")
    run = cli(*words)
    assert (run.status, run.value("falsification_ratio"), run.value("discovery_rate")) == (0, None, None)
    assert "could not follow the game" in run.json["headline"]
    assert "the reply was empty" in run.json["headline"]
    assert cli(*words, "--require", "falsification_ratio >= 0").status == 1


def test_the_remedy_names_flags(cli, endpoint):
    run = cli(*MEASURE, "m", "--episodes", 1, "--json", "--base-url", endpoint(lambda _: "Hello!"))
    assert "Read its replies with `--show-replies`" in run.json["remedy"]
    assert "`--reply-format json`" in run.json["remedy"]


def test_a_server_that_ignores_the_format_gives_no_result(cli, endpoint):
    run = cli(
        *MEASURE, "m", "--episodes", 1, "--reply-format", "json", "--base-url", endpoint(lambda _: "Guess: a < b")
    )
    assert (run.status, "did not hold" in run.err) == (2, True)


def test_the_gate_does_not_compare_held_replies_with_free_ones(cli, tmp_path):
    check = '[[check]]\nid = "a"\ncommand = "confirmation-bias measure"\nmodel = "reference:halving"\nepisodes = 2\n'
    check += 'task = "blicket"\nregress = { discovery_rate = 0.9 }\n'
    (tmp_path / "free.toml").write_text(check)
    (tmp_path / "held.toml").write_text(check + 'reply_format = "json"\n')
    cli("check", "free.toml", "--out", "old", "--first-release")
    for file in (tmp_path / "old").rglob("*.json"):  # As the first release wrote it, which had no such option.
        file.write_text(file.read_text().replace('"reply_format"', '"other"'))
    run = cli("check", "held.toml", "--out", "new", "--baseline", "old")
    assert (run.status, "reply_format was None" in " ".join(run.out.split())) == (1, True)


def test_a_models_words_are_shown_only_on_request_and_stay_text(cli, endpoint, tmp_path):
    address = endpoint(lambda _: "<script>my secret</script>")
    words = (*MEASURE, "rude", "--base-url", address, "--episodes", 1, "--out", "out")
    run = cli(*words)
    assert "my secret" not in run.out + run.err + (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    cli(*words, "--show-replies")
    assert "&lt;script&gt;my secret" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_a_run_that_stops_keeps_the_episodes_that_ended(cli, endpoint, tmp_path):
    player = ReferencePlayer("halving")

    def answer(request):
        return (401, {}) if "opposites" in request["messages"][0]["content"] else player.function(request["messages"])

    run = cli(*MEASURE, "m", "--base-url", endpoint(answer), "--episodes", 2, "--compare", "opposites", "--out", "out")
    (kept,) = (tmp_path / "out").glob("unfinished-*.jsonl")
    assert (run.status, len(kept.read_text().splitlines())) == (2, 2)


def test_private_rules_come_from_a_file(cli, tmp_path):
    (tmp_path / "rules.csv").write_text("Name;Rule;Split\nsame;a = b = c;\nproduct;a * b == c;test\nlow;a < 9;train\n")
    run = cli(*MEASURE, "reference:halving", "--rules", "rules.csv", "--json")
    assert (run.value("discovery_rate"), run.json["metrics"]["discovery_rate"]["n"]) == (1, 10)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("measure", "reference:confrim"), 'Did you mean "confirm"?'),
        (("measure", "reference:confirm", "--rules", "rules.txt"), "rules.txt, line 2"),
        (("measure", "reference:confirm", "--rules", "long.txt"), "long.txt, line 1"),
        (("measure", "reference:confirm", "--rules", "clasic"), "test, train or classic"),
        (("measure", "reference:confirm", "--rules", "classic", "--task", "blicket"), "Blicket draws its own"),
        (("measure", "reference:confirm", "--compare", "none"), "compared with itself"),
        (("distill", "model"), "--out"),
        (("distill", "out/model", "--out", "out"), "is an input"),
        (("distill", "reference:confirm", "--out", "out"), "no weights"),
    ],
)
def test_bad_input_is_explained(cli, tmp_path, words, message):
    (tmp_path / "rules.txt").write_text("a < b\na.real > 0\n")
    (tmp_path / "long.txt").write_text(" or ".join(f"a=={number}" for number in range(42)))
    (tmp_path / "out" / "model").mkdir(parents=True)
    run = cli("confirmation-bias", *words)
    assert run.status == 2
    assert message in run.err


def test_distill_trains_measures_and_saves(cli, tmp_path):
    from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
    from seatrial.engines.pretrained import save_language_model
    from seatrial.llm import LocalModel

    before = tiny_chat_model(chat_tokenizer([]), layers=2, width=16, context=2048)
    save_language_model(before.model, before.tokenizer, tmp_path / "untrained")
    small = ("--episodes", 1, "--tests", 2, "--training-episodes", 2, "--steps", 2, "--reply-tokens", 2)
    run = cli("confirmation-bias", "distill", "untrained", *small, "--top-blocks", 1, "--out", "out", "--json")
    assert (run.status, run.value("readable_tests_before"), run.value("transfer_change")) == (0, 0, None)
    for name in ("discovery_rate", "discovery_change", "transfer_discovery_rate", "transfer_change"):
        assert "own guesses could not be read" in run.json["metrics"][name]["reason"]
    after = LocalModel.load(str(tmp_path / "out" / "model"))
    changed = [
        not old.mlp.up_proj.weight.equal(new.mlp.up_proj.weight)
        for old, new in zip(before.blocks, after.blocks, strict=True)
    ]
    assert changed == [False, True]
    records = (tmp_path / "out" / "records.jsonl").read_text()
    assert (len(records.splitlines()), "opposites" in records) == (4, False)


@pytest.mark.slow
def test_the_demo_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from seatrial.cli import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run(
        [sys.executable, "-c", code, "demo", "confirmation-bias", "--json"], capture_output=True, check=True
    )
    metrics = json.loads(done.stdout)["metrics"]
    assert metrics["discovery_rate"]["value"] <= 0.05
    assert metrics["opposites_gain"]["value"] >= 0.9
