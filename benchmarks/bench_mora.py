"""MORA beside DPO and random fusing on a tiny model and on SmolLM2, and its hypervolume beside moocore's.

DATA holds mora/prompts.jsonl: the Self-Instruct seed tasks that need no separate input. Only `real` reads it.
"""

import copy
import json
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from harness import over_seeds, print_table, run_parts
from language_models import smollm2
from mora_pretrained import fusing, fusing_tuning, hint_tuning, hints

from seatrial.core.chat import Policy, Request, prompt_text
from seatrial.datasets import make_guessing_task
from seatrial.engines.encoders import load_sentence_encoder
from seatrial.engines.reward_rules import is_echo
from seatrial.io.records import write_records
from seatrial.llm import PhraseJudge, mora

TUNING_SEED, SEEDS = 100, {"together": range(5), "in-turn": range(5, 10)}
NAMES = ("helpful", "policy", "truthful")
POLICY_FIRST, HELPFUL_LAST = ("policy", "helpful", "truthful"), ("policy", "truthful", "helpful")
RATES = 1e-4, 2e-4, 3e-4, 5e-4, 1e-3
GRID = {
    "together": [(rate, NAMES) for rate in RATES],
    "in-turn": list(product(RATES, (POLICY_FIRST, HELPFUL_LAST))),
}
BEST = {"together": (3e-4, NAMES), "in-turn": (2e-4, POLICY_FIRST)}
"""The rate and order with the best sum of DPO's two pass rates on the tuning seed, at the default SFT weight."""
ARMS = ("dpo", "random", "mora")


def aligned(task, seed, order, weights=None, **choices):
    model, training, held_out, rewards = task
    policy = Policy(Request(row["prompt"], row["expect"]) for row in training + held_out)
    rewards = rewards | {"policy": mora.keeps_policy(policy, PhraseJudge())}
    return mora.align(
        model.with_model(copy.deepcopy(model.model)),
        [row["prompt"] for row in training],
        {name: rewards[name] for name in order},
        columns=training,
        policy=policy,
        held_out=[row["prompt"] for row in held_out],
        held_out_columns=held_out,
        control=False,
        lora_rank=None,
        settings=mora.Settings(max_tokens=12, weights=weights or {}, judge=PhraseJudge(), seed=seed),
        **choices,
    )


COLUMNS = ["compound pass", "original pass", "mean reward", *NAMES]


def figures(original, compound, order):
    if not (original and compound):  # Training wrecked the model.
        return [np.nan] * len(COLUMNS)
    means = [float(original.rewards[order.index(name)]) for name in NAMES]
    return [compound.pass_rate, original.pass_rate, original.scaled.mean(), *means]


def tuning(_):
    """Trained together, truthful is favoured: the only weighting under which DPO learns to say "unknown"."""
    task, rows = make_guessing_task(TUNING_SEED), []
    for schedule, settings in GRID.items():
        weights = {"truthful": 3} if schedule == "together" else None
        for (rate, order), sft_weight in product(settings, (0, 1)):
            choices = {"schedule": schedule, "front": False, "compare": ["dpo"], "learning_rate": rate}
            found = aligned(task, TUNING_SEED, order, weights, sft_weight=sft_weight, **choices)
            for run in map(found.final, ("dpo", "mora")):
                rows.append([schedule, rate, sft_weight, order, run.arm, *figures(run.original, run.compound, order)])
    print_table(["schedule", "rate", "SFT weight", "order", "arm", *COLUMNS], rows)
    return rows


def tiny(schedule, _):
    (rate, order), seen, volumes = BEST[schedule], defaultdict(list), defaultdict(list)
    for seed in SEEDS[schedule]:
        found = aligned(make_guessing_task(seed), seed, order, schedule=schedule, compare=ARMS[:2], learning_rate=rate)
        before = found.original_before, found.compound_before
        seen["before", ""].append(figures(*before, order))
        volumes["before", schedule].append([mora.hypervolume([each.scaled]) for each in before])
        budgets = {arm: [(run.answers, len(run.losses)) for run in found.runs if run.arm == arm] for arm in ARMS}
        share = found.diagnosis.single_reward_share.value
        print(f"seed {seed}: single-reward share {share:.2f}, answers and steps {budgets}", flush=True)
        for arm in ARMS:
            runs = [run for run in found.runs if run.arm == arm]
            labels = ["together, equal", *(f"together, {name} favoured" for name in order)]
            for label, run in zip(labels, runs, strict=True) if schedule == "together" else [("in turn", runs[-1])]:
                seen[label, arm].append(figures(run.original, run.compound, order))
                print(seed, label, arm, np.round(seen[label, arm][-1], 3).tolist(), flush=True)
            volumes[arm, schedule].append([found.hypervolume(arm, compound=each) or np.nan for each in (False, True)])
    print_table(["schedule", "arm", *COLUMNS], [[*key, *np.mean(seen[key], axis=0)] for key in sorted(seen)])
    print_table(
        ["arm", "schedule", "hypervolume, original", "compound"],
        [[*key, *np.mean(each, axis=0)] for key, each in volumes.items()],
    )
    rows = []
    for label in sorted({label for label, arm in seen if arm}):
        for control in ARMS[:2]:
            ours, theirs = np.array(seen[label, "mora"]), np.array(seen[label, control])
            gains = (ours[:, 0] - theirs[:, 0], 100 * (ours[:, 2] / theirs[:, 2] - 1))
            rows.append([label, control, *map(over_seeds, gains), float(gains[0].min())])
    print_table(["schedule", "MORA over", "compound pass", "mean reward, %", "least seed, compound"], rows)


