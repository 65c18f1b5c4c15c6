"""The options of `routing train`, `join`, `evaluate` and `serve`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.federation import FederationOptions, JoinOptions
from seatrial.commands.options import HubModel, Options, Positional, TableOptions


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
    base_url: str | None = None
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
