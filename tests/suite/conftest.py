import pytest

from seatrial.commands import registry
from seatrial.suite import cache as cache_module

PLUGIN = """
import os, pickle, signal, time
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from seatrial import InputError
from seatrial.commands import Artifact, Command, Entry, Estimate, HubModel, Metric, Options, Result
from seatrial.commands.options import HoldsSpec
from seatrial.io.specs import Spec
from seatrial.core.errors import warn
from seatrial.core.parallel import parallel_map


class ProbeOptions(Options):
    value: float = 1.0
    reach: float = 0.0
    source: Path | None = None
    model: Annotated[str | None, HubModel] = None
    base_url: str | None = None
    revision: str | None = None
    function: Annotated[str | None, HoldsSpec] = None
    pickled: Path | None = None
    scale: int = 1
    rejected: str | None = None
    tags: list[str] = []
    fate: Literal["finish", "raise", "refuse", "die", "exit", "hang", "touch", "orphan", "spread", "picky"] = "finish"


def independent_run(place, folder, is_picky):
    if is_picky:
        raise InputError("theirs, in a run")
    if place == 0 and not (folder / "run-killed").exists():
        (folder / "run-killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    (folder / f"node-{os.environ.get('PROBE_NODE')}").touch()
    warn("a run's caution")
    return place**2


def run(options):
    print("noise on standard output")
    if options.fate == "raise":
        raise ZeroDivisionError("ours")
    if options.fate == "refuse":
        raise InputError("theirs")
    if options.fate == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if options.fate == "exit":
        raise SystemExit(0)
    if options.fate == "touch":
        options.source.write_text("9")
    if options.fate == "hang" and not Path("release").exists():
        Path("hanging.tmp").write_text(str(os.getpid()))
        Path("hanging.tmp").rename("hanging")
        time.sleep(120)
    if options.fate == "orphan":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(120)
    if options.fate in ("spread", "picky"):
        each = partial(independent_run, folder=Path.cwd(), is_picky=options.fate == "picky")
        assert parallel_map(each, range(8)) == [place**2 for place in range(8)]
    source = options.source / "weights" if options.source and options.source.is_dir() else options.source
    value = float(source.read_text()) + 1 if source else options.value
    if options.function:
        value = Spec.parse(options.function).load_function()()
    if options.pickled:
        value = pickle.loads(options.pickled.read_bytes())
    score = Metric.of(Estimate(value, value - options.reach, value + options.reach, n=100), better="higher")
    return Result(
        headline=f"The score is {value}.",
        metrics={"score": score, "nothing": Metric.undefined("no reply was usable")},
        artifacts={} if options.rejected else {"number": Artifact("number.txt", lambda to: to.write_text(str(value)))},
        rejected=options.rejected,
    )


COMMAND = Command(
    options=ProbeOptions,
    run=run,
    metrics={"score": "The value.", "nothing": "Never defined.", "absent": "Never returned."},
    artifacts={"number": "The value, as a file."},
    comparable_on=("scale",),
    budget="raise `rows`",
)
ENTRY = Entry("probe run", "seatrial_probe:COMMAND", "What does the probe do?")
"""


@pytest.fixture(scope="session")
def plugin_folder(tmp_path_factory):
    """Another package, installed as pip would leave it, with a command that does as it is told."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "seatrial_probe.py").write_text(PLUGIN)
    about = folder / "seatrial_probe-1.0.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: seatrial-probe\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[seatrial.commands]\nprobe = seatrial_probe:ENTRY\n")
    return folder


@pytest.fixture(autouse=True)
def plugin(plugin_folder, monkeypatch):
    monkeypatch.syspath_prepend(plugin_folder)
    monkeypatch.setenv("PYTHONPATH", str(plugin_folder))
    monkeypatch.setattr(cache_module, "hub_commit", lambda model, revision: None)
    registry.entries.cache_clear()
    yield
    registry.entries.cache_clear()


@pytest.fixture
def suite(tmp_path):
    """Write seatrial.toml: each keyword is the id of a probe check, and its text the check's other keys."""

    def write(head="", **checks):
        tables = [f'[[check]]\nid = "{name}"\ncommand = "probe run"\n{keys}' for name, keys in checks.items()]
        (tmp_path / "seatrial.toml").write_text("\n".join([head, *tables]))
        return tmp_path / "seatrial.toml"

    return write
