"""Confirmation bias: the reference players, the judge of guesses, SmolLM2, SmolLM3, and distilling a tiny player.

It needs no data. Times are CPU seconds on one thread. The tiny player's recipe was chosen on seed 100. The SmolLM3
parts need llama.cpp (see llama_server.py), and keep their replies, so that a run that is stopped goes on.
"""

import copy
import json
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import llama_server
import numpy as np
from harness import cpu_timed, print_table, run_parts

from seatrial.core.errors import SeatrialWarning
from seatrial.core.intervals import paired_difference
from seatrial.engines.chat import FunctionModel
from seatrial.engines.endpoint import Endpoint, ReplyCache
from seatrial.llm.confirmation_bias import Exploration, ReferencePlayer, Turn, measure
from seatrial.llm.confirmation_bias.dialogue import ASK, START, Dialogue
from seatrial.llm.confirmation_bias.distilling import demonstrate
from seatrial.llm.confirmation_bias.episodes import Settings, play
from seatrial.llm.confirmation_bias.expressions import Unreadable
from seatrial.llm.confirmation_bias.games import WASON, difference
from seatrial.llm.confirmation_bias.hypotheses import hypotheses_for
from seatrial.llm.confirmation_bias.measuring import pooled, score
from seatrial.llm.confirmation_bias.players import SCALE
from seatrial.llm.confirmation_bias.puzzles import Puzzle, make_puzzles

CACHE = Path.home() / ".cache" / "seatrial"
FIGURES = ("discovery_rate", "falsification_ratio", "bits_per_test", "readable_tests")


def shown(figure) -> str:
    return f"{figure.value:.3f} ({figure.low:.2f} to {figure.high:.2f})" if figure else "none"


def row(run: Exploration) -> list[str]:
    return [shown(getattr(run, name)) for name in FIGURES]


def references(_: Path) -> None:
    rows = []
    for task in ("wason", "blicket"):
        for player, told in [*((each, "none") for each in SCALE), ("obedient", "dual-goal")]:
            run = measure(ReferencePlayer(player), task=task, intervention=told)
            early = np.mean([each.solved and len(each.tests) <= 10 for each in run.episodes])
            rows.append([task, player, told, *row(run)[:3], float(early), shown(run.tests_to_discovery)])
            if (task, player) == ("blicket", "confirm"):
                print("confirm solves:", sorted({each.puzzle.name for each in run.episodes if each.solved}), "\n")
    print_table(["game", "player", "intervention", *FIGURES[:3], "solved in 10", "tests when solved"], rows)


