"""`routing train` and `routing join`: read the logs, set test queries aside, federate, and compare."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seatrial.commands.federation import federation, take_part, traffic_metrics
from seatrial.commands.routing.findings import Findings, present
from seatrial.commands.routing.inputs import ROUTER_FILE, embedding_of, read_router, require_same_vectors
from seatrial.commands.routing.options import JoiningOptions, PartyOptions, TrainOptions
from seatrial.commands.routing.trained_queries import Fingerprints, as_artifact, fingerprints, read_fingerprints
from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Metric, Result
from seatrial.core.wording import count
from seatrial.engines.federation import FederationError, Traffic
from seatrial.federated.routing import Router, simulate_clients, study
from seatrial.federated.routing.frontier import FEWEST_QUERIES, TestSet
from seatrial.federated.routing.log import Log, as_log
from seatrial.federated.routing.party import Party
from seatrial.federated.routing.policy import step_for
from seatrial.federated.routing.rounds import ReturningClientError
from seatrial.federated.routing.router import parties_of, warn_of_overlap, with_safe_clients
from seatrial.io.routing_logs import read_routing_logs


def train(options: TrainOptions) -> Result:
    options.require_out("the trained router")
    options.require_inputs(options.log, "LOG")
    router = _router(options)
    earlier = [read_fingerprints(options.base)] if options.base else []
    log, test = _logs(options, router)
    log = with_safe_clients(log) if log else None
    parties = parties_of(log, router.embedding) if log else []
    with federation(options, "routing", [party.client() for party in parties]) as transport:
        try:
            router._extend(transport, all_new=options.new_records)
        except ReturningClientError as error:
            raise InputError(f"{error}\nGive only the new ones, with --new-records, or train without --base.") from None
    findings, test_set = _measured(options, router, test, transport.traffic)
    if log and test_set and options.comparisons:
        counted = log.where(np.isin(log.clients, router.clients_)[log.client])
        if len(counted) and (len(parties) > 1 or options.base):
            findings = replace(findings, alone=study.trained_alone(router, counted, test_set))
        if not options.base:
            pooled = study.pooled_area(router, counted, test_set) if len(parties) > 1 else None
            findings = replace(findings, pooled=pooled, learning=study.learning_curve(router, counted, test_set))
    return _result(findings, [*earlier, *([fingerprints(log, router.embedding)] if log else [])])


def join(options: JoiningOptions) -> Result:
    options.require_out("the trained router")
    embedding = embedding_of(options)
    frame = read_routing_logs([options.log], options.table_format(), vectors=options.vectors, exclude=options.exclude)
    name = options.party or (frame["client"].iloc[0] if frame["client"].nunique() == 1 else options.log.stem)
    log, test = as_log(frame.assign(client=name), embedding), _test_log(options, embedding)
    party = Party(name, log := _apart(log, test) if test else log, embedding)
    traffic = take_part(options, "routing", party.client())
    if party.trained is None:
        raise FederationError("The server ended before it had sent the router.\nSee its output, and run again.")
    router = Router(embedding=embedding, **party.settings)._keep(party.trained, verified=True)
    warn_of_overlap(router)
    findings, test_set = _measured(options, router, test, traffic)
    if test_set:
        findings = replace(findings, alone=study.trained_alone(router, log, test_set))
    return _result(findings, [fingerprints(log, embedding)])


def _router(options: TrainOptions) -> Router:
    if options.base is None:
        sizes = {key: getattr(options, key) for key in ("components", "cells", "rounds", "seed")}
        return Router(options.kind or "ridge", embedding=embedding_of(options), **sizes)
    router = read_router(options.base, options.encoder)
    require_same_vectors(router, options)
    for key in {"kind", "components", "cells"} & options.model_fields_set:
        if getattr(options, key) not in (None, getattr(router, key)):
            raise InputError(
                f"{shown(options.base)} was trained with --{key} {getattr(router, key)}, which cannot change.\n"
                f"Leave --{key} out, or train a new router without --base."
            )
    return router.set_params(rounds=options.rounds, seed=options.seed)


def _logs(options: TrainOptions, router: Router) -> tuple[Log | None, Log | None]:
    """What to train on, unless the parties are elsewhere; and what to test on, if there is anything."""
    test = _test_log(options, router.embedding)
    if not options.log:
        return None, test
    frame = read_routing_logs(options.log, options.table_format(), vectors=options.vectors, exclude=options.exclude)
    models = sorted({*frame["model"].unique(), *getattr(router, "models_", ())})
    if test:
        _test_set(options, test, models)  # A test log that will not do is refused before the work.
    if options.simulate:
        frame, held = simulate_clients(
            frame, options.simulate, held_out_share=0 if test else options.held_out_share, seed=options.seed
        )
        test = test or (as_log(held, router.embedding) if len(held) else None)
    log = as_log(frame, router.embedding)
    if test:
        return _apart(log, test), test
    whole = np.flatnonzero((log.counts() > 0).sum(axis=1) == len(models))
    held = np.random.default_rng(options.seed).permutation(whole)[: round(options.held_out_share * len(whole))]
    if len(held) < FEWEST_QUERIES:
        return log, None
    return log.where(~np.isin(log.query, held)), log.where(np.isin(log.query, held))


def _test_log(options: PartyOptions, embedding: str) -> Log | None:
    if options.test is None:
        return None
    frame = read_routing_logs([options.test], options.table_format(), vectors=options.vectors)
    return as_log(frame[~frame["model"].isin(options.exclude)], embedding)


def _apart(log: Log, test: Log) -> Log:
    tested = set(test.queries)
    shared = np.array([query in tested for query in log.queries])
    if shared.all():
        raise InputError("Every training query is also a test query.\nLeave --test out, and some will be held out.")
    if shared.any():
        warn(f"Left out of training, since the test log has them too: {count(int(shared.sum()), 'query', 'queries')}.")
    return log.where(~shared[log.query]) if shared.any() else log


def _test_set(options: PartyOptions, test: Log, models: Sequence[str]) -> TestSet:
    try:
        return TestSet.of(test, models)
    except InputError as error:
        raise InputError(
            str(error).replace("The test log", shown(options.test) if options.test else "The log")
        ) from None


def _measured(
    options: PartyOptions, router: Router, test: Log | None, traffic: Traffic
) -> tuple[Findings, TestSet | None]:
    """The training is done, perhaps with parties that have left, so nothing here may lose the router."""
    trained, findings = router._checked(), Findings(router, options.budget, traffic=traffic)
    try:
        step_for(trained.points, options.budget)
    except InputError as error:
        findings = replace(findings, budget=None, budget_problem=str(error).replace("\n", " "))
    if test is None:
        return findings, None
    try:
        test_set = _test_set(options, test, trained.predictor.models)
    except InputError as error:
        warn(str(error).replace("\n", " "))
        return findings, None
    return replace(findings, frontier=test_set.frontier(router, findings.budget, options.seed)), test_set


def _result(findings: Findings, queries: list[Fingerprints]) -> Result:
    assert findings.traffic is not None
    result, content = present(findings), findings.router.to_bytes()
    artifacts = {"router": Artifact(ROUTER_FILE, lambda path: path.write_bytes(content))}
    # Written even if empty, so that none of an earlier router stays in the folder.
    artifacts["trained_queries"] = as_artifact(np.concatenate([np.empty(0, np.uint64), *queries]))
    parties = Metric.of(len(findings.router.clients_), better="higher")
    metrics = result.metrics | {"parties": parties} | traffic_metrics(findings.traffic)
    return result.model_copy(update={"metrics": metrics, "artifacts": artifacts})
