"""The Flower transport, as users start it. Every server listens on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address
from pathlib import Path

import httpx
import pandas as pd
import pytest

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.datasets import make_machine_views
from seatrial.engines.federation import Client, FederationError
from seatrial.engines.federation.address import SECRET_VARIABLE, Address, own_secret
from seatrial.federated import Federation

PATIENCE = 400
DYING_PARTY = """
import os, signal, sys
from seatrial.engines.federation import Client, flower
from seatrial.engines.federation.address import Address, own_secret
die = lambda _: os.kill(os.getpid(), signal.SIGKILL)
def die_uploading(_):
    flower.wire.push_objects = lambda *_, **__: die(None)
    return {}
client = Client("dies", {"describe": globals()[sys.argv[2]]})
flower.take_part(client, "multiview", Address.parse(sys.argv[1]), secret=own_secret())
"""


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    """Where a federation on one machine keeps its secret."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def start(cli):
    with ExitStack() as stack:

        def run(*words, program=("-m", "seatrial")):
            command = [sys.executable, *program, *map(str, words)]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process

        yield run


def write_views():
    views = {Path(f"{name}.csv"): table for name, table in make_machine_views().items()}
    for path, table in views.items():
        table.to_csv(path, index=False)
    return list(views)


def finish(process):
    errors = process.communicate(timeout=PATIENCE)[1]
    return process.returncode, errors


