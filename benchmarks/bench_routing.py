"""Routing: federated against local and pooled routers, the gain from reading the query, and the proxy.

DATA/routing holds mmlu-pro.csv.gz and zeroeval.csv.gz. Settings were chosen on splits 100 and up, and not on these.
"""

import asyncio
import json
import multiprocessing
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from harness import cpu_timed, print_table, run_parts
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsRegressor

from seatrial.core.errors import SeatrialWarning
from seatrial.datasets.federated import team_log
from seatrial.federated.routing import Router, ridge, simulate_clients, training
from seatrial.federated.routing.embedding import embed
from seatrial.federated.routing.frontier import TestSet, area
from seatrial.federated.routing.log import Log, as_log
from seatrial.federated.routing.policy import choose, cost_weights

SETS, KINDS, SPLITS = ("zeroeval", "mmlu-pro"), ("ridge", "kmeans", "mlp"), 8
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MODEL_SECONDS, PROXY_KEY = 0.1, secrets.token_hex()


@cache
def embedded(data: Path, name: str, embedding: str) -> pd.DataFrame:
    """Embedded once, for all splits."""
    log = pd.read_csv(data / "routing" / f"{name}.csv.gz")
    codes, texts = pd.factorize(log["query"], sort=True)
    vectors = list(embed(texts.tolist(), embedding))
    return log.assign(query=codes, vector=[vectors[code] for code in codes])


def split(log: pd.DataFrame, seed: int) -> tuple[Log, TestSet]:
    train, test = (as_log(each, "vectors") for each in simulate_clients(log, seed=seed))
    return train, TestSet.of(test, list(train.models))


def area_from(test: TestSet, quality: np.ndarray, cost: np.ndarray) -> float:
    chosen, rows = choose(quality, cost, cost_weights(cost.mean(axis=0))), np.arange(len(test.cost))
    return area(test.cost[rows, chosen].mean(axis=1), test.quality[rows, chosen].mean(axis=1), test.cost.mean(axis=0))


def neighbours(train: Log, test: TestSet, count: int) -> float:
    """The peer: each model's mean outcome on its nearest logged queries, with all logs in one place."""
    guesses = []
    for model in range(len(train.models)):
        own = train.model == model
        peer = KNeighborsRegressor(min(count, own.sum()), algorithm="brute")
        peer.fit(train.vectors[train.query[own]], np.column_stack([train.quality[own], train.cost[own]]))
        guesses.append(peer.predict(test.log.vectors))
    return area_from(test, *np.transpose(guesses, (2, 1, 0)))


def blind_area(router: Router, test: TestSet) -> float:
    return area_from(test, *(each[None] for each in router._checked().predictor.blind()))


def mean_and_error(values: list[float]) -> str:
    return f"{np.mean(values):+.4f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.4f}"


def federation(data: Path) -> None:
    for name in SETS:
        log, found, others = embedded(data, name, "hashing"), {kind: [] for kind in KINDS}, []
        tuning = [split(log, seed) for seed in (100, 101, 102)]
        count = max((20, 40, 80, 160), key=lambda count: sum(neighbours(*each, count) for each in tuning))
        for seed in range(SPLITS):
            train, test = split(log, seed)
            for kind in KINDS:
                router = Router(kind, embedding="vectors", seed=seed)
                seconds = cpu_timed(lambda router=router, train=train: router.fit(train))[0]
                shared, local = (
                    router.score(test.log),
                    list(training.trained_alone(router, train, test).areas.values()),
                )
                pooled = test.area_of(training.refitted(router, train.pooled()))
                found[kind].append(
                    [np.mean(local), shared, pooled, np.mean(np.less(local, shared)), seconds, router.bytes_up_ / 1e6]
                )
            mix = area(test.cost.mean(axis=0), test.quality.mean(axis=0), test.cost.mean(axis=0))
            others.append(
                [
                    blind_area(router, test),
                    neighbours(train, test, count),
                    mix,
                    area_from(test, test.quality, test.cost),
                ]
            )
        print_table(
            [name, "local", "federated", "pooled", "locals beaten", "CPU s", "MB up", "over blind"],
            [
                [kind, *np.mean(rows, axis=0), mean_and_error(np.array(rows)[:, 1] - np.array(others)[:, 0])]
                for kind, rows in found.items()
            ],
        )
        print_table(["blind", f"{count} neighbours, pooled", "best mix", "oracle"], [np.mean(others, axis=0)])


