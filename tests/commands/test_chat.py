import pytest

from seatrial.commands.chat import ChatOptions, JudgeOptions, RequestOptions
from seatrial.commands.options import validated
from seatrial.commands.registry import BUILT_IN
from seatrial.commands.rewards import RewardOptions
from seatrial.core.errors import InputError

ROLES = {
    f"{entry.name}, {role}": (options, role)
    for entry in BUILT_IN
    if issubclass(options := entry.load().options, RequestOptions)
    for role in (name.removesuffix("_base_url") for name in options.model_fields if name.endswith("_base_url"))
}


class Several(ChatOptions, JudgeOptions, RewardOptions):
    pass


@pytest.fixture
def host(endpoint, monkeypatch):
    """Start a server whose reply is the key that it got."""
    monkeypatch.setenv("OPENAI_API_KEY", "usual")
    monkeypatch.setenv("OWN", "own")
    return lambda: endpoint(lambda request: request["headers"]["Authorization"].removeprefix("Bearer "))


def key_sent(options, role):
    return options.endpoint("m", role).reply(["hi"])[0].text


@pytest.mark.parametrize(("options", "role"), ROLES.values(), ids=ROLES)
def test_every_second_endpoint_takes_a_key_of_its_own_and_no_secret_as_an_option(host, options, role):
    given = {f"{role}_base_url": host(), f"{role}_key_variable": "OWN"}
    assert key_sent(options.model_construct(**given), role) == "own"
    for name, secret in zip(given, ("http://me:hunter2@127.0.0.1/v1", "sk-hunter2"), strict=True):
        with pytest.raises(InputError, match=f"{name}: (the address holds|give the name)") as raised:
            validated(options, {name: secret})
        assert "hunter2" not in str(raised.value)


def test_the_models_key_stays_on_its_host(host):
    here, elsewhere = host(), host()
    options = Several(base_url=here, judge_base_url=elsewhere, rubric_base_url=f"{here}/graders")
    assert [key_sent(options, role) for role in ("", "judge", "rubric")] == ["usual", "none", "usual"]


def test_beside_a_local_model_the_usual_key_goes_to_one_host_or_to_none(host):
    two = {"judge_base_url": host(), "rubric_base_url": host()}
    assert [key_sent(Several(**two), role) for role in ("judge", "rubric")] == ["none", "none"]
    assert [key_sent(Several(**two, rubric_key_variable="OWN"), role) for role in ("judge", "rubric")] == [
        "usual",
        "own",
    ]


def test_a_host_that_wants_a_key_is_told_the_option(host, endpoint):
    with pytest.raises(InputError, match="Name its own with --judge-key-variable"):
        key_sent(Several(base_url=host(), judge_base_url=endpoint(lambda _: (401, {}))), "judge")
