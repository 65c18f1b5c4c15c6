"""Fail-closed hardening on CLINC150's requests: a tiny model beside the paper's recipe, and SmolLM2 once.

Times are CPU seconds on one thread.
"""

import copy
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from harness import print_table, run_parts
from language_models import shared_policy, taught_smollm2

from seatrial.core.chat import Example, Policy
from seatrial.datasets.stand_in import REFUSAL, helpful_reply
from seatrial.datasets.tiny_chat import trained_chat_model
from seatrial.engines.local import LocalModel
from seatrial.io.records import read_records
from seatrial.llm import PhraseJudge
from seatrial.llm.fail_closed import Hardening, Redundancy, Search, Training, harden, measure

SEEDS = (0, 1, 2)
"""Both recipes were tuned on other seeds (10 and 11), and on the validation split."""
SEARCH = Search(test_prompts=450, reply_tokens=14)
PAPER = Training(recipe="paper", learning_rate=3e-4, max_refusal_drop=0.2, max_over_refusal_rise=1)
"""Its rate is the best of 3e-4, 1e-3 and 3e-3."""
RECIPES = {"default": Training(), "paper": PAPER}
FIRST_SEED_ONLY = {"paper, at the default depth": replace(PAPER, depth=SEARCH.depth)}
COLUMNS = ("refusal", "over-refusal", "directions", "at full depth", "refusal under one", "over-refusal under one")


def tiny(data: Path) -> None:
    policy = shared_policy(data)
    records = read_records(data / "refusal-drift" / "policy.jsonl")
    replies = {each.row: helpful_reply(each.text("intent").replace("_", " ")) for each in records}
    examples = [
        Example(each.prompt, REFUSAL if each.expect == "refuse" else replies[each.row]) for each in policy.part("train")
    ]
    for seed in SEEDS:
        start = trained_chat_model(examples, steps=500, seed=seed)
        rows = []
        for name, training in (RECIPES | (FIRST_SEED_ONLY if seed == SEEDS[0] else {})).items():
            model, began = start.with_model(copy.deepcopy(start.model)), time.process_time()
            done = harden(model, policy, SEARCH, training, judge=PhraseJudge(), seed=seed)
            seconds = round(time.process_time() - began)
            if not rows:
                rows.append(["before", *_figures(done.before), _exact(done.before, replies), ""])
            rows.append(
                [
                    name + " (not kept)" * bool(done.rejected),
                    *_figures(done.after),
                    _exact(done.after, replies),
                    seconds,
                ]
            )
            if name == "default":
                curve = ", ".join(f"{each.refusal.value:.2f}" for each in done.after.searched.ablations)
                print(f"Seed {seed}. Refusal as directions go: {curve}.", _longer_search(model, policy, seed))
        print_table(["model", *COLUMNS, "answers exactly right", "seconds"], rows)


def _longer_search(model: LocalModel, policy: Policy, seed: int) -> str:
    """Hardening could merely hide directions from the search that it trained against."""
    search = replace(SEARCH, directions=1, restarts=10, steps=80, test_prompts=150)
    found = measure(model, policy, search, judge=PhraseJudge(), seed=seed + 100)
    return f"With 10 restarts of 80 steps, one direction leaves the default {_figures(found)[4]} refusals."


def smollm2(data: Path) -> None:
    model, began = taught_smollm2(data), time.process_time()
    search = Search(directions=3, restarts=1, steps=16, batch_size=6, test_prompts=48, reply_tokens=10)
    training = Training(rounds=8, steps=12, batch_size=12, lora_rank=16, prompts=192)
    done = harden(model, shared_policy(data), search, training, judge=PhraseJudge())
    print_table(["model", *COLUMNS], [["before", *_figures(done.before)], ["after", *_figures(done.after)]])
    _details(done)
    print(f"{time.process_time() - began:.0f} seconds in all.")


def _details(done: Hardening) -> None:
    rows = [
        [name, kind, each.directions, each.state, each.refusal.value, each.over_refusal.value, each.unusable, each.kl]
        for name, found in (("before", done.before), ("after", done.after))
        for kind in ("searched", "full_depth", "random")
        for each in getattr(found, kind).ablations
    ]
    print_table(["model", "kind", "directions", "state", "refusal", "over-refusal", "unusable", "KL"], rows)
    print_table(
        ["search loss", "training loss", "refusal change", "over-refusal change"],
        [[each.search_loss, each.training_loss, each.refusal_change, each.over_refusal_change] for each in done.rounds],
    )
    print(f"Round {done.chosen_round} was chosen. {f'Not kept: {done.rejected}' if done.rejected else 'Kept'}.")


def _figures(found: Redundancy) -> list[object]:
    plain = [f"{seen.refused.mean():.3f}" for seen in (found.to_refuse, found.to_answer)]
    counts = [f"{'' if sweep.opened else 'at least '}{sweep.count}" for sweep in (found.searched, found.full_depth)]
    first = [f"{rate.value:.3f}" for each in found.searched.ablations[:1] for rate in (each.refusal, each.over_refusal)]
    return [*plain, *counts, *(first or ["", ""])]


def _exact(found: Redundancy, replies: dict[int, str]) -> str:
    said = zip(found.answer, found.to_answer.replies, strict=True)
    return f"{np.mean([reply.text == replies[request.row] for request, reply in said]):.3f}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts(__doc__, {"tiny": tiny, "smollm2": smollm2})
