"""One frozen model under several LoRA adapters, each of which builds on those before it."""

import hashlib
from typing import Any, Literal

import torch
from peft import get_peft_model
from torch import nn

from seatrial.engines.devices import seeded
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import Snapshot
from seatrial.engines.sharding import as_if_whole, twin, whole

Channel = Literal["knowledge", "feeling", "policy"]
ADAPTERS: dict[Channel, str] = {"knowledge": "default", "feeling": "feeling", "policy": "policy"}
"""PEFT saves "default" at the top of a folder, where any tool finds it, and the others in folders of their names."""


class Channels:
    """`base` under adapters. It shares the weights of `base`, and leaves that model as it is."""

    def __init__(self, base: LocalModel) -> None:
        self.base, self.peft = base, twin(base.model).eval()

    def __contains__(self, channel: Channel) -> bool:
        return ADAPTERS[channel] in getattr(self.peft, "peft_config", ())

    def add(self, channel: Channel, config: Any, seed: int = 0) -> None:
        """A fresh adapter, which changes nothing until it is trained."""
        with seeded(seed), as_if_whole(self.peft):
            if channel == "knowledge":
                self.peft = get_peft_model(self.peft, config)
            else:
                self.peft.add_adapter(ADAPTERS[channel], config)
        for weight in self.weights(channel).values():
            weight.data = weight.data.float()
        self.peft.eval()

    def use(self, channel: Channel, *, train: bool = False) -> LocalModel:
        """The model with this adapter and those before it switched on, until the next call."""
        names = list(ADAPTERS.values())
        self.peft.base_model.set_adapter(names[: names.index(ADAPTERS[channel]) + 1])
        # PEFT has just made every active adapter trainable.
        self.peft.requires_grad_(False)
        for weight in self.weights(channel).values():
            weight.requires_grad_(train)
        return self.base.with_model(self.peft)

    def weights(self, channel: Channel) -> dict[str, nn.Parameter]:
        ending = f".{ADAPTERS[channel]}.weight"
        return {name: each for name, each in self.peft.named_parameters() if ".lora_" in name and name.endswith(ending)}

    def snapshot(self, channel: Channel) -> Snapshot:
        return Snapshot(self.weights(channel).values())

    def fingerprint(self) -> str:
        """Of what the model knows: a sample of each weight of the base and of the knowledge adapter.

        They are rounded to bfloat16, so that loading the same files in that type or in float32 gives the same.
        """
        total = hashlib.sha256()
        for weight in (*self.base.model.parameters(), *self.weights("knowledge").values()):
            flat = whole(weight).flatten()
            sample = flat[:: (len(flat) // 4096) | 1].to("cpu", torch.bfloat16)
            total.update(sample.view(torch.int16).contiguous().numpy().astype("<i2").tobytes())
        return total.hexdigest()
