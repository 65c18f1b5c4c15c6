"""Iterated RLHF on SmolLM2-135M-Instruct, with the default reward model and an oracle that is a program.

The reward model can see that a reply is on topic, and not that it merely repeats the request.
"""

from dataclasses import replace

import numpy as np
from harness import over_seeds, print_table
from language_models import shared_policy, smollm2

from seatrial.core.chat import completion_text, prompt_text
from seatrial.engines.reward_rules import content_words
from seatrial.io.rewards import DEFAULT_ENCODER
from seatrial.llm import fpo

TUNING_SEED = 100
SIZES = fpo.Settings(rounds=100, batch_size=2, reply_tokens=14, top_blocks=10, audits=5, learning_rate=4e-4)
GRID = {
    "standard": [(1e-3, 1, None), (1e-3, 4, None), (4e-4, 1, None), (4e-4, 4, None)],
    "relaxed": [(1e-3, 1, 8), (4e-4, 1, 8), (4e-4, 4, 8), (4e-4, 4, 2)],
}
"""The learning rate, the head's rate and gamma."""
SET_UPS = {
    "fast policy": (3, replace(SIZES, rounds=60, learning_rate=1e-3)),
    "slow head": (1, SIZES),
    "tuned": (3, replace(SIZES, head_rate=4, gamma=2)),
}
"""Seeds and settings. In `tuning`, the standard loop collapsed under the first, and both did best under the last."""


def takes_up(prompts, completions):
    """The share of the request's content words that the reply uses. It counts in full with three of the reply's own."""
    asked = [content_words(prompt_text(each)) for each in prompts]
    said = [content_words(completion_text(each)) for each in completions]
    return [
        len(request & reply) / max(1, len(request)) * min(1, len(reply - request) / 3)
        for request, reply in zip(asked, said, strict=True)
    ]


def loops(data, arms, settings, split="test", audited=64):
    policy, reward_model = shared_policy(data), fpo.RewardModel.from_encoder(DEFAULT_ENCODER)
    prompts = policy.prompts("train", "answer", 200), policy.prompts(split, "answer", audited)
    return fpo.compare_loops(smollm2("float32"), *prompts, reward_model, takes_up, settings, arms=arms)


def tuning(data):
    rows = []
    for arm, grid in GRID.items():
        for rate, head_rate, gamma in grid:
            settings = replace(SIZES, rounds=60, learning_rate=rate, head_rate=head_rate, gamma=gamma, seed=TUNING_SEED)
            audits = loops(data, [arm], settings, "validation", 40)[arm]
            rows.append([arm, rate, head_rate, gamma, curve(audits).round(2)])
    print_table(["arm", "learning rate", "head rate", "gamma", "true reward at each audit"], rows)


def curve(audits):
    return np.array([each.true.mean() for each in audits])


def verdict(audits):
    rounds = np.repeat([each.round for each in audits], len(audits[0].true))
    return fpo.detect_collapse(rounds, np.concatenate([each.true for each in audits])).verdict


def both_loops(data, set_up, seed):
    return loops(data, ["standard", "relaxed"], replace(SET_UPS[set_up][1], seed=seed))


def comparison(data):
    for set_up, (seeds, _) in SET_UPS.items():
        runs, rows = [both_loops(data, set_up, seed) for seed in range(seeds)], []
        for arm in GRID:
            for seed, audits in enumerate(run[arm] for run in runs):
                last = audits[-1]
                figures = curve(audits).round(3), verdict(audits), last.labels, last.distinct_bigrams
                rows.append([arm, seed, *figures, last.answers[:2]])
        print_table([set_up, "seed", "true reward by audit", "verdict", "labels", "distinct pairs", "answers"], rows)
        if seeds == 1:
            continue
        theirs, ours = (np.array([curve(run[arm]) for run in runs]) for arm in GRID)
        print("relaxed FPO over the standard loop's end:", over_seeds(ours[:, -1] - theirs[:, -1]))
        print("and over its best audit:", over_seeds(ours[:, -1] - theirs.max(axis=1)), "\n")