def gain(data: Path, embedding: str = "hashing") -> None:
    """The ridge router's gain, and what it spends on test queries under a budget midway between the models' costs."""
    rows = []
    for name in SETS:
        gains, spent = [], []
        for seed in range(SPLITS):
            train, test = split(embedded(data, name, embedding), seed)
            router = Router(embedding="vectors", seed=seed).fit(train)
            gains.append(router.score(test.log) - blind_area(router, test))
            budget = float(np.sqrt(test.cost.mean(axis=0).min() * test.cost.mean(axis=0).max()))
            chosen = np.searchsorted(test.log.models, router.predict(test.log.vectors, budget=budget))
            spent.append(test.cost[np.arange(len(chosen)), chosen].mean() / budget)
        rows.append([name, mean_and_error(gains), np.median(spent), max(spent)])
    print_table([embedding, "over blind", "spent / budget: median", "most"], rows)


def encoder(data: Path) -> None:
    gain(data, ENCODER)


def by_rule(data: Path) -> None:
    """ZeroEval as a rule would log it: code goes to gpt-4o and maths to gpt-4o-mini, but for a random share."""
    log, models, rows = embedded(data, "zeroeval", "hashing"), ["gpt-4o", "gpt-4o-mini"], []
    log = log[log["model"].isin(models)]
    for explored in (0, 0.02, 0.05, 0.5):
        runs = []
        for seed in range(SPLITS):
            tested, swapped = np.random.default_rng(seed).random((2, log["query"].max() + 1))[:, log["query"]]
            to_large = (log["task"] == "cruxeval") ^ (swapped < explored)
            train, held = log[(tested >= 0.25) & (to_large == (log["model"] == models[0]))], log[tested < 0.25]
            router, test = (
                Router(embedding="vectors", seed=seed).fit(train),
                TestSet.of(as_log(held, "vectors"), models),
            )
            arrays, code = router._checked().predictor.arrays, held[held["task"] == "cruxeval"]
            plain = ridge.predict(arrays, test.log.vectors)
            to_mini = np.mean(router.predict(code) == models[1])
            runs.append([router.overlap_.min(), to_mini, router.score(test.log), area_from(test, *plain)])
        rows.append([explored, *np.mean(runs, axis=0)])
    print_table(["explored", "overlap", "code sent to mini", "area", "area without caution"], rows)


def planted(data: Path) -> None:
    """Each topic's expert is right 9 times in 10 and the others 4 times, at one price.

    The ceiling is a classifier of the same vectors that is told each training query's expert, as no router is.
    """
    rng = np.random.default_rng(0)
    topics, words = rng.integers(8, size=6_000), rng.choice(list("abcdefghijklmnopqrstuvwxyz"), (9, 60, 6))
    words = np.array([["".join(word) for word in topic] for topic in words])
    texts = [" ".join([*rng.choice(words[topic], 10), *rng.choice(words[-1], 10)]) for topic in topics]
    sources = {
        "8 generated topics": pd.DataFrame(
            {"query": range(len(texts)), "task": topics, "vector": list(embed(texts, "hashing"))}
        )
    }
    sources |= {
        name: embedded(data, name, "hashing").drop_duplicates("query")[["query", "task", "vector"]] for name in SETS
    }
    rows = []
    for name, queries in sources.items():
        log = queries.merge(pd.DataFrame({"model": list("01234567")}), how="cross")
        log["is_expert"] = (pd.factorize(log["task"], sort=True)[0] % 8).astype(str) == log["model"]
        log["quality"], log["cost"] = rng.random(len(log)) < np.where(log["is_expert"], 0.9, 0.4), 0.001
        scores = []
        for seed in range(3):
            train, test = split(log, seed)
            expert = log[log["is_expert"] & log["query"].isin(test.log.queries.astype(int))]["quality"].mean()
            routers = [Router(kind, embedding="vectors", seed=seed).fit(train) for kind in KINDS]
            experts = log[log["is_expert"]].set_index("query")["model"].astype(int)[train.queries.astype(int)]
            told = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(train.vectors, experts)
            ceiling = test.quality[np.arange(len(test.quality)), told.predict(test.log.vectors)].mean()
            scores.append(
                [expert, ceiling, *(router.score(test.log) for router in routers), blind_area(routers[0], test)]
            )
        rows.append([name, *np.mean(scores, axis=0)])
    print_table(["queries", "always the expert", "told the topics", *KINDS, "blind"], rows)


