"""The server's side of training: meet the clients, learn from their sums or their updates, and price the result."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from itertools import compress
from typing import Any, Literal

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, listing
from seatrial.core.progress import track
from seatrial.core.record import Record
from seatrial.engines.federation import Message, Transport
from seatrial.federated.routing import kmeans, mlp, overlap, ridge
from seatrial.federated.routing.embedding import Vectors, main_directions, probe, probes_agree
from seatrial.federated.routing.log import MAX_MODELS, Floats
from seatrial.federated.routing.policy import SWEEP, Predictor, operating_points

Shapes = Mapping[str, tuple[int, ...]]
Members = dict[str, Message]
"""What each client has sent so far, by its name."""
_LOCAL_CENTRES = 15
_SHARE_IN_A_ROUND = 0.6


class RouterConfig(Record):
    kind: Literal["ridge", "kmeans", "mlp"]
    embedding: str
    cells: int
    components: int
    rounds: int
    seed: int


@dataclass(frozen=True, slots=True)
class Contribution:
    """One log that a router has learnt from."""

    client: str
    records: int
    models: int
    digest: str
    """Of its totals, so that the same log is not counted twice."""


@dataclass(frozen=True, slots=True)
class Trained:
    predictor: Predictor
    points: Floats
    """See `policy.operating_points`."""
    probe: Vectors
    contributions: tuple[Contribution, ...]

    @property
    def clients(self) -> list[str]:
        return list(dict.fromkeys(each.client for each in self.contributions))

    @property
    def overlap(self) -> Floats | None:
        """For each model, the share of all training records whose kind of query it has met."""
        if not self.predictor.knows_overlap:
            return None
        arrays = self.predictor.arrays
        return np.average(arrays["met"], axis=1, weights=arrays["region_records"].sum(axis=0))

    def cautions(self) -> list[str]:
        if (shares := self.overlap) is None or shares.min() >= 1:
            return []
        return [
            f"The logs lack overlap: {listing(compress(self.predictor.models, shares < 1), 5)} never met some kinds of "
            f"query, up to {1 - shares.min():.1%} of them. There the router assumes a lower quality than the others'."
        ]


def train(transport: Transport, config: RouterConfig, base: Trained | None, all_new: bool) -> Trained:
    """With a `base`, the clients' records are added to what it has learnt, and its clients need not be there.

    Unless the records are known to be `all_new`, a client of the base is refused.
    """
    members = _describe(transport, config, base)
    earlier = base.predictor if base else None
    fresh = _not_yet_counted(members, base, all_new) if base else members
    regions: Vectors | None = None
    if earlier is None or earlier.knows_overlap:
        regions = overlap.regions_of(*_all_centres(fresh), earlier.arrays["regions"] if earlier else None, config.seed)
        fresh = _with_sums(transport, "regions", {"regions": regions}, fresh, {"region_records": (len(regions),)})
    predictor, counted = (_by_updates if config.kind == "mlp" else _by_sums)(transport, config, fresh, earlier)
    if regions is not None:
        predictor = _with_overlap(predictor, regions, counted, earlier)
    contributions = (*(base.contributions if base else ()), *(_contribution(name, members[name]) for name in counted))
    ask = {
        "settings": config.model_dump(exclude={"embedding"}),
        "models": predictor.models,
        "arrays": predictor.arrays,
        "contributions": [astuple(each) for each in contributions],
    }
    shapes = {"spending": (4, SWEEP, len(predictor.models))}
    replies = transport.broadcast("price", ask, read=lambda _, reply: _with_shapes(reply, shapes))
    queries = sum(members[name]["sizes"].sum() for name in replies)
    points = operating_points(predictor, np.sum([reply["spending"] for reply in replies.values()], axis=0), queries)
    return Trained(predictor, points, probe(config.embedding), contributions)


def _describe(transport: Transport, config: RouterConfig, base: Trained | None) -> Members:
    # Few clients must each send more centres, or there would be too few to choose from.
    needed = config.cells if config.kind == "kmeans" else config.components
    wanted = max(_LOCAL_CENTRES, math.ceil(1.5 * needed / max(1, len(transport.clients))))
    ask = {"centres": _LOCAL_CENTRES if base else wanted, "seed": config.seed}
    members = transport.broadcast("describe", ask, read=_read_description)
    widths = [member["centres"].shape[1] for member in members.values()]
    width, own_probe = base.predictor.width if base else max(widths, key=widths.count), probe(config.embedding)
    for name, member in members.items():
        if not probes_agree(member["probe"], own_probe) or member["centres"].shape[1] != width:
            transport.drop(name, "it embeds queries in another way than the router does")
    return {name: members[name] for name in transport.clients}


def _read_description(_: str, reply: Message) -> Message:
    models, (centres, width) = reply["models"], reply["centres"].shape
    if not (0 < len(set(models)) == len(models) <= MAX_MODELS and all(isinstance(each, str) for each in models)):
        raise ValueError("no list of models")
    if not (reply["totals"][:, 0].min() >= 1 and reply["totals"].min() >= 0 and reply["sizes"].min() >= 1):
        raise ValueError("a count under 1")
    sizes = {"totals": (len(models), 5), "centres": (centres, width), "sizes": (centres,)}
    return _with_shapes(reply, sizes | {"probe": (len(reply["probe"]),)})


def _with_shapes(reply: Message, shapes: Shapes) -> Message:
    """One NaN would spoil the router for everybody."""
    for key, shape in shapes.items():
        if reply[key].shape != shape or not np.isfinite(reply[key]).all():
            raise ValueError(f"its {key} have the wrong shape, or are not finite")
    return reply


def _with_sums(transport: Transport, handler: str, ask: Message, members: Members, each_model: Shapes) -> Members:
    """The members that answer, each with its arrays, which have one of these shapes for each of its models."""

    def read(name: str, reply: Message) -> Message:
        shapes = {key: (len(members[name]["models"]), *shape) for key, shape in each_model.items()}
        return members[name] | _with_shapes({key: reply[key] for key in shapes}, shapes)

    return _any_left(transport.broadcast(handler, ask, members, read))


def _contribution(name: str, member: Message) -> Contribution:
    summary = repr((member["models"], [f"{total:.9g}" for total in member["totals"].ravel()]))
    digest = hashlib.sha256(summary.encode()).hexdigest()[:16]
    return Contribution(name, int(member["totals"][:, 0].sum()), len(member["models"]), digest)


def _not_yet_counted(members: Members, base: Trained, all_new: bool) -> Members:
    counted = {each.digest for each in base.contributions}
    fresh = {name: member for name, member in members.items() if _contribution(name, member).digest not in counted}
    if not fresh:
        raise InputError("The router has already learnt from exactly these records.\nGive new ones.")
    returning = [name for name in fresh if name in {each.client for each in base.contributions}]
    if returning and not all_new:
        raise InputError(
            f"The router already holds records of {listing(returning)}, and any that are given again would count twice."
            f"\nGive only the new ones, with {argument('new_records', True)}, or train a new router on all the logs."
        )
    return fresh


def _with_overlap(predictor: Predictor, regions: Vectors, members: Members, base: Predictor | None) -> Predictor:
    models = list(predictor.models)
    records = _added("region_records", members, models, None)
    if base:
        records[:, : len(base.arrays["regions"])] += _added("region_records", {}, models, base)
    # A region without records would count as met by all, so its queries go to the nearest that has some.
    used = records.any(axis=0)
    regions, records = regions[used], records[:, used]
    added = {"regions": regions, "region_records": records, "met": overlap.met_regions(records, regions)}
    return replace(predictor, arrays={**predictor.arrays, **added})


def _any_left(members: Members) -> Members:
    if not members:
        raise InputError("Every party with new records was lost.\nSee the parties' own output, and run again.")
    return members


def _added(key: str, members: Members, models: list[str], base: Predictor | None) -> Floats:
    """The sum of arrays that have a row for each of their own models."""
    owned = [(member["models"], member[key]) for member in members.values()]
    owned += [(base.models, base.arrays[key])] if base else []
    total = np.zeros((len(models), *owned[0][1].shape[1:]))
    for names, rows in owned:
        total[[models.index(name) for name in names]] += rows
    return total


def _all_models(members: Members, base: Predictor | None) -> list[str]:
    return sorted({name for member in members.values() for name in member["models"]} | set(base.models if base else ()))


def _all_centres(members: Members) -> tuple[Vectors, Floats]:
    centres, sizes = (np.concatenate([member[key] for member in members.values()]) for key in ("centres", "sizes"))
    return centres, sizes


def _by_sums(
    transport: Transport, config: RouterConfig, members: Members, base: Predictor | None
) -> tuple[Predictor, Members]:
    arrays: dict[str, Any]
    if base:
        arrays = {key: base.arrays[key] for key in ("centres", "mean", "directions") if key in base.arrays}
    elif config.kind == "ridge":
        arrays = main_directions(*_all_centres(members), config.components)
    else:
        arrays = {"centres": kmeans.global_centres(*_all_centres(members), config.cells, config.seed)}
    size = arrays["directions"].shape[1] + 1 if config.kind == "ridge" else len(arrays["centres"])
    each_model = {"grams": (size, size), "moments": (2, size)} if config.kind == "ridge" else {"cell_sums": (3, size)}
    members = _with_sums(transport, "sums", {"kind": config.kind, "arrays": arrays}, members, each_model)
    models = _all_models(members, base)
    arrays |= {key: _added(key, members, models, base) for key in (*each_model, "totals")}
    arrays |= ridge.solve(arrays) if config.kind == "ridge" else kmeans.solve(arrays)
    return Predictor(config.kind, tuple(models), arrays), members


def _by_updates(
    transport: Transport, config: RouterConfig, members: Members, base: Predictor | None
) -> tuple[Predictor, Members]:
    """Each exchange scores the last round's weights at every client, and trains them further at some."""
    rng, models = np.random.default_rng(config.seed), _all_models(members, base)
    fixed = {"totals": _added("totals", members, models, base)}
    weights, parts, anchor = _starting_weights(config, members, models, base, rng)
    fixed |= {key: weights.pop(key) for key in ("mean", "directions")}
    start, shapes = weights, {part: weights[part].shape for part in parts} | {"counts": (len(models),)}
    names, best, least = list(members), weights, math.inf
    for turn in track(range(config.rounds + 1), "Rounds"):
        share = math.ceil(_SHARE_IN_A_ROUND * len(names)) if turn < config.rounds else 0
        chosen = {names[index] for index in rng.permutation(len(names))[:share]}
        ask = {"models": models, "arrays": fixed | weights, "seed": config.seed, "round": turn}
        replies = transport.send(
            "train",
            {name: ask | {"parts": parts * (name in chosen)} for name in names},
            lambda _, reply: _with_shapes(reply, {"loss": ()} | (shapes if len(reply) > 1 else {})),
        )
        if len(replies) < len(names):  # Its models' heads would stay half trained, so the others start again.
            return _by_updates(transport, config, _any_left({name: members[name] for name in replies}), base)
        if (loss := sum(reply["loss"] for reply in replies.values())) < least:
            best, least = weights, loss
        if trained := [reply for reply in replies.values() if len(reply) > 1]:
            updates = [{part: reply[part] for part in parts} for reply in trained]
            counts = [reply["counts"] for reply in trained]
            if base:  # The absent clients vote for the heads as they were.
                updates, counts = [*updates, {"heads": start["heads"]}], [*counts, anchor]
            weights = mlp.average(weights, updates, counts)
    return Predictor("mlp", tuple(models), fixed | best), members


def _starting_weights(
    config: RouterConfig, members: Members, models: list[str], base: Predictor | None, rng: np.random.Generator
) -> tuple[mlp.Weights, list[str], Floats]:
    """The weights, the parts to train, and how many records each model's head already rests on."""
    if base:
        # Only the heads move: a trunk trained on the newcomers alone would forget everybody else.
        kept = {key: base.arrays[key] for key in ("mean", "directions", "trunk", "trunk_bias", "shared_head")}
        heads, totals = (_added(key, {}, models, base) for key in ("heads", "totals"))
        return kept | {"heads": heads.astype(np.float32)}, ["heads"], totals[:, 0]
    # On whole vectors the trunk learns noise for many rounds, and its updates would show which words a client saw.
    frame = main_directions(*_all_centres(members), config.components)
    return mlp.initial(frame["directions"].shape[1], len(models), rng) | frame, list(mlp.RATES), np.zeros(len(models))
