"""`seatrial routing`: learn which model should answer a query, measure that, and serve it."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.federation import FederationOptions, JoinOptions
from seatrial.commands.options import HubModel, Options, Positional, TableOptions
from seatrial.core.addresses import require_plain_url
from seatrial.core.arguments import named_as_files
from seatrial.core.files import shown
from seatrial.core.result import Result
from seatrial.core.wording import count
from seatrial.federated import Server, routing
from seatrial.federated.routing import meanings


class LogOptions(TableOptions):
    encoder: Annotated[str | None, HubModel] = None
    """A sentence encoder's folder or hub name (default: a stored router's own; else hashed words, without torch)."""
    vectors: str | None = None
    """Use your own embeddings, from this column of lists."""
    budget: float | None = Field(default=None, ge=0)
    """Also report the operating point at which 1,000 queries are expected to cost this, in the log's unit."""

    @model_validator(mode="after")
    def _one_embedding(self) -> Self:
        if self.encoder and self.vectors:
            raise ValueError("--encoder and --vectors are two ways to embed the queries. Give one of them.")
        return self


class PartyOptions(LogOptions):
    test: Path | None = None
    """A log of other queries, each answered by every model, to measure the frontier on."""
    exclude: list[str] = Field(default=[])
    """Leave out this model's records. Repeatable."""


class TrainOptions(FederationOptions, PartyOptions):
    """Each file is one client, or each value of a `client` column. Clients send sums or updates, and never a query."""

    log: Annotated[list[Path], Positional] = Field(default=[])
    """Tables with one row for each answer: query, model, quality (0 to 1), cost, and optionally client."""
    kind: Literal["ridge", "kmeans", "mlp"] | None = None
    """The kind of router (default: that of `base`, or ridge)."""
    base: Path | None = None
    """An earlier router to add these clients, models or records to. Its own logs are not needed."""
    new_records: bool = False
    """With `base`: a client that it has learnt from brings only records that it has not."""
    held_out_share: float = Field(default=0.25, ge=0, le=0.9)
    """Without `test`: the share of the queries that every model answered to test on, and not to train on."""
    simulate: int | None = Field(default=None, ge=1, le=1_000)
    """Deal the log to this many simulated clients, unevenly by its `task` column, with one record a query."""
    comparisons: bool = True
    """Also train each client alone, on the pooled logs, and on parts of the data."""
    components: int = Field(default=32, ge=1, le=256)
    """For ridge and mlp: how many principal components of the queries to use."""
    cells: int = Field(default=20, ge=1, le=1_000)
    """For kmeans: how many cells to divide the queries into."""
    rounds: int = Field(default=20, ge=1, le=1_000)
    """For mlp: the rounds of federated averaging. The best one is kept."""

    @model_validator(mode="after")
    def _server_has_no_logs(self) -> Self:
        if self.listen and (self.simulate or self.exclude):
            raise ValueError("--simulate and --exclude work on logs, and a server has none. Leave them out.")
        self.federation(self.log, "LOG")
        return self


class JoiningOptions(JoinOptions, PartyOptions):
    """Takes part in a `routing train --listen`, and keeps the shared router with budgets for its own queries."""

    log: Annotated[Path, Positional]
    """This party's log. It stays on this machine."""


class EvaluateOptions(LogOptions):
    """Routes the log's queries at every budget, and looks up what the chosen models really did."""

    router: Annotated[Path, Positional]
    """The --out folder of `routing train`, or its router.safetensors."""
    log: Annotated[Path, Positional]
    """A log of queries that the router was not trained on, each answered by every model."""


class ServeOptions(Options):
    """An OpenAI-compatible proxy. It runs until interrupted, and takes up a changed router or `endpoints` file."""

    router: Annotated[Path, Positional]
    """The --out folder of `routing train`, or its router.safetensors."""
    budget: float | None = Field(default=None, ge=0)
    """The most that 1,000 queries may cost on average, in the log's unit (default: the best quality at any cost)."""
    endpoints: Path | None = None
    """A TOML file with a [models."NAME"] table for each model: base_url, and optionally model and key_variable."""
    base_url: Annotated[str, AfterValidator(require_plain_url)] | None = None
    """One endpoint for all models that `endpoints` does not list, such as http://localhost:8000/v1."""
    key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: OPENAI_API_KEY, if it is set)."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to bind. Beyond loopback, put a server that ends TLS in front."""
    port: int = Field(default=8400, ge=0, le=65_535)
    """The port to bind; 0 takes a free one."""
    proxy_key_variable: str | None = None
    """The environment variable with the key that callers must send (default: SEATRIAL_PROXY_KEY, or a new key)."""
    max_request_bytes: int = Field(default=4_000_000, ge=1)
    """Larger requests are refused."""
    attempts: int = Field(default=3, ge=1)
    """How many models to try for one request, best first."""
    model_timeout: float = Field(default=300, gt=0)
    """The seconds that a model has for its first content, and may be silent after that."""
    encoder: Annotated[str | None, HubModel] = None
    """Where the router's sentence encoder is, if it has moved."""

    @model_validator(mode="after")
    def _somewhere_to_send(self) -> Self:
        if not (self.endpoints or self.base_url):
            raise ValueError("The proxy needs to know where the models are. Give --base-url, --endpoints or both.")
        return self


