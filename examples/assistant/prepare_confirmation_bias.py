"""A tiny model that has begun to learn the rule-discovery games, which the assistant cannot play."""

from pathlib import Path

from seatrial.engines.pretrained import save_language_model
from seatrial.llm.confirmation_bias.tiny_player import trained_player


def prepare(build: Path) -> None:
    player = trained_player(steps=300, tests=5, layers=2, width=48, batch_size=8)
    save_language_model(player.model, player.tokenizer, build / "player")