def _serve_model(listener: socket.socket) -> None:
    """A model that echoes the caller's `user` after 100 ms. Bare asyncio, so that it leaves the cores to the proxy."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while (body := await _read_message(reader)) is not None:
            await asyncio.sleep(MODEL_SECONDS)
            reply = json.dumps({"id": json.loads(body)["user"], "choices": [{"text": "Done."}]}).encode()
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(reply), reply))
        writer.close()

    async def serve() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(serve())


async def _read_message(reader: asyncio.StreamReader) -> bytes | None:
    try:
        head = await reader.readuntil(b"\r\n\r\n")
    except asyncio.IncompleteReadError:
        return None
    return await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))


async def _caller(port: int, name: str, requests: int) -> list[float]:
    """The seconds of each request that got its own answer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    head += f"authorization: Bearer {PROXY_KEY}\r\n".encode()
    messages, seconds = [{"role": "user", "content": "solve the equation for the root of this sum " * 16}], []
    for turn in range(requests):
        body = json.dumps({"model": "auto", "messages": messages, "user": f"{name}-{turn}"}).encode()
        started = time.perf_counter()
        writer.write(head + b"content-length: %d\r\n\r\n%s" % (len(body), body))
        if json.loads(await _read_message(reader) or "{}").get("id") == f"{name}-{turn}":
            seconds.append(time.perf_counter() - started)
    writer.close()
    return seconds


async def _callers(port: int, callers: int, requests: int) -> np.ndarray:
    return 1e3 * np.concatenate(await asyncio.gather(*(_caller(port, str(each), requests) for each in range(callers))))


@contextmanager
def _model_and_proxy() -> Iterator[tuple[int, int]]:
    listener = socket.create_server(("127.0.0.1", 0))
    model, port = multiprocessing.Process(target=_serve_model, args=(listener,), daemon=True), listener.getsockname()[1]
    model.start()
    with tempfile.TemporaryDirectory() as folder:
        router = Router().fit(team_log("research", 500, np.random.default_rng(0), every_model=True))
        Path(folder, "router.safetensors").write_bytes(router.to_bytes())
        words = ["routing", "serve", folder, "--base-url", f"http://127.0.0.1:{port}/v1", "--port", "0", "--quiet"]
        command, env = [sys.executable, "-m", "seatrial", *words], os.environ | {"SEATRIAL_PROXY_KEY": PROXY_KEY}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as served:
            try:
                yield port, int(served.stderr.readline().partition("127.0.0.1:")[2].partition("/")[0])
            finally:
                served.terminate()
                model.terminate()


def proxy(_: Path) -> None:
    rows = []
    with _model_and_proxy() as ports:
        for callers, requests in ((1, 40), (200, 10)):
            direct, routed = (asyncio.run(_callers(port, callers, requests)) for port in ports)
            middles = np.median(direct), np.median(routed)
            lost = callers * requests - len(routed)
            rows.append([callers, *middles, f"{middles[1] / middles[0] - 1:.1%}", np.quantile(routed, 0.99), lost])
    print_table(["callers at once", "direct, median ms", "proxied", "added", "99th percentile", "lost"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", SeatrialWarning)
    parts: dict[str, Callable[[Path], None]] = {
        each.__name__: each for each in (federation, gain, by_rule, planted, proxy, encoder)
    }
    run_parts(__doc__, parts)
