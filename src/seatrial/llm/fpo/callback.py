"""What closes the loop inside one of TRL's trainers."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from seatrial.core.errors import InputError
from seatrial.engines.checkpoints import Checkpoints

_FILE = "foresighted-reward.safetensors"


class Refit(TrainerCallback):
    def __init__(self, reward: Any) -> None:
        """`reward` is the `ForesightedReward` that makes this callback."""
        self.reward = reward

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.world_size > 1:
            raise InputError("each process would refit a reward model of its own.\nTrain in a single process.")
        if state.global_step:
            checkpoint = self._checkpoint(args, state)
            if (saved := checkpoint.load()) is None:
                raise InputError(
                    f"{checkpoint.file} is missing, so the run would resume with its first reward model.\n"
                    "Resume from a checkpoint inside output_dir that this callback saw written."
                )
            self.reward.load_state_dict(saved)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reward.refit()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The evaluation set must move neither the head nor the penalty."""
        self.reward._discard()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpoint(args, state).save(self.reward.state_dict())

    def _checkpoint(self, args: Any, state: Any) -> Checkpoints:
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        return Checkpoints(folder / _FILE, identity={"arm": self.reward.arm})
