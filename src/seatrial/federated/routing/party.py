"""A client's side of training. Everything that leaves a client is returned by one of these five handlers."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from seatrial.core.errors import InputError, listing, warn
from seatrial.core.wording import count
from seatrial.engines.federation import Client, Message
from seatrial.federated.routing import kmeans, mlp, ridge
from seatrial.federated.routing.embedding import probe
from seatrial.federated.routing.log import (
    SMALLEST_GROUP,
    Log,
)
from seatrial.federated.routing.policy import Predictor, operating_points, spending_of
from seatrial.federated.routing.rounds import Contribution, Trained

_HELD_OUT = 0.15


class Party:
    def __init__(self, name: str, log: Log) -> None:
        if len(log.queries) < SMALLEST_GROUP:
            raise InputError(
                f'The client "{name}" has {count(len(log.queries), "query", "queries")}, and its sums '
                f"would give them away.\nGive it at least {SMALLEST_GROUP}, or leave it out."
            )
        self.name, self.log = name, log
        self.trained: Trained | None = None
        """The federation's router, once the last round has brought it, with budgets for this client's own queries."""
        self.settings: dict[str, Any] = {}

    def client(self) -> Client:
        steps = ("describe", "regions", "sums", "train", "price")
        return Client(self.name, {step: getattr(self, step) for step in steps})

    def describe(self, ask: Message) -> Message:
        centres, sizes = kmeans.local_centres(self.log.vectors, ask["centres"], ask["seed"])
        return {
            "probe": probe(self.log.embedding),
            "models": self.log.models.tolist(),
            "totals": self.log.totals(),
            "centres": centres,
            "sizes": sizes,
        }

    def regions(self, ask: Message) -> Message:
        return {"region_records": kmeans.sums_of(self.log, {"centres": ask["regions"]})["cell_sums"][:, 0]}

    def sums(self, ask: Message) -> Message:
        return (ridge.sums_of if ask["kind"] == "ridge" else kmeans.sums_of)(self.log, ask["arrays"])

    def train(self, ask: Message) -> Message:
        """The loss of the weights sent on held-out queries; and the `parts` asked for, trained further."""
        log, arrays, seeds = self.log, ask["arrays"], [ask["seed"], zlib.crc32(self.name.encode(errors="replace"))]
        model = Predictor("mlp", tuple(ask["models"]), arrays).model_indices(log)[log.model]
        queries = len(log.queries)
        spare = min(round(_HELD_OUT * queries), queries - SMALLEST_GROUP)
        held = (np.random.default_rng(seeds).permutation(queries) < spare)[log.query]
        reply: Message = {"loss": np.array(mlp.total_loss(arrays, log, model, np.flatnonzero(held)), np.float64)}
        if ask["parts"]:
            rows, rng = np.flatnonzero(~held), np.random.default_rng([*seeds, 1 + ask["round"]])
            reply |= mlp.trained(arrays, log, model, rows, ask["parts"], rng)
            reply["counts"] = np.bincount(model[rows], minlength=len(ask["models"])).astype(np.float64)
        return reply

    def price(self, ask: Message) -> Message:
        self.settings = ask["settings"]
        predictor = Predictor(self.settings["kind"], tuple(ask["models"]), ask["arrays"])
        spending = spending_of(predictor, self.log)
        points = operating_points(predictor, spending, len(self.log.queries))
        contributions = tuple(Contribution(*each) for each in ask["contributions"])
        self.trained = Trained(predictor, points, probe(self.log.embedding), contributions)
        return {"spending": spending}


def clients_of(log: Log) -> list[Client]:
    return [Party(name, own).client() for name, own in with_safe_clients(log).by_client().items()]


def with_safe_clients(log: Log) -> Log:
    """Sums of very few queries would give them away, so such clients become one, or else join the next smallest."""
    sizes = np.bincount(np.unique(np.column_stack([log.client, log.query]), axis=0)[:, 0])
    if not (small := sizes < SMALLEST_GROUP).any() or len(sizes) == 1:
        return log
    name = "small clients"
    if not small.all() and len(np.unique(log.query[small[log.client]])) < SMALLEST_GROUP:
        name = log.clients[~small][sizes[~small].argmin()]
    clients, codes = np.unique(np.where(small, name, log.clients), return_inverse=True)
    if joined := sorted(set(log.clients) - set(clients)):
        warn(f"Counted with other clients, since each has under {SMALLEST_GROUP} queries: {listing(joined)}.")
    return replace(log, clients=clients, client=codes[log.client])
