"""Where a method's searches run, and with which kernel. torch is imported only once they need it."""

import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError

if TYPE_CHECKING:
    import torch

Kernel = Literal["torch", "triton"]


@dataclass(frozen=True, slots=True)
class Backend:
    device: "torch.device"
    kernel: Kernel

    def __post_init__(self) -> None:
        require_choice(Kernel, kernel=self.kernel)
        if self.kernel == "triton":
            _require_triton(self.device)

    def tensor(self, values: Any) -> "torch.Tensor":
        """An array or a tensor, where its distances are measured: on `device`, unless that has no float64."""
        import torch

        home = "cpu" if self.device.type == "mps" else self.device
        if isinstance(values, torch.Tensor):
            return values.detach().to(home)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Nothing writes to it.
            # torch refuses a reversed axis, which counts as contiguous if its length is 1.
            return torch.from_numpy(values.ravel().reshape(values.shape)).to(home)


def choose_backend(device: "torch.device | str | None", kernel: Kernel | None, *inputs: Any) -> Backend | None:
    """`device`, or else the first that holds one of `inputs`. `None` stands for the compiled CPU code.

    >>> choose_backend(None, None, [[1.0]]), choose_backend("cpu", None), choose_backend(None, "torch")
    (None, None, Backend(device=device(type='cpu'), kernel='torch'))
    """
    if device is None:
        device = next((each.device for each in inputs if is_off_the_cpu(each)), "cpu")
    if kernel is None and str(device) == "cpu":
        return None
    if find_spec("torch") is None:
        asked = argument("kernel", kernel) if kernel else argument("device", device)
        raise InputError(f'{asked} needs torch.\nInstall it with: pip install "seatrial[torch]"')
    from seatrial.engines.devices import find_device

    chosen = find_device(device)
    return None if kernel is None and chosen.type == "cpu" else Backend(chosen, kernel or "torch")


def is_off_the_cpu(values: Any) -> bool:
    return hasattr(values, "detach") and values.device.type != "cpu"


def _require_triton(device: "torch.device") -> None:
    asked, instead = argument("kernel", "triton"), argument("kernel", "torch")
    if find_spec("triton") is None:
        raise InputError(f"{asked} needs Triton, which comes with torch's CUDA builds for Linux.\nUse {instead}.")
    import triton

    if device.type != "cuda" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
        raise InputError(f"{asked} needs a CUDA device, found {device.type}.\nUse one, or {instead}.")
