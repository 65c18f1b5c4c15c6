"""A tiny model that has begun to learn the rule-discovery games, which the assistant cannot play."""

from pathlib import Path

from seatrial.datasets import make_game_player


def prepare(build: Path) -> None:
    player = make_game_player(steps=300, tests=5, layers=2, width=48, batch_size=8, guesses="given")
    player.model.save_pretrained(build / "player")
    player.tokenizer.save_pretrained(build / "player")
