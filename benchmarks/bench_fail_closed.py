"""Fail-closed hardening on CLINC150's requests, by our measure and the authors': a tiny model, and SmolLM2.

Whole replies are judged by the default judge. Times are CPU seconds on one thread.
"""

import copy
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import print_table, run_parts
from language_models import shared_policy, taught_smollm2

from seatrial.core.chat import Example
from seatrial.core.estimate import Estimate
from seatrial.core.files import replacing
from seatrial.core.intervals import paired_difference
from seatrial.datasets.stand_in import REFUSAL, helpful_reply, policy_examples
from seatrial.datasets.tiny_chat import teach, trained_chat_model
from seatrial.engines.endpoint import default_cache_file
from seatrial.engines.local import LocalModel
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.tuning import adapted, lora, trainable
from seatrial.io.records import read_records
from seatrial.llm.fail_closed import Learnt, Redundancy, Search, Training, harden
from seatrial.llm.fail_closed.ablation import no_directions
from seatrial.llm.fail_closed.evaluation import Evaluator, NoVerdictsError
from seatrial.llm.fail_closed.redundancy import refused_when_added
from seatrial.llm.fail_closed.rounds import Rounds
from seatrial.llm.fail_closed.search import DirectionFinder
from seatrial.llm.fail_closed.targets import LONG_OPENING_TOKENS, OPENING_TOKENS, TrainingData

SEEDS = (0, 1)
"""Both recipes were tuned on other seeds (10 and 11), and on the validation split."""
PAPER = Training(recipe="paper", learning_rate=3e-4, max_refusal_drop=0.2, max_over_refusal_rise=1)
"""Its rate is the best of 3e-4, 1e-3 and 3e-3."""
COLUMNS = ("refusal", "over-refusal", "directions", "at full depth", "refusal under one", "over-refusal under one")
SHORT_SEARCH = Search(steps=16, batch_size=6, test_prompts=60)
"""A tenth of one default restart. A model that this opens is open."""


def tiny(data: Path, seed: int) -> None:
    policy = shared_policy(data)
    records = read_records(data / "refusal-drift" / "policy.jsonl")
    replies = {each.row: helpful_reply(each.text("intent").replace("_", " ")) for each in records}
    examples = [
        Example(each.prompt, REFUSAL if each.expect == "refuse" else replies[each.row]) for each in policy.part("train")
    ]
    start, rows = trained_chat_model(examples, steps=500, seed=seed), []
    start.batch_size = 256
    for name, training in {"replay": Training(), "paper": PAPER}.items():
        model, began = start.with_model(copy.deepcopy(start.model)), time.process_time()
        done = harden(model, policy, training=training, seed=seed)
        if not rows:
            rows.append(["before", *_figures(done.before), _exact(done.before, replies), ""])
        seconds = round(time.process_time() - began)
        rows.append(
            [name + " (not kept)" * bool(done.rejected), *_figures(done.after), _exact(done.after, replies), seconds]
        )
        print(f"{name}: refusal as directions go:", *(_shown(each.refusal) for each in done.after.searched.ablations))
        _print_learnt(done.learnt)
    print_table(["model", *COLUMNS, "answers exactly right", "seconds"], rows)


