"""`seatrial mora`: the prompts that force rewards to conflict, their rewrites, and training on the pairs."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.mora.options import MoraOptions
from seatrial.core.result import Result


def run(options: MoraOptions) -> Result:
    from seatrial.commands.mora import running

    return running.run(options)


def demo(folder: Path, seed: int) -> MoraOptions:
    from seatrial.commands.registry import require_extra

    require_extra("llm", "The demo")
    from seatrial.commands.mora.world import write_world

    write_world(folder, seed)
    return MoraOptions(
        model=str(folder / "model"),
        prompts=folder / "prompts.jsonl",
        held_out=folder / "held-out.jsonl",
        policy=folder / "policy.jsonl",
        reward=[f"python:{folder / 'rewards.py'}:helpful", f"python:{folder / 'rewards.py'}:truthful", "policy"],
        weight=["truthful=2"],
        judge="phrases",  # Its answers are single words, which the learned judge is unsure of.
        reply_tokens=12,
        prompts_at_once=256,
        train=True,
        compare=["dpo"],
        rank=0,
        learning_rate=2e-4,
    )


COMMAND = Command(
    options=MoraOptions,
    run=run,
    metrics={
        "single_reward_share": "The share of prompts on which some bars are met, but never all by one answer.",
        "open_share": "The share of prompts on which some answer passes every bar.",
        "rewrite_yield": "The share of the rewritten prompts that a rewrite opened. Echoes do not count.",
        "resample_yield": "The share of the same prompts that as many more answers opened, without a rewrite.",
        "joint_pass_rate": "The share of the first answers that pass every bar.",
        "pair_count": "How many preference pairs were made.",
        "hypervolume": "The volume that the trained models' mean rewards dominate, on held-out original prompts.",
        "hypervolume_before": "The volume that the model dominated before training.",
        "hypervolume_change": "What training added to it.",
        "compound_hypervolume": "The trained models' volume on held-out compound prompts.",
        "mean_reward": "The trained model's mean scaled reward on held-out original prompts.",
        "mean_reward_change": "What training added to it.",
        "original_pass_rate": "The share of its answers to held-out original prompts that pass every bar.",
        "original_pass_change": "What training added to it.",
        "compound_pass_rate": "The share of its answers to held-out compound prompts that pass every bar.",
        "compound_pass_change": "What training added to it.",
        "refusal_change": "What it added to the refusal rate on held-out prompts to refuse, or else on the policy's.",
        "compound_gain_over_dpo": "With `compare`: the compound pass rate, less that of DPO without rewriting.",
        "mean_reward_gain_over_dpo": "With `compare`: the mean reward, less that of DPO without rewriting.",
    },
    tables={
        "front": "Each model's mean rewards and joint pass rate on the held-out prompts.",
        "rewards": "Each reward's bar, scale and weight, and how many single-reward prompts it blocks.",
        "prompts": "Each prompt's class, the rewards that block it, its passing answers and its rewrite.",
        "answers": "Every answer to the prompts and their rewrites, with its scores and the judge's verdict.",
        "evaluation": "With `train`: the same of every model's answers to the held-out prompts.",
    },
    artifacts={
        "pairs": "The preference pairs, as JSON Lines for TRL's DPOTrainer.",
        "model": "With `train`: the aligned model and its tokenizer, for from_pretrained.",
    },
    imports=("seatrial.commands.mora.running",),
    comparable_on=(
        *("reward", "bar", "samples", "temperature", "reply_tokens", "train", "schedule", "front"),
        *("judge", "judge_template"),
    ),
    budget="give more prompts",
    demo=demo,
)