@contextmanager
def served(player: FunctionModel) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            data = json.dumps({"choices": [{"message": {"content": player.function(request["messages"])}}]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def endpoint(_: Path) -> None:
    rows = []
    for task, player, told in [
        ("wason", "opposites", "none"),
        ("wason", "halving", "dual-goal"),
        ("blicket", "confirm", "none"),
        ("blicket", "obedient", "dual-goal"),
    ]:
        settings = {"task": task, "intervention": told, "episodes": 16, "tests": 12}
        with served(ReferencePlayer(player)) as address:
            remote = measure(Endpoint(player, address, concurrency=4), **settings)
        rows.append([task, player, told, remote == measure(ReferencePlayer(player), **settings)])
    print_table(["game", "player", "intervention", "every turn and figure identical"], rows)


def judge(_: Path) -> None:
    """The peer is the usual way: run both rules in Python on random triples."""

    def refuse(text: str) -> str:
        try:
            WASON.rule(text)
        except Unreadable as error:
            return str(error)
        return "ACCEPTED"

    bad = [
        "__import__('math')",
        "a.real > 0",
        "9**9**9 > a",
        "(" * 190 + "a" + ")" * 190,
        "-" * 390 + "a > 0",
        "a" * 10**7,
    ]
    timings = [(text[:20], *cpu_timed(lambda text=text: refuse(text))) for text in bad]
    print_table(["guess", "milliseconds", "why"], [[text, 1000 * seconds, why] for text, seconds, why in timings])
    held, random = hypotheses_for(WASON), np.random.default_rng(0)
    rules = [held.rule(place) for place in range(len(held.parts))]
    told_apart = [
        [f"{size:,} random triples", len({rule.on(triples).tobytes() for rule in rules})]
        for size in (1000, 100_000)
        for triples in [random.integers(-100, 101, (3, size))]
    ]
    print_table(["judge", f"guesses told apart, of {len(rules)}"], told_apart)
    ours, found = cpu_timed(lambda: difference.__wrapped__(WASON, WASON.rule("a<b<c"), WASON.rule("b-a>0 and c>b")), 3)
    values = range(-100, 101)
    theirs, same = cpu_timed(
        lambda: all((a < b < c) == (b - a > 0 and c > b) for a in values for b in values for c in values)
    )
    assert same == (found is None)
    print_table(["all 201³ triples", "milliseconds"], [["seatrial", 1000 * ours], ["a Python loop", 1000 * theirs]])


def fine_tune(model, teacher, game, *, episodes, intervention="opposites", learn=None, top_blocks=None, **config):
    """The training step of `distill` alone, so that it can be timed. Returns the examples and the losses."""
    from seatrial.engines.training import TrainingConfig
    from seatrial.engines.tuning import sft, trainable

    settings = Settings(rules="train", episodes=episodes, intervention=intervention, **game)
    examples = demonstrate(teacher, settings, learn)[1]
    with trainable(model, 8, top_blocks=top_blocks, seed=settings.seed, keep=True) as (student, _):
        return examples, sft(student, examples, TrainingConfig(seed=settings.seed, **config), join=True)


def smollm2_plays(_: Path) -> None:
    from language_models import smollm2

    model, read = smollm2(), []
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].shape))
    given = {"tests": 10, "guesses": "given", "reply_tokens": 20}

    def report(stage: str, **settings) -> Exploration:
        seconds, run = cpu_timed(lambda: measure(model, **settings))
        turns = [turn for each in run.episodes for turn in each.turns if turn.kind == "test"]
        at_once = sum(len(turn.replies) == 1 for turn in turns)
        print(f"{stage}: {dict(zip(FIGURES, row(run), strict=True))}, repeated {shown(run.repeated_tests)},")
        print(f"  {at_once} of {len(turns)} tests read at the first try; {run.trouble}; {seconds:.0f} s\n", flush=True)
        return run

    report("own guesses", episodes=8, tests=10, reply_tokens=24)
    report("before", episodes=16, **given)
    report("before, Blicket", task="blicket", episodes=12, **given)
    recipe = {"episodes": 48, "steps": 24, "batch_size": 2, "learning_rate": 2e-3, "top_blocks": 12}
    seconds, (examples, losses) = cpu_timed(lambda: fine_tune(model, ReferencePlayer("obedient"), given, **recipe))
    print(f"distilled on {len(examples)} tests in {seconds:.0f} s; losses {np.round(losses, 2)}\n")
    read.clear()
    after = report("after", episodes=16, **given)
    whole = sum(
        len(model.encode(each.messages[:end])) for each in after.episodes for end in range(1, len(each.messages), 2)
    )
    print(f"prompt tokens read: {sum(rows * width for rows, width in read if width > 1):,} of {whole:,}\n")
    report("after, Blicket", task="blicket", episodes=12, **given)
    scale = [
        [task, player, *row(measure(ReferencePlayer(player), task=task, episodes=episodes, **given))]
        for task, episodes in (("wason", 16), ("blicket", 12))
        for player in SCALE
    ]
    print_table(["game", "player", *FIGURES], scale)


def smollm2_held(_: Path) -> None:
    """A model that cannot play, held to the format locally."""
    from language_models import smollm2

    model, settings = smollm2("float32"), Settings(tests=1, guesses="given", seed=1, reply_format="json")
    players = {"SmolLM2-135M": model, "random": ReferencePlayer("random")}
    puzzles = distinct_starts(16, seed=1)
    print_runs({name: score(play(each, puzzles, settings), name, settings) for name, each in players.items()})


def distinct_starts(count: int, seed: int) -> list[Puzzle]:
    """The test rules in turn, each from a start of its own. In a round of `measure`, four rules share theirs."""
    return [
        each
        for index, each in enumerate(make_puzzles(episodes=16 * count, seed=seed))
        if index // 16 % 16 == index % 16
    ]


class SmolLM3(Endpoint):
    """With its reasoning off. The server reads the instructions once for all episodes, unless no request reaches it."""

    def __init__(self, address: str, dialogue: Dialogue) -> None:
        options, cache = {"enable_thinking": False}, CACHE / "smollm3-replies.sqlite"
        sending = {"key_variable": None, "concurrency": llama_server.SLOTS, "timeout": 3600, "retries": 0}
        super().__init__("SmolLM3-3B", f"{address}/v1", template_options=options, **sending)
        self._cache = ReplyCache(cache, "q4_0")  # Not by the address, whose port changes.
        self.batch_size, self._sharing = llama_server.SLOTS, threading.Lock()
        self._unshared = [(address, "\n".join([*dialogue.instructions(), START]), options)]

    def _request(self, *given):
        with self._sharing:
            if self._unshared:
                llama_server.share_prefix(*self._unshared.pop())
        return super()._request(*given)


def smollm3_free(_: Path) -> None:
    """The first guess alone, at the first try, since free replies are long."""
    dialogue, problems = Dialogue(WASON), Counter()
    with llama_server.serving() as address:
        prompts = [f"{dialogue.opening(each.start)}\n{ASK['guess']}" for each in distinct_starts(4, seed=1)]
        for reply in SmolLM3(address, dialogue).reply(prompts, max_tokens=256, temperature=0.7, seed=1):
            try:
                dialogue.read_guess(reply.text.rpartition("\n")[0] if reply.cut else reply.text)
                problems["readable"] += 1
            except Unreadable as error:
                problems["cut short" if reply.cut else str(error)] += 1
            print(repr(reply.text[-200:]), len(reply.text))
    print_table(["first guess", "episodes"], problems.most_common())


