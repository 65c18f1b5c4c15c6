"""The two ends: the server, with its parties here or elsewhere, and a party by itself."""

import os

import numpy as np

from seatrial.commands.federation import federation, has_shared_secret, take_part, traffic_metrics
from seatrial.commands.multiview.findings import confidence_metric, present
from seatrial.commands.multiview.inputs import ID_KEY_VARIABLE, read_parties, view_names
from seatrial.commands.multiview.options import MultiviewOptions, PartyOptions
from seatrial.core.errors import InputError, warn
from seatrial.core.result import Result, Table
from seatrial.federated.multiview.server import cluster


def serve(options: MultiviewOptions) -> Result:
    parties = read_parties(options.views, view_names(options.views), options, options.unscaled) if options.views else []
    with federation(options, "multiview", [party.client() for party in parties]) as transport:
        found = cluster(transport, options.clusters, aligned=options.aligned, seed=options.seed)
    return present(found, transport.traffic, options.seed)


def join(options: PartyOptions) -> Result:
    name = options.party or view_names([options.view])[0]
    (party,) = read_parties([options.view], [name], options)
    if options.id_column and has_shared_secret() and not os.environ.get(ID_KEY_VARIABLE):
        raise InputError(
            f"{ID_KEY_VARIABLE} is not set, so the server could test guesses at the ids against their hashes.\n"
            "Set it to a long random secret that all parties share, and that the server does not know."
        )
    traffic = take_part(options, "multiview", party.client())
    outcome, rows = party.outcome, len(party.outcome["labels"])
    if outcome["caution"]:
        warn(outcome["caution"])
    guess = ", but not all are surely aligned with the others'" if outcome["caution"] else ""
    labels = Table.of(view=[name] * rows, row=np.arange(rows), cluster=outcome["labels"], aligned=outcome["aligned"])
    return Result(
        headline=f'The {rows:,} rows of "{name}" fall into {len(np.unique(outcome["labels"]))} clusters{guess}.',
        metrics={"alignment_confidence": confidence_metric(outcome["confidence"]), **traffic_metrics(traffic)},
        tables={"labels": labels.shared()},
    )
