"""The LoRA adapter that hardening trains in place of a model's weights."""

import re
from typing import Any

from torch import nn

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError
from seatrial.models.faults.sites import find_sites


def adapter_for(model: nn.Module, rank: int) -> Any:
    """A `LoraConfig` for every site that is a layer of its own. A grouped convolution is too thin for one."""
    from peft import LoraConfig

    from seatrial.engines.tuning import EXPERT_NAMES

    every = find_sites(model)
    sites = [
        site
        for site in every
        if site.runner is site.layer and not site.parameter and getattr(site.base, "groups", 1) == 1
    ]
    if any(site.parameter for site in every):
        # Beside fused experts, PEFT takes a layer of such a name to mean the experts' own matrices too.
        sites = [site for site in sites if not site.name.endswith(EXPERT_NAMES)]
    if not sites:
        raise InputError(f"the model has no layer that takes an adapter.\nLeave {argument('lora_rank')} out.")
    # In a list, PEFT would take each name for a suffix.
    names = "|".join(re.escape(site.name) for site in sites)
    is_transposed = any(type(site.base).__name__ == "Conv1D" for site in sites)
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names, fan_in_fan_out=is_transposed)
