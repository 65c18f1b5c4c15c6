"""`--backend ray`, on real clusters that listen on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import seatrial

TWO_NODES = """
import os, sys
from ray.cluster_utils import Cluster
from seatrial.suite.cluster.connection import private_nodes

with private_nodes():
    cluster = Cluster()
    for name in "ab":
        os.environ["PROBE_NODE"] = name
        cluster.add_node(num_cpus=2, object_store_memory=100_000_000)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
"""
START = "import signal, seatrial.cli as cli; signal.signal(2, signal.default_int_handler); exit(cli.main())"


@pytest.fixture(autouse=True)
def loopback(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a token for this test's own cluster")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture
def address(plugin, loopback, tmp_path_factory):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], cwd=tmp_path_factory.mktemp("nodes"), **pipes) as nodes:
        yield nodes.stdout.readline().strip()


def start(*words):
    command = [sys.executable, "-P", "-c", START, "check", "--backend", "ray", "--json", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def checks_of(runner):
    return {check["id"]: check for check in json.loads(runner.communicate(timeout=900)[0])["checks"]}


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hanging_check():
    wait_until(Path("hanging").exists)
    return psutil.Process(int(Path("hanging").read_text()))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_a_killed_worker_costs_neither_a_check_nor_a_run(suite, address):
    suite(
        slow='fate = "hang"\nvalue = 4',
        use='source = "@slow/number"\nrequire = { score = "== 5" }',
        runs='fate = "spread"',
        refused='fate = "refuse"',
        after='source = "@refused/number"',
    )
    assert address.startswith("127.0.0.1:")
    Path("random.py").write_text("raise SystemExit('a script beside the suite was imported')")
    runner = start("--address", address)
    first_try = hanging_check()
    wait_until(Path("seatrial-report/checks/runs").exists)  # The others do not wait for the first.
    Path("release").touch()
    first_try.parent().kill()
    checks = checks_of(runner)
    assert {name: (check["status"], check["exit_status"]) for name, check in checks.items()} == {
        "slow": ("measured", 0),
        "use": ("passed", 0),
        "runs": ("measured", 0),
        "refused": ("error", 2),
        "after": ("skipped", 1),
    }
    assert list(checks) == ["slow", "use", "runs", "refused", "after"]
    assert checks["runs"]["result"]["warnings"] == ["a run's caution"]
    assert all(Path(mark).exists() for mark in ("run-killed", "node-a", "node-b"))
    assert not is_alive(first_try)
    assert list(Path().rglob(".partial-*")) == []
    assert seatrial.check("seatrial.toml", only="use")["use"].cached


@pytest.mark.slow
def test_a_check_that_cannot_finish_fails_as_it_does_on_one_machine(suite, address):
    suite(lost='fate = "orphan"', late='fate = "hang"\ntimeout = 3', dead='fate = "die"', picky='fate = "picky"')
    checks = checks_of(start("--address", address))
    assert {name: check["exit_status"] for name, check in checks.items()} == {
        "lost": 3,
        "late": 1,
        "dead": 3,
        "picky": 2,
    }
    assert "3 times" in checks["lost"]["error"]
    assert checks["picky"]["error"].startswith("theirs, in a run")


@pytest.mark.slow
def test_a_private_cluster_listens_on_loopback_and_ends_with_an_interrupted_run(suite, monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    suite(first="", second='fate = "hang"\nsource = "@first/number"')
    runner = start()
    hanging_check()
    family = psutil.Process(runner.pid).children(recursive=True)
    hosts, programs = set(), []
    for process in [*family, psutil.Process(runner.pid)]:
        with suppress(psutil.NoSuchProcess):
            programs.append(" ".join(process.cmdline()[:3]))
            hosts |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    runner.send_signal(signal.SIGTERM)
    assert [check["status"] for check in checks_of(runner).values()] == ["measured", "skipped"]
    assert runner.returncode == 130
    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}
    assert not any("dashboard.py" in program for program in programs)  # It asks cloud metadata services.
    wait_until(lambda: not any(map(is_alive, family)))


WITH_RUNS = """
[[check]]
command = "foam"
text = "prepare.py"
learning_rate = [0.003, 0.01]
seeds = 2
steps = 10
layers = 1
width = 16
context = 8
muon = false

[[check]]
command = "shap"
data = "build/train.csv"
target = "diagnosis"
rows = 5
"""


@pytest.mark.slow
def test_a_cluster_gives_the_figures_of_one_machine(example, address):
    (example / "runs.toml").write_text(WITH_RUNS)
    for name in ("runs.toml", "suite.toml"):
        spread = checks_of(start(name, "--address", address, "--no-cache"))
        for check in seatrial.check(name, out="local", cache=False).checks:
            assert (spread[check.id]["status"], spread[check.id]["error"]) == (check.status, None)
            there = {key: each["value"] for key, each in spread[check.id]["result"]["metrics"].items()}
            here = {key: each.value for key, each in check.result.metrics.items() if key != "time_share"}
            assert {key: there[key] for key in here} == pytest.approx(here, abs=1e-5)


def test_a_wrong_address_is_refused_before_ray_waits_for_it(cli, suite):
    suite(only="")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address, cause in [(f"127.0.0.1:{closed.getsockname()[1]}", "nothing answers"), ("ray://x:1", "HOST:PORT")]:
            run = cli("check", "--backend", "ray", "--address", address)
            assert (run.status, cause in run.err) == (2, True)
    assert "--backend ray" in cli("check", "--address", "auto").err
    assert "RAY_USAGE_STATS_ENABLED" not in os.environ
