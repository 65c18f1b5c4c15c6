"""A client's side of training. Everything that leaves a client is returned by one of these five handlers."""

import zlib
from typing import Any

import numpy as np

from seatrial.core.errors import InputError
from seatrial.core.wording import count
from seatrial.engines.federation import Client, Message
from seatrial.federated.routing import blind, kmeans, mlp, overlap, ridge
from seatrial.federated.routing.centres import SMALLEST_GROUP, local_centres
from seatrial.federated.routing.embedding import probe
from seatrial.federated.routing.log import Log
from seatrial.federated.routing.policy import Predictor, operating_points, spending_of
from seatrial.federated.routing.rounds import Contribution, Trained

_HELD_OUT = 0.15


class Party:
    def __init__(self, name: str, log: Log, embedding: str) -> None:
        if len(log.queries) < SMALLEST_GROUP:
            raise InputError(
                f'The client "{name}" has {count(len(log.queries), "query", "queries")}, and its sums '
                f"would give them away.\nGive it at least {SMALLEST_GROUP}, or leave it out."
            )
        self.name, self.log, self.embedding = name, log, embedding
        self.trained: Trained | None = None
        """The federation's router, once the last round has brought it, with budgets for this client's own queries."""
        self.settings: dict[str, Any] = {}

    def client(self) -> Client:
        steps = ("describe", "regions", "sums", "train", "price")
        return Client(self.name, {step: getattr(self, step) for step in steps})

    def describe(self, ask: Message) -> Message:
        centres, sizes = local_centres(self.log.vectors, ask["centres"], ask["seed"])
        return {
            "probe": probe(self.embedding),
            "models": self.log.models.tolist(),
            "totals": blind.totals_of(self.log),
            "centres": centres,
            "sizes": sizes,
        }

    def regions(self, ask: Message) -> Message:
        return {"region_records": overlap.records_of(self.log, ask["regions"])}

    def sums(self, ask: Message) -> Message:
        return (ridge.sums_of if ask["kind"] == "ridge" else kmeans.sums_of)(self.log, ask["arrays"])

    def train(self, ask: Message) -> Message:
        """The loss of the weights sent on held-out queries; and the `parts` asked for, trained further."""
        log, arrays, seeds = self.log, ask["arrays"], [ask["seed"], zlib.crc32(self.name.encode(errors="replace"))]
        model = Predictor("mlp", tuple(ask["models"]), arrays).places(log)[log.model]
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
        self.trained = Trained(predictor, points, probe(self.embedding), contributions)
        return {"spending": spending}