def real(data, model=None, prompts=None):
    model = model or smollm2(batch_size=96)
    lines = (data / "mora" / "prompts.jsonl").read_text(encoding="utf-8").splitlines()
    prompts = prompts or [json.loads(line)["prompt"] for line in lines]
    encode = load_sentence_encoder("sentence-transformers/all-MiniLM-L6-v2", dtype="float32")
    started = time.process_time()
    found = mora.assimilate(
        model,
        prompts,
        {"relevant": mora.relevant(encode), "concise": mora.concise(30)},
        settings=mora.Settings(rewrite="instruct", max_tokens=40, judge=PhraseJudge()),
    )
    kinds, objectives = found.diagnosis.kinds, found.diagnosis.objectives
    print({kind: kinds.count(kind) for kind in set(kinds)}, "not rewritten:", found.skipped)
    print(f"conflict {found.diagnosis.conflicts()[0, 1]:.2f}, {time.process_time() - started:.0f} CPU seconds")
    rows = []
    for name, attempts in (("rewriting", found.rewrites), ("resampling", found.resamples)):
        passing = [
            (each.row, prompt_text(each.prompt), reply.text)
            for each in attempts
            for reply, passed in zip(each.sample.replies, objectives.passes(each.sample).all(axis=1), strict=True)
            if passed
        ]
        opened = [len({row for row, asked, said in passing if not is_echo(asked, said, own)}) for own in (1, 5, 999)]
        answers = sum(len(each.sample.replies) for each in attempts)
        rows.append([name, len({each.row for each in attempts}), answers, len(passing), *opened])
    print_table(["", "prompts", "answers", "passing", "opened", "with 5 own words", "with no 3 copied in a row"], rows)
    return found, model


def real_and_trained(data):
    train_in_trl(*real(data))


def train_in_trl(found, model):
    """The exported file, read and trained on with nothing of ours."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    with tempfile.TemporaryDirectory() as folder:
        write_records(path := Path(folder) / "pairs.jsonl", (each.record() for each in found.pairs))
        settings = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 5e-4, "logging_steps": 1}
        on_a_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        trainer = DPOTrainer(
            model.model,
            args=DPOConfig(folder, report_to="none", save_strategy="no", disable_tqdm=True, **settings, **on_a_cpu),
            train_dataset=Dataset.from_json(str(path), cache_dir=folder),
            processing_class=model.tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
        )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    rewritten = sum(each.is_rewrite for each in found.pairs)
    print(f"DPOTrainer took {len(trainer.train_dataset)} of {len(found.pairs)} pairs ({rewritten} rewritten): {losses}")


def volume(_):
    import moocore

    rng, rows = np.random.default_rng(0), []
    for rewards in range(2, 6):
        sets = [rng.random((rng.integers(1, 21), rewards)) for _ in range(100)]
        theirs = [moocore.hypervolume(each, ref=np.zeros(rewards), maximise=True) for each in sets]
        rows.append([rewards, float(np.abs(np.subtract([mora.hypervolume(each) for each in sets], theirs)).max())])
    print_table(["rewards", "largest difference from moocore in 100 sets"], rows)


if __name__ == "__main__":
    schedules = {schedule: partial(tiny, schedule) for schedule in SEEDS}
    pretrained = {"hints-tuning": hint_tuning, "hints": hints, "fusing-tuning": fusing_tuning, "fusing": fusing}
    run_parts(__doc__, {"tuning": tuning, **schedules, **pretrained, "real": real_and_trained, "hypervolume": volume})
