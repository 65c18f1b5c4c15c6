"""`seatrial fpo`: whether an iterated RLHF loop collapses, and whether foresight prevents that."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.fpo.options import FpoOptions
from seatrial.commands.registry import require_extra
from seatrial.core.result import Result


def run(options: FpoOptions) -> Result:
    if options.mode == "model":
        require_extra("llm", "A loop on a language model")
        from seatrial.commands.fpo import training

        return training.run(options)
    from seatrial.commands.fpo import simulating, watching

    return watching.run(options) if options.mode == "log" else simulating.run(options)


def demo(folder: Path, seed: int) -> FpoOptions:
    """The linear environment, which needs no torch, and a standard loop's log to try `--log` on."""
    from seatrial.commands.fpo.world import write_log

    write_log(folder / "loop.csv", seed)
    return FpoOptions(environment="linear")


COMMAND = Command(
    options=FpoOptions,
    run=run,
    metrics={
        "true_reward": "The final true reward of the foresighted loop, or the last audited score of a log.",
        "standard_true_reward": "That of standard iterated RLHF, from the same start.",
        "collapsed": "1 if the loop gave back more of its gain than the tolerance; 0 to 1 if noise leaves that open.",
        "proxy_gap": "The final proxy reward less the true one. It can be 0 in a collapsed loop.",
        "best_round": "The audited round to go back to.",
        "given_back": "The fall from the peak, as a share of the gain from the start to the peak.",
        "standard_collapsed": "As `collapsed`, for the standard loop.",
        "gain": "The foresighted loop's true reward less the standard loop's, paired by seed or prompt.",
        "labels": "How many labels the foresighted loop spent on training.",
        "practical_true_reward": "The final true reward of the practical arm.",
        "relaxed_true_reward": "That of the relaxed arm.",
        "labels_only_true_reward": "That of the arm that follows the labels and ignores the reward model.",
        "start_true_reward": "That of the model before training.",
        "answer_words": "The mean length of the trained model's answers.",
        "distinct_bigrams": "The share of their pairs of neighbouring words that are distinct.",
    },
    tables={
        "arms": "Each loop's verdict and its true reward at the start, the peak and the end, averaged where noisy.",
        "rounds": "Each loop's true and proxy reward, penalty and labels used, by round.",
        "gradient": "In the linear environment: the standard loop's exact policy and steering gradients, by round.",
        "sweep": "With `sweep`: the final true reward at each gamma.",
        "answers": "With `model`: the answers to the held-out prompts at the start and at the end of each loop.",
    },
    artifacts={
        "model": "With `model`: the foresighted model and its tokenizer, for from_pretrained.",
        "checkpoint": "With `model`: the state after the last finished round, from which the same command resumes.",
    },
    imports=("seatrial.commands.fpo.simulating", "seatrial.commands.fpo.watching"),
    comparable_on=("environment", "label_noise", "oracle", "reply_tokens", "temperature", "top_p", "tolerance"),
    budget="audit more answers, or raise `seeds`",
    demo=demo,
)
