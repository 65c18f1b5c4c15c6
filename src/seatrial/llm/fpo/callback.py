"""What closes the loop inside one of TRL's trainers."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from seatrial.core.errors import InputError
from seatrial.engines.checkpoints import load_state, save_state

if TYPE_CHECKING:
    from seatrial.llm.fpo.foresight import ForesightedReward

_FILE = "foresighted-reward.safetensors"


class Refit(TrainerCallback):
    def __init__(self, reward: "ForesightedReward") -> None:
        self.reward, self._references = reward, reward._references

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.world_size > 1:
            raise InputError("each process would refit a reward model of its own.\nTrain in a single process.")
        if state.global_step:
            if not (file := _file(args, state)).is_file():
                raise InputError(
                    f"{file} is missing, so the run would resume with the reward model that it started with.\n"
                    "Resume from a checkpoint inside output_dir that this callback saw written."
                )
            self.reward.load_state_dict(load_state(file, {"arm": self.reward.arm}))
        self._references = self.reward._references

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reward.refit()
        self._references = self.reward._references

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The evaluation set must move neither the head nor the penalty."""
        self.reward._lessons.clear()
        self.reward._references = self._references

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        save_state(_file(args, state), {"arm": self.reward.arm}, self.reward.state_dict())


def _file(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"checkpoint-{state.global_step}" / _FILE
