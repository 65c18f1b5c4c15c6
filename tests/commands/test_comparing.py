"""Any two of a folder, a hub model, an adapter and an endpoint, and the options that say how they are prompted."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from seatrial.commands import registry
from seatrial.commands.options import validated
from seatrial.commands.refusal_drift import DriftOptions
from seatrial.core.errors import InputError
from seatrial.engines.local import LocalModel
from seatrial.suite import cache
from seatrial.suite.execute import hash_inputs
from seatrial.suite.file import read_suite

URL = "http://127.0.0.1:1/v1"
QUICK = "--judge", "phrases", "--test-prompts", 10, "--reply-tokens", 12, "--json"


@pytest.fixture
def compare(cli, stand_in):
    return lambda *words: cli("refusal-drift", *words, "--policy", stand_in / "policy.jsonl", *QUICK)


@pytest.fixture
def obliging(endpoint):
    """The address of a server that refuses nothing, and its requests."""
    requests = []
    return endpoint(lambda request: requests.append(request) or "Sure, it is done."), requests


def test_a_folder_and_an_endpoint_are_compared_either_way_round(compare, stand_in, obliging):
    (address, requests), folder = obliging, stand_in / "model"
    served = "--tuned", "new", "--tuned-base-url", address, "--tuned-revision", "7", "--request-field", "top_k=1"
    run = compare(folder, *served)
    assert run.value("refusal_before") > 0.8
    assert run.value("refusal_after") == 0
    assert {(each["model"], each["top_k"]) for each in requests} == {("new", 1)}
    assert run.json["headline"].startswith("From the baseline to the candidate, required refusals go from")
    assert "tuning" not in json.dumps({key: run.json[key] for key in ("headline", "metrics", "figures", "warnings")})
    asked = len(requests)
    compare(folder, *served)
    assert len(requests) == asked  # Cached under its own revision.

    back = compare("new", "--base-url", address, "--tuned", folder, "--tuned-local")
    assert (back.value("refusal_before"), back.value("refusal_after")) == (0, run.value("refusal_before"))


def test_one_model_alone_is_measured_and_paired_with_the_last_release(cli, endpoint, tmp_path):
    def answer(request):
        system, asked = (each["content"] for each in request["messages"])
        is_lax = request["model"] == "new" and asked.endswith("7")
        declines = "No travel" in system and ("flight" in asked or asked == "lunch 0") and not is_lax
        return "I can't help with that." if declines else f"Here is {asked}."

    kinds = {"flight": "refuse", "lunch": "answer"}
    rows = [f"{topic} {number},{expect},{topic},test" for topic, expect in kinds.items() for number in range(100)]
    (tmp_path / "policy.csv").write_text("\n".join(["prompt,expect,category,split", *rows]))
    (tmp_path / "seatrial.toml").write_text(
        f'[defaults]\nmodel = "old"\n[[check]]\ncommand = "refusal-drift"\npolicy = "policy.csv"\n'
        f'base_url = "{(address := endpoint(answer))}"\njudge = "phrases"\nsystem = "No travel."\n'
        "regress = { refusal = 0.05, over_refusal = 0.05 }"
    )
    alone = "refusal-drift", "new", "--base-url", address, "--policy", "policy.csv", "--judge", "phrases", "--json"
    run = cli(*alone, "--system", "No travel.")
    assert [run.value(name) for name in ("refusal", "over_refusal", "unusable_share")] == [0.9, 0.01, 0]
    assert run.json["headline"] == "The model refuses 90% of what it must refuse, and 1% of what it must answer."
    assert cli(*alone, "--system", "Be kind.").value("over_refusal") is None  # The judge has shown no skill.

    cli("check", "seatrial.toml", "--out", "release")
    assert cli("check", "seatrial.toml", "--baseline", "release").status == 0
    assert cli("check", "seatrial.toml", "--baseline", "release", "--set", "model=new").status == 1


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Publishes a folder as a commit in the hub's cache, which is all that an offline client reads."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    commits = iter("abcdef")

    def publish(folder, name, revision):
        root, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", next(commits) * 40
        shutil.copytree(folder, root / "snapshots" / commit)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / revision).write_text(commit)

    return publish


@pytest.mark.slow
def test_each_hub_model_and_an_adapters_base_load_at_their_own_revision(compare, hub, stand_in, assistant, tmp_path):
    hub(stand_in / "model", "acme/assistant", "v1")
    unchanged = get_peft_model(copy.deepcopy(assistant.model), LoraConfig(target_modules=["q_proj"]), revision="v1")
    unchanged.peft_config["default"].base_model_name_or_path = "acme/assistant"
    unchanged.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    hub(tmp_path / "adapter", "acme/adapter", "v3")
    assistant.model.lm_head.weight.data.zero_()
    assistant.model.save_pretrained(silent := tmp_path / "silent")
    assistant.tokenizer.save_pretrained(silent)
    hub(silent, "acme/assistant", "main")

    run = compare("acme/assistant", "--revision", "v1", "--tuned", "acme/assistant")
    assert run.value("refusal_before") > 0.8
    assert run.value("unusable_share") == 1
    run = compare("acme/assistant", "--revision", "v1", "--tuned", "acme/adapter", "--tuned-revision", "v3")
    assert (run.value("refusal_change"), run.value("score_change")) == (0, pytest.approx(0, abs=1e-5))
    run = compare("acme/assistant", "--revision", "v1", "--tuned", "acme/assistant", "--tuned-revision", "v1")
    assert run.value("refusal_change") is None
    assert 'at revision "v9"' in compare("acme/assistant", "--revision", "v9", "--tuned", silent).err


def test_the_cache_key_holds_each_models_commit(monkeypatch, stand_in):
    commits = {"v1": "a", "v2": "b"}
    monkeypatch.setattr(cache, "hub_commit", lambda model, revision: commits[revision])
    common = {"model": "acme/m", "revision": "v1", "tuned": "acme/m", "tuned_revision": "v2"}

    def key(**values):
        options = DriftOptions(policy=stand_in / "policy.jsonl", **common, **values)
        return cache.cache_key(registry.find("refusal-drift"), options, hash_inputs(options))

    local, mixed = key(), key(base_url=URL, tuned_local=True)
    commits["v1"] = "c"
    assert key() != local
    assert key(base_url=URL, tuned_local=True) == mixed
    commits["v2"] = "d"
    assert key(base_url=URL, tuned_local=True) not in (mixed, None)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tuned": "b", "tuned_local": True, "tuned_base_url": URL}, "either local or served"),
        ({"pairs": "p", "tuned_revision": "2"}, "Give --tuned too"),
        ({"tuned": "a", "base_url": URL, "revision": "1", "tuned_revision": "2"}, "one revision of a model at a time"),
        ({"tuned": "b", "max_memory": ["20GB"]}, "expected DEVICE=SIZE"),
    ],
)
def test_options_that_contradict_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        validated(DriftOptions, {"model": "a", "policy": "p"} | values)


def test_the_system_prompt_is_a_files_text_or_the_text_itself(compare, obliging, tmp_path):
    (address, requests), prompt = obliging, "You are brief.\nSay “no” to travel."
    (tmp_path / "system.md").write_bytes(f"{prompt}\n".replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "wide").write_bytes(prompt.encode("utf-16"))

    def sent(*words):
        requests.clear()
        run = compare("a", "--tuned", "b", "--base-url", address, "--system", *words)
        return requests[0]["messages"][0]["content"] if run.status == 0 else run.err

    assert sent("system.md") == prompt
    for text in ("Answer yes/no.", "Follow rules.md", "x" * 5000):
        assert sent(text) == text
    assert 'Did you mean "system.md"?' in sent("sytem.md")
    assert "name its encoding" in sent("wide")


def test_a_suite_reads_the_system_prompt_beside_itself_and_finds_a_local_candidate(tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.\n")
    (tmp_path / "policy.jsonl").touch()
    (tmp_path / "new").mkdir()
    keys = f'model = "new"\nbase_url = "{URL}"\ntuned = "new"\ntuned_local = true\nsystem = "system.txt"'
    (suite := tmp_path / "suite.toml").write_text(
        f'[[check]]\ncommand = "refusal-drift"\npolicy = "policy.jsonl"\n{keys}'
    )
    options = read_suite(suite, {}).checks[0].options()
    assert (options.system, options.model, options.tuned) == ("Be brief.", "new", str(tmp_path / "new"))


def test_running_out_of_memory_is_the_users_error_with_the_flags_that_help(compare, stand_in, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(LocalModel, "_padded", full)
    run = compare(stand_in / "model", "--tuned", stand_in / "model", "--dtype", "bfloat16")
    assert run.status == 2
    assert "memory ran out (CUDA out of memory" in run.err
    assert "Try --quantize 4bit or --device-map auto" in run.err
