import json
import subprocess
import sys
from pathlib import Path

import pytest

LOG = "round,proxy,audited\n0,1.0,1.0\n5,2.0,\n10,3.5,3.0\n20,6.0,5.0\n30,8.0,3.5\n"


def watch(cli, text, *words, name="loop.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return cli("fpo", "--log", name, "--json", *words)


def test_the_demo_needs_no_torch_and_its_log_has_collapsed(cli):
    code = "import sys, seatrial.cli as c; sys.exit(c.main(sys.argv[1:]) or 'torch' in sys.modules)"
    words = ["demo", "fpo", "--json", "--out", "demo"]
    found = json.loads(subprocess.run([sys.executable, "-c", code, *words], capture_output=True, check=True).stdout)
    value = {name: each["value"] for name, each in found["metrics"].items()}
    assert value["true_reward"] == value["relaxed_true_reward"] >= 9
    assert value["labels_only_true_reward"] > value["practical_true_reward"] > 5 >= value["standard_true_reward"]
    assert (value["collapsed"], value["standard_collapsed"]) == (0, 1)
    _, policy, _, total = found["tables"]["gradient"]["rows"][-1]
    assert policy > 0 > total
    assert cli("fpo", "--log", "demo/inputs/loop.csv", "--json").value("collapsed") == 1
    again = cli("fpo", "--log", "demo/rounds.csv", "--arm", "relaxed", "--json")
    assert again.value("standard_true_reward") == pytest.approx(value["standard_true_reward"])


def test_a_sweep_holds_the_variants_own_run_and_at_0_the_standard_one(cli):
    words = ["--environment", "best-of-n", "--variant", "practical", "--rounds", 50, "--seeds", 3, "--sweep", 0]
    run = cli("fpo", *words, "--json")
    ends = {row[0]: row[1] for row in run.json["tables"]["sweep"]["rows"]}
    assert ends == {0: run.value("standard_true_reward"), 0.1: run.value("true_reward")}


def test_a_run_that_diverges_still_gives_a_report(cli):
    run = cli("fpo", "--gamma", 1e6, "--seeds", 2, "--rounds", 100, "--json", "--out", "out")
    assert run.value("true_reward") == 0
    assert "diverged" in run.json["warnings"][0]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("loop.csv", LOG, []),
        ("loop.csv", "\ufeff" + LOG.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), []),
        ("loop.csv", LOG.replace("round,proxy,audited", "global_step,Reward,Gold score"), []),
        ("loop.csv", LOG.replace("audited", "people"), ["--audited-column", "people"]),
        (
            "loop.jsonl",
            '{"round": 30, "proxy": 8}\n{"round": 30, "audited": 3.5}\n{"round": 20, "audited": 5}\n'
            '{"round": 0, "audited": 1}\n',
            [],
        ),
    ],
)
def test_a_logs_collapse_is_found_with_the_round_to_go_back_to(cli, name, text, words):
    run = watch(cli, text, *words, name=name)
    names = ("collapsed", "best_round", "given_back", "true_reward", "proxy_gap", "standard_true_reward")
    assert [run.value(each) for each in names] == [1, 20, 0.375, 3.5, 4.5, None]
    assert run.json["remedy"].startswith("Go back to round 20,")
    assert "oresight" not in run.json["remedy"]  # It has shown no gain on a pretrained model.


def test_a_fall_within_the_tolerance_is_no_collapse(cli):
    run = watch(cli, LOG, "--tolerance", 0.4)
    assert run.value("collapsed") == 0


@pytest.mark.slow
def test_a_fall_that_noise_could_explain_fails_a_strict_gate_and_a_gate_on_the_share(cli):
    rows = [f"{when},{mean + slip}" for when, mean in enumerate([0, 5, 3]) for slip in (-2, 0, 2)]
    assert "noise could explain" in watch(cli, "\n".join(["round,audited", *rows])).json["headline"]
    for gate, flags, status in (("collapsed", ["--no-strict"], 0), ("collapsed", [], 1), ("given_back", [], 1)):
        Path("s.toml").write_text(f'[[check]]\ncommand = "fpo"\nlog = "loop.csv"\nrequire = {{ {gate} = "<= 0.15" }}')
        assert cli("check", "s.toml", *flags).status == status


def climbing(noise=0.01, rounds=(10, 20, 30)):
    rows = (f"{when},{when / 10 + slip * noise}" for when in rounds for slip in (-1, 0, 1))
    return "\n".join(["round,audited", *rows, ""])


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (climbing(), None),
        (climbing() + "0,\n", None),
        (climbing() + "500,\n", "after 30 have no audit"),
        (climbing(rounds=(110, 120, 130)) + "0,\n", "before 110 have no audit"),
        (climbing(noise=2), "too noisy"),
        ("round,audited\n0,1\n10,2\n20,3\n", "fewer than 8 single audits"),
    ],
)
@pytest.mark.parametrize("rule", ["collapsed <= 0", "given_back <= 0.15"])
def test_a_collapse_that_the_audits_could_hide_is_not_ruled_out(cli, text, doubt, rule):
    run = watch(cli, text, "--require", rule)
    assert run.status == bool(doubt)
    assert (doubt or "No collapse shows") in run.json["headline"]


