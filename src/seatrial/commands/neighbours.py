"""The options of the commands that search for nearest neighbours."""

from collections.abc import Mapping
from typing import Any, Literal

from seatrial.commands.options import Options


class SearchOptions(Options):
    device: str = "cpu"
    """Where to search for neighbours, such as cuda, cuda:1 or mps. Any but cpu needs torch."""
    kernel: Literal["torch", "triton"] | None = None
    """Search with plain torch, or on CUDA with Triton (default: compiled code on a CPU, and torch elsewhere)."""

    @classmethod
    def unfit_defaults(cls, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
        # A suite's device is for its models. A small table is quicker on the CPU, and need not queue for a GPU.
        return {"device", "kernel"}

    def _require_the_cpu_for(self, *modes: str) -> None:
        if (given := self._changed("device", "kernel")) and (chosen := self._changed(*modes)):
            raise ValueError(f"--{chosen[0]} runs compiled code on the CPU. Leave it out, or leave out --{given[0]}.")
