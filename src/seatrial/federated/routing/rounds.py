"""The server's side of training: meet the clients, learn from their sums or their updates, and price the result."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, listing
from seatrial.core.progress import track
from seatrial.engines.federation import Message, Transport
from seatrial.federated.routing import kmeans, mlp, overlap, ridge
from seatrial.federated.routing.centres import global_centres, main_directions
from seatrial.federated.routing.embedding import Vectors, probes_agree
from seatrial.federated.routing.log import MAX_MODELS, Floats
from seatrial.federated.routing.policy import SWEEP, Predictor, operating_points

Shapes = Mapping[str, tuple[int, ...]]
_LOCAL_CENTRES = 15
_SHARE_IN_A_ROUND = 0.6


@dataclass(frozen=True, slots=True)
class RouterConfig:
    kind: str
    cells: int
    components: int
    rounds: int
    seed: int
    probe: Vectors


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
    counts: dict[str, Message] = {}
    if earlier is None or earlier.knows_overlap:
        regions, counts = _count_by_region(transport, config, fresh, earlier)
        fresh = _remaining(fresh, counts)
    predictor, counted = (_by_updates if config.kind == "mlp" else _by_sums)(transport, config, fresh, earlier)
    if regions is not None:
        predictor = _with_overlap(predictor, regions, {name: counts[name] for name in counted}, members, earlier)
    contributions = (*(base.contributions if base else ()), *(_contribution(name, members[name]) for name in counted))
    ask = {
        "settings": {key: value for key, value in asdict(config).items() if key != "probe"},
        "models": predictor.models,
        "arrays": predictor.arrays,
        "contributions": [astuple(each) for each in contributions],
    }
    shapes = {"spending": (4, SWEEP, len(predictor.models))}
    replies = _valid(transport, transport.broadcast("price", ask), lambda *_: shapes)
    queries = sum(members[name]["sizes"].sum() for name in replies)
    points = operating_points(predictor, np.sum([reply["spending"] for reply in replies.values()], axis=0), queries)
    return Trained(predictor, points, config.probe, contributions)


def _describe(transport: Transport, config: RouterConfig, base: Trained | None) -> dict[str, Message]:
    # Few clients must each send more centres, or there would be too few to choose from.
    needed = config.cells if config.kind == "kmeans" else config.components
    wanted = max(_LOCAL_CENTRES, math.ceil(1.5 * needed / max(1, len(transport.clients))))
    ask = {"centres": _LOCAL_CENTRES if base else wanted, "seed": config.seed}
    members = _valid(transport, transport.broadcast("describe", ask), _shapes_of_description)
    widths = [member["centres"].shape[1] for member in members.values()]
    width = base.predictor.width if base else max(widths, key=widths.count)
    for name, member in members.items():
        if not probes_agree(member["probe"], config.probe) or member["centres"].shape[1] != width:
            transport.drop(name, "it embeds queries in another way than the router does")
    return {name: members[name] for name in transport.clients}


def _shapes_of_description(_: str, reply: Message) -> Shapes:
    models, (centres, width) = reply["models"], reply["centres"].shape
    if not (0 < len(set(models)) == len(models) <= MAX_MODELS and all(isinstance(each, str) for each in models)):
        raise ValueError("no list of models")
    if not (reply["totals"][:, 0].min() >= 1 and reply["totals"].min() >= 0 and reply["sizes"].min() >= 1):
        raise ValueError("a count under 1")
    sizes = {"totals": (len(models), 5), "centres": (centres, width), "sizes": (centres,)}
    return sizes | {"probe": (len(reply["probe"]),)}


def _valid(
    transport: Transport, replies: dict[str, Message], shapes: Callable[[str, Message], Shapes]
) -> dict[str, Message]:
    """The replies that hold finite arrays of the right shapes. One NaN would spoil the router for everybody."""
    for name, reply in replies.items():
        try:
            for key, shape in shapes(name, reply).items():
                if reply[key].shape != shape or not np.isfinite(reply[key]).all():
                    raise ValueError(f"its {key} have the wrong shape, or are not finite")
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            transport.drop(name, f"its reply makes no sense ({error})")
    return {name: reply for name, reply in replies.items() if name not in transport.failures}


def _contribution(name: str, member: Message) -> Contribution:
    summary = repr((member["models"], [f"{total:.9g}" for total in member["totals"].ravel()]))
    digest = hashlib.sha256(summary.encode()).hexdigest()[:16]
    return Contribution(name, int(member["totals"][:, 0].sum()), len(member["models"]), digest)


def _not_yet_counted(members: dict[str, Message], base: Trained, all_new: bool) -> dict[str, Message]:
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


def _count_by_region(
    transport: Transport, config: RouterConfig, members: Mapping[str, Message], base: Predictor | None
) -> tuple[Vectors, dict[str, Message]]:
    regions = overlap.regions_of(*_all_centres(members), base.arrays["regions"] if base else None, config.seed)

    def shapes(name: str, _: Message) -> Shapes:
        return {"region_records": (len(members[name]["models"]), len(regions))}

    return regions, _valid(transport, transport.broadcast("regions", {"regions": regions}, to=members), shapes)


def _with_overlap(
    predictor: Predictor,
    regions: Vectors,
    counts: Mapping[str, Message],
    members: Mapping[str, Message],
    base: Predictor | None,
) -> Predictor:
    models = list(predictor.models)
    records = _added("region_records", counts, members, models, None)
    if base:
        records[:, : len(base.arrays["regions"])] += _added("region_records", {}, {}, models, base)
    # A region without records would count as met by all, so its queries go to the nearest that has some.
    used = records.any(axis=0)
    regions, records = regions[used], records[:, used]
    added = {"regions": regions, "region_records": records, "met": overlap.met_regions(records, regions)}
    return replace(predictor, arrays={**predictor.arrays, **added})


def _remaining(members: Mapping[str, Message], replies: Mapping[str, Message]) -> dict[str, Message]:
    if not replies:
        raise InputError("Every party with new records was lost.\nSee the parties' own output, and run again.")
    return {name: members[name] for name in replies}


def _added(
    key: str, parts: Mapping[str, Message], members: Mapping[str, Message], models: list[str], base: Predictor | None
) -> Floats:
    """The sum of arrays that have a row for each of their own models."""
    owned = [(members[name]["models"], part[key]) for name, part in parts.items()]
    owned += [(base.models, base.arrays[key])] if base else []
    total = np.zeros((len(models), *owned[0][1].shape[1:]))
    for names, rows in owned:
        total[[models.index(name) for name in names]] += rows
    return total


def _all_models(members: Mapping[str, Message], base: Predictor | None) -> list[str]:
    return sorted({name for member in members.values() for name in member["models"]} | set(base.models if base else ()))


def _all_centres(members: Mapping[str, Message]) -> tuple[Vectors, Floats]:
    centres, sizes = (np.concatenate([member[key] for member in members.values()]) for key in ("centres", "sizes"))
    return centres, sizes


def _by_sums(
    transport: Transport, config: RouterConfig, members: dict[str, Message], base: Predictor | None
) -> tuple[Predictor, list[str]]:
    arrays: dict[str, Any]
    if base:
        arrays = {key: base.arrays[key] for key in ("centres", "mean", "directions") if key in base.arrays}
    elif config.kind == "ridge":
        arrays = main_directions(*_all_centres(members), config.components)
    else:
        arrays = {"centres": global_centres(*_all_centres(members), config.cells, config.seed)}
    size = arrays["directions"].shape[1] + 1 if config.kind == "ridge" else len(arrays["centres"])
    each_model = {"grams": (size, size), "moments": (2, size)} if config.kind == "ridge" else {"cell_sums": (3, size)}

    def shapes(name: str, _: Message) -> Shapes:
        return {key: (len(members[name]["models"]), *shape) for key, shape in each_model.items()}

    sums = _valid(transport, transport.broadcast("sums", {"kind": config.kind, "arrays": arrays}, to=members), shapes)
    members = _remaining(members, sums)
    models = _all_models(members, base)
    arrays |= {key: _added(key, sums, members, models, base) for key in each_model}
    arrays["totals"] = _added("totals", members, members, models, base)
    arrays |= ridge.solve(arrays) if config.kind == "ridge" else kmeans.solve(arrays)
    return Predictor(config.kind, tuple(models), arrays), list(members)


def _by_updates(
    transport: Transport, config: RouterConfig, members: dict[str, Message], base: Predictor | None
) -> tuple[Predictor, list[str]]:
    """Each exchange scores the last round's weights at every client, and trains them further at some."""
    rng, models = np.random.default_rng(config.seed), _all_models(members, base)
    fixed = {"totals": _added("totals", members, members, models, base)}
    weights, parts, anchor = _starting_weights(config, members, models, base, rng)
    fixed |= {key: weights.pop(key) for key in ("mean", "directions")}
    start, shapes = weights, {part: weights[part].shape for part in parts} | {"counts": (len(models),)}
    names, best, least = list(members), weights, math.inf
    for turn in track(range(config.rounds + 1), "Rounds"):
        share = math.ceil(_SHARE_IN_A_ROUND * len(names)) if turn < config.rounds else 0
        chosen = {names[index] for index in rng.permutation(len(names))[:share]}
        ask = {"models": models, "arrays": fixed | weights, "seed": config.seed, "round": turn}
        replies = transport.send("train", {name: ask | {"parts": parts * (name in chosen)} for name in names})
        replies = _valid(transport, replies, lambda _, reply: {"loss": ()} | (shapes if len(reply) > 1 else {}))
        if len(replies) < len(names):  # Its models' heads would stay half trained, so the others start again.
            return _by_updates(transport, config, _remaining(members, replies), base)
        if (loss := sum(reply["loss"] for reply in replies.values())) < least:
            best, least = weights, loss
        if trained := [reply for reply in replies.values() if len(reply) > 1]:
            updates = [{part: reply[part] for part in parts} for reply in trained]
            counts = [reply["counts"] for reply in trained]
            if base:  # The absent clients vote for the heads as they were.
                updates, counts = [*updates, {"heads": start["heads"]}], [*counts, anchor]
            weights = mlp.average(weights, updates, counts)
    return Predictor("mlp", tuple(models), fixed | best), list(members)


def _starting_weights(
    config: RouterConfig,
    members: Mapping[str, Message],
    models: list[str],
    base: Predictor | None,
    rng: np.random.Generator,
) -> tuple[mlp.Weights, list[str], Floats]:
    """The weights, the parts to train, and how many records each model's head already rests on."""
    if base:
        # Only the heads move: a trunk trained on the newcomers alone would forget everybody else.
        kept = {key: base.arrays[key] for key in ("mean", "directions", "trunk", "trunk_bias", "shared_head")}
        heads, totals = (_added(key, {}, {}, models, base) for key in ("heads", "totals"))
        return kept | {"heads": heads.astype(np.float32)}, ["heads"], totals[:, 0]
    # On whole vectors the trunk learns noise for many rounds, and its updates would show which words a client saw.
    frame = main_directions(*_all_centres(members), config.components)
    return mlp.initial(frame["directions"].shape[1], len(models), rng) | frame, list(mlp.RATES), np.zeros(len(models))
