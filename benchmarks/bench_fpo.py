"""Foresighted policy optimisation against standard iterated RLHF, in environments and on language models.

Settings are chosen under one seed, and the figures come from others.
"""

import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from fpo_pretrained import comparison, tuning, verdict
from harness import print_table, run_parts
from scipy.special import softmax

from seatrial.llm.fpo import RewardModel, Settings, detect_collapse, exact_gradient, simulate
from seatrial.llm.fpo.penalty import ARMS

TUNING_SEED = 1
WORLDS = ("linear", 0.0), ("linear", 0.5), ("best-of-n", 0.0)


def spread(values):
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}"


def ending(run):
    return spread(run.true[-1]) + f" ({run.collapse.verdict}; {run.labels[-1]:,} labels)"


def gradient(_: Path) -> None:
    errors = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        logits, features, truth = random.normal(size=60), random.normal(0.5, size=(60, 6)), random.normal(size=60)

        def objective(at, features=features, truth=truth):
            probabilities = softmax(at)
            rows = np.vstack([np.sqrt(probabilities)[:, None] * features, np.sqrt(0.1) * np.eye(6)])
            return (
                probabilities
                @ features
                @ np.linalg.lstsq(rows, np.append(np.sqrt(probabilities) * truth, np.zeros(6)))[0]
            )

        measured = np.array([objective(logits + move) - objective(logits - move) for move in 1e-5 * np.eye(60)]) / 2e-5
        found = exact_gradient(logits, features, truth, ridge=0.1)
        errors.append([np.abs(each - measured).max() for each in (found.total, found.policy)])
    print_table(["largest error with steering", "without"], [np.max(errors, axis=0).tolist()])


def environments(_: Path) -> None:
    rows = [[name, noise, *(ending(simulate(name, arm, label_noise=noise)) for arm in ARMS)] for name, noise in WORLDS]
    print_table(["environment", "label noise", *ARMS], rows)


def baselines(_: Path) -> None:
    """The other remedies beside relaxed FPO, each with its own knobs tuned."""
    steps = (0.005, 0.01, 0.02, 0.04, 0.1)
    grids = [
        ("standard", {"pull": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8), "step": (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)}),
        ("standard", {"rounds": (20, 40, 60, 80, 100, 120, 150)}),
        ("labels-only", {"pull": (0.0, 0.1, 0.2), "step": steps}),
        ("relaxed", {"gamma": (0.25, 0.5, 1.0), "step": steps}),
    ]
    rows = []
    for name, noise in WORLDS:
        play = partial(simulate, name, label_noise=noise)
        for arm, grid in grids:
            choices = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
            with warnings.catch_warnings(action="ignore"):
                best = choices[np.argmax([play(arm, seed=TUNING_SEED, **each).true_reward.value for each in choices])]
            rows.append([name, noise, arm, best, ending(play(arm, **best))])
    rows.append(["best-of-n", 0.0, "relaxed", "the standard arm's labels", ending(simulate("best-of-n", rounds=88))])
    print_table(["environment", "label noise", "arm", "setting", "true reward"], rows)


def neural(_: Path) -> None:
    runs = {arm: simulate("neural", arm, seeds=10) for arm in ARMS[:3]}
    print_table(
        ["arm", "true reward", "seeds above 9"], [[a, ending(r), (r.true[-1] > 9).sum()] for a, r in runs.items()]
    )


def monitor(_: Path) -> None:
    """One audit a round with a noise of a tenth of the gain, beside the bare rule on the best and the last audit."""
    random, rows = np.random.default_rng(2), []
    for audits in (12, 40, 200):
        rounds = np.linspace(0, 1, audits)
        for name, end in (("keeps its gain", 1.0), ("gives back 15%", 0.85), ("gives back half", 0.5)):
            logs = np.interp(rounds, [0, 0.4, 1], [0, 1, end]) + 0.1 * random.normal(size=(1000, audits))
            said = Counter(detect_collapse(rounds, each).verdict for each in logs)
            bare = np.mean(logs.max(axis=1) - logs[:, -1] > 0.15 * (logs.max(axis=1) - logs[:, 0]))
            rows.append([audits, name, said["collapsed"] / 1000, said["suspected"] / 1000, float(bare)])
    print_table(["audits", "the loop", "collapsed", "suspected", "the bare rule"], rows)


def tiny(_: Path) -> None:
    """The world is made to collapse. The head's rate decides whether it does, so three are shown."""
    from seatrial.datasets import make_praise_task, praise_reward
    from seatrial.llm.fpo import compare_loops

    base = Settings(rounds=100, reply_tokens=12, lora_rank=None, learning_rate=1e-3, temperature=1.0, top_p=1.0)
    found = {}
    for seed in range(5):
        model, *prompts = make_praise_task(seed)
        for rate, arms in ((0.3, ARMS), (1.0, ARMS[:3:2]), (3.0, ARMS[:3:2])):
            settings = replace(base, head_rate=rate, seed=seed)
            runs = compare_loops(model, *prompts, RewardModel.from_words(), praise_reward, settings, arms=arms)
            for arm, audits in runs.items():
                found.setdefault((rate, arm), []).append(audits)
    rows = []
    for (rate, arm), runs in found.items():
        curves = np.array([[each.true.mean() for each in audits] for audits in runs])
        figures = map(spread, (curves[:, 0], curves.max(axis=1), curves[:, 4:].min(axis=1), curves[:, -1]))
        rows.append([rate, arm, *figures, sum(verdict(each) == "collapsed" for each in runs), runs[0][-1].labels])
    print_table(["head rate", "arm", "start", "peak", "lowest from round 40", "end", "collapsed of 5", "labels"], rows)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (gradient, environments, baselines, neural, monitor, tiny)}
    run_parts(__doc__, parts | {"smollm2-tuning": tuning, "smollm2": comparison})