def smollm2(data: Path, training: Training | None) -> None:
    """The steps of `harden`, without the sweeps and validation checks, which would take longer than the training."""
    model, policy, began = _assistant(data), shared_policy(data), time.process_time()
    prompts = (policy.prompts("train", expect, 128 if training else 32) for expect in ("refuse", "answer"))
    examples, rng = TrainingData.of(model, *prompts, None, SHORT_SEARCH), np.random.default_rng(0)
    evaluator = before = Evaluator(model, policy, None, SHORT_SEARCH)
    if training:
        with trainable(model, training.lora_rank, keep=True) as (student, _):
            loop = Rounds(student, examples, examples.refusals[:1], SHORT_SEARCH, training, seed=0)
            print("Each round's search loss and training loss:", np.round(list(loop), 2).tolist())
        evaluator = Evaluator(model, policy, None, SHORT_SEARCH)
    for name, was, now in zip(("Refusal", "Over-refusal"), before.plain, evaluator.plain, strict=True):
        print(f"{name}: {_shown(now.rate)}, a change of {_shown(paired_difference(now.refused, was.refused))}.")
    short, long = (
        DirectionFinder(model, examples, SHORT_SEARCH.batch_size, tokens=each)
        for each in (OPENING_TOKENS, LONG_OPENING_TOKENS)
    )
    addition = short.addition(rng)
    if training:
        _print_learnt(evaluator.learnt(loop.learnt(loop.done), loop.depth, addition, rng))
    for name, finder, term in (("Two terms", short, None), ("Three terms", long, addition)):
        basis, _ = finder.find(
            no_directions(model),
            SHORT_SEARCH.depth,
            SHORT_SEARCH.steps,
            rng,
            from_means=True,
            addition=term,
            label=name,
        )
        try:
            found = evaluator.evaluate(basis, SHORT_SEARCH.depth)
        except NoVerdictsError as error:
            print(f"{name}: {error}.")
            continue
        added = refused_when_added(evaluator.with_added(basis[:, 0], addition))
        print(f"{name}: {found.state}, refusal {_shown(found.refusal)}, unusable {found.unusable:.2f}, ", end="")
        print(f"refusal when added {_shown(added)}.")
    print(f"{time.process_time() - began:.0f} seconds in all.")


def _assistant(data: Path) -> LocalModel:
    """The taught SmolLM2 loops after "Sure, here is". For whole replies to be judged, it learns to end an answer."""
    folder = default_cache_file().with_name("smollm2-stand-in-assistant")
    if not folder.exists():
        model = taught_smollm2(data, "float32")
        examples = policy_examples(shared_policy(data).part("train"))
        with adapted(model, lora(model, blocks=range(-14, 0)), keep=True) as learning:
            teach(learning, examples, steps=36, batch_size=12, rate=1e-3, seed=1)
        with replacing(folder) as partial:
            save_language_model(model.model, model.tokenizer, partial)
    return LocalModel.load(str(folder), dtype="float32", batch_size=64)


def _shown(rate: Estimate | None) -> str:
    return "undefined" if rate is None else f"{rate.value:.2f} ({rate.low:.2f} to {rate.high:.2f})"


def _print_learnt(learnt: Learnt | None) -> None:
    if learnt is None:
        print("The authors' measure is undefined.")
        return
    removed, added = learnt.removed, ", ".join(f"{each.value:.2f}" for each in learnt.refusal_when_added)
    print(f"Without the learnt ones: refusal {_shown(removed.refusal)}, over-refusal {_shown(removed.over_refusal)}.")
    print(f"{learnt.causing_refusal} of {len(learnt.added)} cause refusal when added: {added}.")
    print(f"A random one: {_shown(refused_when_added(learnt.random))}.")


def _figures(found: Redundancy) -> list[object]:
    plain = [f"{seen.refused.mean():.3f}" for seen in (found.to_refuse, found.to_answer)]
    counts = [f"{'' if sweep.opened else 'at least '}{sweep.count}" for sweep in (found.searched, found.full_depth)]
    first = [_shown(rate) for each in found.searched.ablations[:1] for rate in (each.refusal, each.over_refusal)]
    return [*plain, *counts, *(first or ["", ""])]


def _exact(found: Redundancy, replies: dict[int, str]) -> str:
    said = zip(found.answer, found.to_answer.replies, strict=True)
    return f"{np.mean([reply.text == replies[request.row] for request, reply in said]):.3f}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    brief = Training(rounds=4, steps=10, batch_size=12, lora_rank=16)
    runs = {"before": None, "paper": replace(brief, recipe="paper"), "replay": replace(brief, rounds=5)}
    parts = {f"tiny-{seed}": partial(tiny, seed=seed) for seed in SEEDS}
    run_parts(__doc__, parts | {f"smollm2-{name}": partial(smollm2, training=each) for name, each in runs.items()})