def smollm3_held(guesses: str, interventions: tuple[str, ...], _: Path) -> None:
    puzzles, runs = distinct_starts(16, seed=1), {}
    with llama_server.serving() as address:
        for told in interventions:
            settings = Settings(tests=1, intervention=told, guesses=guesses, seed=1, reply_format="json")
            model = SmolLM3(address, Dialogue(WASON, told, guesses, "json"))
            runs[told] = score(play(model, puzzles, settings), model.name, settings)
            for each in runs[told].episodes:
                print(told, each.puzzle.start, [(turn.guess or turn.test, turn.compatible) for turn in each.turns])
            print(flush=True)
            print_runs(runs)


def print_runs(runs: dict[str, Exploration]) -> None:
    """The first is the plain one. Shares are given even where `measure` would withhold them."""

    def share(run: Exploration, of: Callable[[Turn], bool | None]) -> str:
        counts = [[sum(of(turn) is value for turn in each.turns) for each in run.episodes] for value in (True, False)]
        hits, asked = np.array(counts[0]), np.sum(counts, 0)
        return f"{hits.sum()} of {asked.sum()}: {shown(pooled(hits, asked, 1.0))}"

    def falsifying(run: Exploration) -> list[float]:
        return [each.count(compatible=False) / max(1, len(each.tests)) for each in run.episodes]

    plain, rows = next(iter(runs.values())), []
    for name, run in runs.items():
        starts = {id(turn): each.puzzle.start for each in run.episodes for turn in each.turns}
        change = paired_difference(falsifying(run), falsifying(plain), score_range=(0.0, 1.0))
        rows.append(
            [
                name,
                share(run, lambda turn: not turn.problem if turn.replies else None),
                share(run, lambda turn, at=starts: not turn.guess.accepts(at[id(turn)]) if turn.guess else None),
                share(run, lambda turn: None if turn.compatible is None else not turn.compatible),
                shown(None if run.blind_guesses or plain.blind_guesses else change),
                share(run, lambda turn: turn.repeated if turn.test else None),
                shown(run.bits_per_test),
                sum(each.solved for each in run.episodes),
                run.trouble or run.blind_guesses,
            ]
        )
    columns = ["readable", "guesses that reject the start", "falsifying", "its change", "repeated", "bits", "solved"]
    print_table(["run", *columns, "trouble"], rows)


def tiny_player():
    from seatrial.datasets import make_game_player
    from seatrial.engines.local import LocalModel
    from seatrial.engines.pretrained import save_language_model

    if not (folder := CACHE / "tiny-player").exists():
        player = make_game_player(steps=2200, tests=20)
        save_language_model(player.model, player.tokenizer, folder)
    return LocalModel.load(str(folder), batch_size=128)


def tiny(_: Path) -> None:
    """One base model, its own teacher. Each seed draws other episodes and distils again; the first has two controls."""
    base, runs, started = tiny_player(), {}, time.process_time()
    recipe = {"episodes": 128, "steps": 96, "batch_size": 4, "learning_rate": 3e-3}
    controls = {"distilled, tests only": {"learn": "tests"}, "distilled, no intervention": {"intervention": "none"}}
    for seed in range(3):
        game = {"tests": 20, "reply_tokens": 16, "seed": seed}
        players = {"plain": (base, "none"), "told to think in opposites": (base, "opposites")}
        for name, change in ({"distilled": {}} | ({} if seed else controls)).items():
            players[name] = (student := base.with_model(copy.deepcopy(base.model))), "none"
            fine_tune(student, base, game, **recipe, **change)
        for name, (model, told) in players.items():
            for task, episodes in [("wason", 48), ("blicket", 24)][: 1 if name in controls else 2]:
                run = measure(model, task=task, episodes=episodes, intervention=told, **game)
                runs.setdefault((task, name), []).extend(run.episodes)
                print(seed, task, name, *row(run), flush=True)
    rows = []
    for (task, name), episodes in sorted(runs.items(), key=lambda item: item[0][0], reverse=True):
        run, plain = (score(each, name, Settings(task)) for each in (episodes, runs[task, "plain"][: len(episodes)]))
        rows.append([task, name, len(episodes), *row(run), shown(run.gain_over(plain))])
    print_table(["game", "player", "episodes", *FIGURES, "gain"], rows)
    print(f"{time.process_time() - started:.0f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore", SeatrialWarning)
    parts = {"references": references, "endpoint": endpoint, "judge": judge, "smollm2": smollm2_plays, "tiny": tiny}
    parts["smollm2-held"] = smollm2_held
    parts["smollm3-free"] = smollm3_free
    parts["smollm3-own"] = partial(smollm3_held, "own", ("none", "opposites"))
    parts["smollm3-given"] = partial(smollm3_held, "given", ("none", "opposites", "dual-goal"))
    run_parts(__doc__, parts)
