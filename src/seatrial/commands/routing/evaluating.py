"""`routing evaluate`: a stored router on a new log."""

from contextlib import suppress

import numpy as np

from seatrial.commands.routing.findings import Findings, present
from seatrial.commands.routing.inputs import read_router, require_same_vectors, router_file
from seatrial.commands.routing.options import EvaluateOptions
from seatrial.commands.routing.trained_queries import fingerprints, read_fingerprints
from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.result import Result
from seatrial.core.wording import count
from seatrial.federated.routing import measure_frontier
from seatrial.federated.routing.log import as_log
from seatrial.federated.routing.router import warn_of_overlap
from seatrial.io.digest import digest
from seatrial.io.results import RESULT_FILE, load
from seatrial.io.routing_logs import read_routing_logs


def run(options: EvaluateOptions) -> Result:
    router = read_router(options.router, options.encoder)
    require_same_vectors(router, options)
    log = as_log(read_routing_logs([options.log], options.table_format(), vectors=options.vectors), router.embedding)
    seen = np.isin(fingerprints(log, router.embedding), read_fingerprints(options.router))
    if seen.mean() > 0.5 or _was_trained_on(options):
        raise InputError(
            f"The router was trained on all or most of {shown(options.log)}, so figures from it would flatter it.\n"
            "Give a log of other queries, or read what `routing train` measured on those that it held out."
        )
    if seen.any():
        warn(f"Left out, since the router was trained on them: {count(int(seen.sum()), 'query', 'queries')}.")
        log = log.where(~seen[log.query])
    warn_of_overlap(router)
    try:
        frontier = measure_frontier(router, log, budget=options.budget, seed=options.seed)
    except InputError as error:
        raise InputError(str(error).replace("The test log", shown(options.log), 1)) from None
    return present(Findings(router, options.budget, frontier))


def _was_trained_on(options: EvaluateOptions) -> bool:
    """The result beside a router names its input files, also where there are no fingerprints."""
    with suppress(InputError):
        trained = load(router_file(options.router).with_name(RESULT_FILE))
        if isinstance(trained, Result) and trained.command in ("routing train", "routing join"):
            logs = {each.sha256 for key, each in trained.provenance.inputs.items() if key.startswith("log")}
            return digest(options.log) in logs - {None}
    return False
