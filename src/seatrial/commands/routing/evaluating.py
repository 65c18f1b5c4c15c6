"""`routing evaluate`: a stored router on a new log."""

from contextlib import suppress

from seatrial.commands.routing.findings import Findings, present
from seatrial.commands.routing.inputs import read_router, require_same_vectors, router_file
from seatrial.commands.routing.options import EvaluateOptions
from seatrial.core.errors import InputError
from seatrial.core.files import shown
from seatrial.core.result import Result
from seatrial.federated.routing import measure_frontier
from seatrial.federated.routing.router import warn_of_overlap
from seatrial.io.digest import digest
from seatrial.io.results import RESULT_FILE, load
from seatrial.io.routing_logs import read_routing_logs


def run(options: EvaluateOptions) -> Result:
    router = read_router(options.router, options.encoder)
    require_same_vectors(router, options)
    log = read_routing_logs([options.log], options.table_format(), vectors=options.vectors)
    if _was_trained_on(options):
        raise InputError(
            f"The router was trained on {shown(options.log)}, so figures from it would flatter it.\n"
            "Give a log of other queries, or read what `routing train` measured on those that it held out."
        )
    warn_of_overlap(router)
    try:
        frontier = measure_frontier(router, log, budget=options.budget, seed=options.seed)
    except InputError as error:
        raise InputError(str(error).replace("The test log", shown(options.log), 1)) from None
    return present(Findings(router, options.budget, frontier))


def _was_trained_on(options: EvaluateOptions) -> bool:
    """A router holds no trace of its queries, but the result beside it names its input files."""
    with suppress(InputError):
        trained = load(router_file(options.router).with_name(RESULT_FILE))
        if isinstance(trained, Result) and trained.command in ("routing train", "routing join"):
            logs = {each.sha256 for key, each in trained.provenance.inputs.items() if key.startswith("log")}
            return digest(options.log) in logs - {None}
    return False