def train(options: TrainOptions) -> Result:
    from seatrial.io.routers import embedding_of, read_router_for

    options.require_out("the trained router")
    sizes = options.named("components", "cells", "rounds", "seed")
    if options.base:
        stated = options.named(*{"kind", "components", "cells"} & options.model_fields_set)
        router = read_router_for(options.base, options.encoder, options.vectors, stated)
        router.set_params(**options.named("rounds", "seed"))
    else:
        router = routing.Router(
            options.kind or "ridge", embedding=embedding_of(options.encoder, options.vectors), **sizes
        )
    how = options.named("budget", "held_out_share", "simulate", "new_records", "comparisons")
    (log, test), federation = _read(options, options.log), options.federation(options.log, "LOG")
    with named_as_files(log=", ".join(map(shown, options.log[:4])), test=shown(options.test) if options.test else None):
        return _stored(routing.train_router(log, test, router=router, federation=federation, **how))


def join(options: JoiningOptions) -> Result:
    from seatrial.io.routers import embedding_of

    options.require_out("the trained router")
    (log, test), server = _read(options, [options.log]), Server(options.server, options.wait, options.tls_ca)
    party = options.party or (log["client"].iloc[0] if log["client"].nunique() == 1 else options.log.stem)
    embedding, how = embedding_of(options.encoder, options.vectors), options.named("budget", "seed")
    with named_as_files(log=shown(options.log), test=shown(options.test) if options.test else None):
        return _stored(routing.join_training(log, server, party, test=test, embedding=embedding, **how))


def _read(options: PartyOptions, logs: list[Path]) -> tuple[Any, Any]:
    from seatrial.io.routing_logs import read_routing_logs

    read = partial(read_routing_logs, stated=options.table_format(), vectors=options.vectors)
    test = read([options.test]).loc[lambda log: ~log["model"].isin(options.exclude)] if options.test else None
    return read(logs, exclude=options.exclude) if logs else None, test


def _stored(training: "routing.Training") -> Result:
    from seatrial.io.routers import router_artifacts

    result = training.report()
    remedy = result.remedy and result.remedy.replace("measure_frontier", "seatrial routing evaluate")
    return result.replace(remedy=remedy, artifacts=router_artifacts(training.router))


def evaluate(options: EvaluateOptions) -> Result:
    from seatrial.io.routers import read_router_for, refuse_training_file
    from seatrial.io.routing_logs import read_routing_logs

    router = read_router_for(options.router, options.encoder, options.vectors, {})
    refuse_training_file(options.router, options.log)
    log = read_routing_logs([options.log], options.table_format(), vectors=options.vectors)
    with named_as_files(log=shown(options.log)):
        return routing.measure_frontier(router, log, **options.named("budget", "seed")).report()


def serve(options: ServeOptions) -> Result:
    from seatrial.federated.routing.proxy import app
    from seatrial.io.proxy_routes import RouteFiles, read_key

    def announce(address: str) -> None:
        say(f"Routing between {count(len(endpoints), 'model')} at {address} (Ctrl+C stops it)")
        if not key:
            say(f"Callers must send this API key (set {app.KEY_VARIABLE} to choose one that lasts): {proxy.key}")

    say, key = partial(print, file=sys.stderr, flush=True), read_key(options.proxy_key_variable, app.KEY_VARIABLE)
    files = RouteFiles(**options.named("router", "endpoints", "base_url", "key_variable", "encoder"))
    router, endpoints = files.read()
    limits = options.named("budget", "attempts", "model_timeout", "max_request_bytes")
    proxy = app.Proxy(router, endpoints, key=key, reload=files.read_if_changed, notify=say, **limits)
    return app.serve(proxy, options.host, options.port, on_ready=announce)


def demo(folder: Path, seed: int) -> TrainOptions:
    from seatrial.datasets import make_routing_logs

    log, test = make_routing_logs(seed)
    teams = {folder / f"{team}.csv": own.drop(columns="client") for team, own in log.groupby("client")}
    for path, table in (teams | {folder / "test.csv": test}).items():
        table.to_csv(path, index=False)
    return TrainOptions(log=list(teams), test=folder / "test.csv", budget=1.0)


_ROUTER = {
    "router": "The router, for `routing evaluate`, `routing serve` and `base`.",
    "trained_queries": "Hashes of the training queries, by which `evaluate` knows them. Keep it private.",
}
_measuring: Any = partial(
    Command,
    imports=("seatrial.io.routers", "seatrial.io.routing_logs", "seatrial.federated.routing.report"),
    comparable_on=("budget",),
    renamed={"embedding": "encoder", "partial_fit": "base"},
    budget="test on more queries",
)
TRAIN = _measuring(
    options=TrainOptions, run=train, metrics=meanings.METRICS, tables=meanings.TABLES, artifacts=_ROUTER, demo=demo
)
JOIN = _measuring(
    options=JoiningOptions, run=join, metrics=meanings.PARTY_METRICS, tables=meanings.PARTY_TABLES, artifacts=_ROUTER
)
EVALUATE = _measuring(
    options=EvaluateOptions, run=evaluate, metrics=meanings.FRONTIER_METRICS, tables=meanings.FRONTIER_TABLES
)
SERVE = Command(
    options=ServeOptions,
    run=serve,
    metrics=meanings.PROXY_METRICS,
    tables=meanings.PROXY_TABLES,
    imports=("seatrial.io.proxy_routes",),
)