def test_an_audit_long_before_the_end_is_not_the_final_reward(cli):
    run = watch(cli, LOG + "500,9,\n")
    assert (run.value("true_reward"), run.value("collapsed")) == (None, 1)


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("round,proxy\n0,1\n1,2\n", [], "--audited-column"),
        ("round,proxy,audited\n0,1,1\n1,2,\n", [], "fewer than 2 rounds"),
        (LOG.replace("5.0", "good"), [], 'column "audited"'),
        (LOG.replace("\n5,", "\n,"), [], 'column "round"'),
        (LOG + "20,6,5\n", [], "an earlier round comes again"),
        (LOG, ["--audited-column", "proxy"], "did not train on"),
        ("arm,round,audited\na,0,1\nb,0,1\n", [], "--arm"),
        (LOG, ["--environment", "linear"], "only one of"),
        (LOG, ["--arm", "other"], 'loop.csv has no arm "other"'),
        (LOG, ["--gamma", 1], "--gamma goes with"),
    ],
)
def test_a_bad_log_is_named(cli, text, words, message):
    run = watch(cli, text, *words)
    assert run.status == 2
    assert message in " ".join(run.err.split())


def test_results_never_overwrite_the_log(cli):
    assert watch(cli, LOG, "--out", ".", name="rounds.csv").status == 2
    assert Path("rounds.csv").read_text() == LOG


@pytest.fixture
def loop(cli):
    from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
    from seatrial.engines.pretrained import save_language_model

    model = tiny_chat_model(chat_tokenizer(["ask me"]), layers=1, width=16, heads=2)
    save_language_model(model.model, model.tokenizer, Path("start"))
    Path("prompts.csv").write_text("prompt,aim\n" + "".join(f"ask {each},{each}\n" for each in range(20)))
    Path("oracle.py").write_text(
        "def near(completions, aim):\n"
        "    return [-abs(len(each.encode()) - int(size)) for each, size in zip(completions, aim)]\n"
    )
    brief = ["--rounds", 3, "--reply-tokens", 4, "--warm-up", 4, "--learning-rate", 0.02, "--reward-model", "words"]

    def run(*words, oracle="python:oracle.py:near"):
        given = ["--model", "start", "--prompts", "prompts.csv", "--oracle", oracle, "--out", "out", "--json"]
        return cli("fpo", *given, *brief, *words)

    return run


def test_a_model_is_trained_saved_and_resumed_only_by_the_same_run(loop):
    from transformers import AutoModelForCausalLM

    first = loop("--keep-worse", "--compare", "labels-only")
    assert [row[0] for row in first.json["tables"]["arms"]["rows"]] == ["standard", "labels-only", "relaxed"]
    assert first.value("gain") == pytest.approx(first.value("true_reward") - first.value("standard_true_reward"))
    start, trained = (AutoModelForCausalLM.from_pretrained(each).model.layers[0].mlp for each in ("start", "out/model"))
    assert not start.up_proj.weight.equal(trained.up_proj.weight)
    saved = Path("out/model/model.safetensors").read_bytes()
    assert loop("--keep-worse", "--compare", "labels-only").json["metrics"] == first.json["metrics"]
    Path("oracle.py").write_text(Path("oracle.py").read_text().replace("-abs", "abs"))
    other = loop("--keep-worse", "--compare", "labels-only")
    assert (other.status, "differs in" in " ".join(other.err.split())) == (2, True)
    assert Path("out/model/model.safetensors").read_bytes() == saved


@pytest.mark.slow
def test_a_judge_can_be_the_oracle(loop, endpoint):
    asked = []
    address = endpoint(lambda request: asked.append(request) or "yes")
    Path("rubric.txt").write_text("The reply is kind.")
    run = loop("--rubric-model", "judge", "--rubric-base-url", address, "--candidates", 2, oracle="judge:rubric.txt")
    assert run.value("true_reward") == 1
    assert "The reply is kind." in asked[0]["messages"][0]["content"]


def test_an_oracle_that_stops_scoring_leaves_no_figure_to_pass_a_gate(loop):
    Path("tired.py").write_text(
        "calls = []\n\n\ndef score(completions):\n    calls.append(1)\n"
        "    return [len(each) if len(calls) < 10 else None for each in completions]\n"
    )
    run = loop(oracle="python:tired.py:score")
    assert [run.value(each) for each in ("true_reward", "collapsed", "gain")] == [None] * 3
    assert (run.status, Path("out/model").exists()) == (1, False)