def write_certificate(name):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    pem = serialization.Encoding.PEM
    Path(f"{name}.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    Path(f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return Path(f"{name}.pem"), Path(f"{name}.key")


def test_listening_beyond_loopback_needs_tls_and_a_secret(cli, monkeypatch, port):
    monkeypatch.setattr(Address, "is_loopback", False)
    monkeypatch.delenv(SECRET_VARIABLE, raising=False)
    server = ["multiview", "--clusters", 4, "--listen", port, "--parties", 2, "--wait", 1]
    certificate, key = write_certificate("server")
    assert "needs encryption and a secret" in cli(*server, "--tls-cert", certificate, "--tls-key", key).err
    monkeypatch.setenv(SECRET_VARIABLE, "agreed")
    assert "needs encryption and a secret" in cli(*server).err


def test_a_taken_port_a_wrong_key_and_an_absent_server_are_explained(cli, port):
    server = ["multiview", "--clusters", 4, "--listen", port, "--parties", 2]
    with socket.create_server(("127.0.0.1", port)):
        assert "already in use" in cli(*server).err
    mismatched = ["--tls-cert", write_certificate("one")[0], "--tls-key", write_certificate("other")[1]]
    assert "not a certificate and its key" in cli(*server, *mismatched).err
    run = cli("multiview", "join", write_views()[2], "--id", "serial", "--server", port, "--wait", 0.1)
    assert run.status == 2
    assert "Start the server with --listen" in run.err


def test_one_users_processes_agree_on_a_secret_that_nobody_else_can_read(cli, monkeypatch, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(lambda _: own_secret(), range(8)))
    (file,) = Path(os.environ["XDG_CACHE_HOME"], "seatrial").glob("*")
    assert (len(secret), file.stat().st_mode & 0o077) == (64, 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    assert own_secret() != secret


def test_a_party_sends_no_guessable_ids_to_another_owners_server(cli, monkeypatch, port):
    monkeypatch.setenv(SECRET_VARIABLE, "agreed")
    monkeypatch.delenv("SEATRIAL_ID_KEY", raising=False)
    run = cli("multiview", "join", write_views()[0], "--id", "serial", "--server", port, "--wait", 0.1)
    assert (run.status, "SEATRIAL_ID_KEY is not set" in run.err) == (2, True)


def test_a_party_answers_no_server_that_lacks_the_secret():
    from seatrial.engines.federation import flower
    from seatrial.engines.federation.flower.access import PROOF

    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(200)
            self.send_header(PROOF, self.headers[PROOF])
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(FederationError, match="secret is not"):
            flower.take_part(Client("a", {}), "echo", Address("127.0.0.1", server.server_port), secret="agreed")


@pytest.mark.slow
def test_without_the_secret_nothing_is_served_and_a_party_cannot_control_the_run(cli, port):
    from seatrial.engines.federation import flower
    from seatrial.engines.federation.flower.access import NODE_KEY, PROOF, proof

    address, statuses = Address.parse(str(port)), []
    closed = ["/v1/control/list-runs", "/v1/control/stop-run", "/v1/control/start-run", "/v1/runtime/acquire-task"]

    def arrive():
        with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=PATIENCE) as http:
            for secret, paths in (("agreed", closed), ("guess", [*closed, "/v1/fleet/register-node", "/docs"])):
                for headers in ({}, {NODE_KEY: "a", PROOF: proof(secret, "party", "a")}):
                    headers["content-type"] = "application/protobuf"
                    statuses.extend(http.post(path, headers=headers).status_code for path in paths)
        pool.submit(flower.take_part, Client("a", {"echo": lambda ask: ask}), "echo", address, secret="agreed")

    with (
        ThreadPoolExecutor(1) as pool,
        flower.listen(Federation(listen=str(port), parties=1), "echo", "agreed", on_ready=arrive) as transport,
    ):
        assert transport.broadcast("echo", {"n": 1}) == {"a": {"n": 1}}
    assert statuses == [401] * 20


def test_telemetry_is_off():
    from seatrial.engines.federation import flower  # noqa: F401

    assert sys.modules["flwr.supercore.telemetry"].FLWR_TELEMETRY_ENABLED == "0"
    assert os.environ["FLWR_DISABLE_UPDATE_CHECK"] == "1"


def test_the_superlink_takes_no_setting_meant_for_another_flower(monkeypatch, tmp_path):
    from seatrial.engines.federation.flower.link import _environment

    monkeypatch.setenv("FLWR_DATABASE", "state.db")
    found = _environment(tmp_path)
    assert ("FLWR_DATABASE" in found, found["PATH"]) == (False, os.environ["PATH"])


@pytest.mark.slow
def test_a_server_and_two_parties_over_tls_give_the_result_of_one_process(cli, start, port, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "agreed")
    monkeypatch.setenv("SEATRIAL_ID_KEY", "between the parties")
    views, (certificate, key) = write_views()[:2], write_certificate("server")
    own = ["--id", "serial", "--server", port, "--tls-ca", certificate, "--quiet"]
    parties = [start("multiview", "join", view, *own, "--out", view.stem) for view in views]
    tls = ["--tls-cert", certificate, "--tls-key", key]
    apart = cli("multiview", "--clusters", 6, "--listen", port, "--parties", 2, *tls, "--json").json
    for status, errors in map(finish, parties):
        assert status == 0, errors
    together = cli("multiview", *views, "--clusters", 6, "--id", "serial", "--json").json
    assert (apart["metrics"], apart["tables"]) == (together["metrics"], together["tables"])
    received = pd.concat(pd.read_csv(f"{name}/labels.csv") for name in ("acoustic", "vibration"))
    assert received.to_numpy().tolist() == together["tables"]["labels"]["rows"]
    sent = [json.loads(Path(view.stem, "result.json").read_text())["metrics"]["bytes_up"]["value"] for view in views]
    assert sum(sent) == together["metrics"]["bytes_up"]["value"]


@pytest.mark.slow
@pytest.mark.parametrize("death", ["die", "die_uploading"])
def test_a_party_that_is_killed_leaves_the_result_of_the_others(cli, start, port, death):
    views = write_views()[:2]
    parties = [start("multiview", "join", view, "--id", "serial", "--server", port, "--quiet") for view in views]
    dying = start(port, death, program=("-c", DYING_PARTY))
    server = ["--listen", port, "--parties", 3, "--round-timeout", 86_400]  # So it is the death that is noticed.
    apart = cli("multiview", "--clusters", 6, *server, "--allow-lost-parties", "--json").json
    assert [finish(party)[0] for party in (*parties, dying)] == [0, 0, -signal.SIGKILL]
    assert any('"dies" was lost' in warning and "process ended" in warning for warning in apart["warnings"])
    assert apart["tables"] == cli("multiview", *views, "--clusters", 6, "--id", "serial", "--json").json["tables"]


@pytest.mark.slow
def test_a_killed_server_takes_its_superlink_along_and_the_party_gives_up(start, port):
    from seatrial.engines.federation import flower

    server = start("multiview", "--clusters", 6, "--listen", port, "--parties", 2)
    other = Client("b", {"describe": lambda _: server.kill() or time.sleep(2) or {}})
    with ThreadPoolExecutor() as pool:
        address = Address.parse(str(port))
        for party in [
            pool.submit(flower.take_part, client, "multiview", address, secret=own_secret(), wait=PATIENCE)
            for client in (Client("a", {"describe": lambda _: {}}), other)
        ]:
            with pytest.raises(FederationError, match="went away"):
                party.result(PATIENCE)
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.slow
def test_strangers_are_turned_away_and_slow_or_failing_parties_are_dropped(cli, port):
    from seatrial.engines.federation import flower

    def fail(_):
        raise InputError("row 3 holds 52,300")

    address, pair = Address.parse(str(port)), write_certificate("server")
    handlers = {"good": lambda ask: ask, "slow": lambda ask: time.sleep(12) or ask, "failing": fail}
    parties, refusals = {}, []

    def join(name, method="echo", secret="agreed", authority=pair[0]):
        client = Client(name, {"echo": handlers.get(name)})
        return flower.take_part(client, method, address, authority=authority, secret=secret, wait=PATIENCE)

    def arrive():
        for settings in (
            {"secret": "guess"},
            {"method": "other"},
            {"authority": write_certificate("other")[0]},
            {"authority": None},
        ):
            with pytest.raises(FederationError) as refusal:
                join("stranger", **settings)
            refusals.append(str(refusal.value))
        parties.update({name: pool.submit(join, name) for name in handlers})

    with ThreadPoolExecutor(4) as pool:
        pool.submit(arrive)
        limits = {"wait": 120, "round_timeout": 8, "allow_lost_parties": True}
        federation = Federation(listen=str(port), parties=3, tls_cert=pair[0], tls_key=pair[1], **limits)
        server = flower.listen(federation, "echo", "agreed")
        with pytest.warns(SeatrialWarning), server as transport:
            assert transport.broadcast("echo", {"n": 1}) == {"good": {"n": 1}}
    assert transport.failures == {
        "failing": "it met an error, which its own output shows",
        "slow": "it gave no answer in 8 s",
    }
    for refusal, reason in zip(refusals, ["secret is not", "it runs other", "`tls_ca`", "TLS or neither"], strict=True):
        assert reason in refusal
    assert parties["good"].result().bytes_up == transport.traffic.uploaded["good"]
    assert "52,300" in str(parties["failing"].exception())
    assert isinstance(parties["slow"].exception(), FederationError)


@pytest.mark.slow
def test_a_rehearsal_gives_the_result_and_the_errors_of_one_process(cli):
    words = ["multiview", *write_views(), "--clusters", 6, "--id", "serial", "--json"]
    assert cli(*words, "--flower").json["tables"] == cli(*words).json["tables"]
    pd.read_csv("oil.csv").head(30).to_csv("oil.csv", index=False)
    assert "oil.csv: 6 clusters need at least 48 rows" in cli(*words, "--flower").err


@pytest.mark.slow
def test_a_server_that_nobody_joins_stops(cli, port):
    run = cli("multiview", "--clusters", 6, "--listen", port, "--parties", 2, "--wait", 1)
    assert run.status == 2
    assert "0 of 2 parties joined in 1 s" in run.err
