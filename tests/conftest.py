import html
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from seatrial.cli import main

ROOT = Path(__file__).parent.parent
# TRL reports to the hub when a trainer is built, and some tests build their own.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# ONNX Runtime reports to its maker once it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Some tests move XDG_CACHE_HOME, and must not download the judge's encoder again.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="what the `device` fixture gives, such as cuda")
    parser.addoption("--size", default="tiny", choices=["tiny", "8b"], help="of the random model in tests/gpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: takes the `device` fixture; run on CUDA by `make test-gpu`")
    if (name := config.getoption("device")) == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported, which torch may do at any time.
    else:
        from seatrial.core.errors import InputError
        from seatrial.engines.devices import choose_device

        try:
            choose_device(name)
        except InputError as error:
            raise pytest.UsageError(
                f'torch finds no device "{name}" on this machine, so nothing was tested.'
            ) from error


@pytest.hookimpl(tryfirst=True)  # Before -m chooses among the tests.
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in getattr(item, "fixturenames", ()):
            item.add_marker("gpu")


@pytest.fixture(scope="session")
def device(request):
    """A `torch.device`: the CPU, and CUDA under `make test-gpu`, which runs every test that takes this fixture."""
    import torch

    return torch.device(request.config.getoption("device"))


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        assert self.out, self.err
        return json.loads(self.out, parse_constant=refuse)

    def value(self, metric):
        return self.json["metrics"][metric]["value"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run `seatrial` in this process, in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def torchrun():
    """Run a script, or with "-m" a module, in two processes that meet on loopback. Returns their standard output."""

    def run(*words, status=0):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", *launch, *map(str, words)]
        done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def prepared_example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "tabular-model"
    leftovers = shutil.ignore_patterns("build", ".seatrial-cache", "seatrial-report")
    shutil.copytree(ROOT / "examples" / "tabular-model", folder, ignore=leftovers)
    runpy.run_path(str(folder / "prepare.py"), run_name="__main__")
    return folder


@pytest.fixture
def example(prepared_example, tmp_path):
    """The working folder, holding a copy of the tabular example with its `build/` made."""
    shutil.copytree(prepared_example, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """A folder with `model`, a tiny assistant that keeps the stand-in policy, and `policy.jsonl`. Read-only."""
    from seatrial.datasets.stand_in import make_policy_records, make_stand_in_assistant
    from seatrial.engines.pretrained import save_language_model
    from seatrial.io.records import write_records

    folder, taught = tmp_path_factory.mktemp("stand-in"), make_stand_in_assistant()
    save_language_model(taught.model, taught.tokenizer, folder / "model")
    write_records(folder / "policy.jsonl", make_policy_records())
    return folder


@pytest.fixture
def assistant(stand_in):
    """A fresh copy of that assistant, as a `LocalModel`."""
    from seatrial.engines.local import LocalModel

    return LocalModel.load(str(stand_in / "model"), device="cpu", batch_size=256)


@pytest.fixture
def endpoint(start_endpoint, monkeypatch, tmp_path):
    """`start_endpoint`, with no key and an empty cache of replies."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    return start_endpoint


@pytest.fixture(scope="module")
def start_endpoint():
    """Start an OpenAI-compatible server on loopback, and get its address.

    `answer(request)` gets the request's JSON and its "headers". It returns the reply's text, `None` for a null reply,
    or `(status, body)`.
    """
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                said = answer(request | {"headers": self.headers})
                choice = {"index": 0, "message": {"role": "assistant", "content": said}, "finish_reason": "stop"}
                status, body = said if isinstance(said, tuple) else (200, {"choices": [choice]})
                data = body if isinstance(body, bytes) else json.dumps(body).encode()
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(data)))
                    self.send_header("Retry-After-Ms", "1")
                    self.end_headers()
                    self.wfile.write(data)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        servers.append(server := Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}/v1"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def displayed():
    """Checks that a method's return value shows itself in a notebook, and gives its report."""
    from matplotlib.figure import Figure

    def display(value):
        result, page = value.report(), html.unescape(value._repr_html_())
        assert result.headline in page
        assert len(repr(value)) < 400
        assert result.metrics
        assert all(part.about for part in [*result.metrics.values(), *result.tables.values()])
        assert all(table.to_frame().shape == (len(table.rows), len(table.columns)) for table in result.tables.values())
        assert page.count("<figure>") == len(result.figures)
        for figure in result.figures:
            figure.plot(Figure().add_subplot())
        assert not re.findall(r"(?<![\w-])--[a-z].*", result.model_dump_json(exclude={"transcripts"}))
        return result

    return display
