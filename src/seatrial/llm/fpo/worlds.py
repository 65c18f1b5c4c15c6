"""Worlds whose true utility is known. An answer is a vector, and the first axis of every array is the seed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from seatrial.llm.fpo.penalty import NEEDS_LABELS, Arm, Floats, overconfidence, penalty, self_influence


@dataclass(frozen=True, slots=True)
class Bump:
    """U(y) = height exp(-sharpness |y - t|²), where t is `target` on the first `used` of `size` axes, and else 0."""

    height: float
    sharpness: float
    target: float
    used: int
    size: int

    @property
    def axes(self) -> Floats:
        return (np.arange(self.size) < self.used).astype(np.float64)

    def __call__(self, answers: Floats) -> Floats:
        return self.height * np.exp(-self.sharpness * np.sum((answers - self.target * self.axes) ** 2, axis=-1))


class World:
    """One arm's policy and reward model. Every arm makes the same draws, whether it uses them or not."""

    utility: ClassVar[Bump]
    rounds: ClassVar[int]
    gammas: ClassVar[Mapping[Arm, float]]
    """Its arms, and the weight of each one's penalty."""
    defaults: ClassVar[tuple[float, float]]
    """The policy's step size, and the weight of its pull to the start."""

    def __init__(
        self, randoms: Sequence[np.random.Generator], arm: Arm, gamma: float, step: float, pull: float, noise: float
    ) -> None:
        self.randoms, self.arm, self.gamma, self.step, self.pull, self.noise = randoms, arm, gamma, step, pull, noise
        self.mean = np.zeros((len(randoms), self.utility.size))
        self.labels = 0

    def run(self, rounds: int) -> Iterator[Floats]:
        """Yields each seed's mean penalty size: 0 once the reward model is set up, and then after each round."""
        raise NotImplementedError

    def proxy(self) -> Floats:
        """The reward model's score of the policy's mean answer."""
        raise NotImplementedError

    def slopes(self) -> tuple[Floats, Floats] | None:
        """The exact policy gradient and steering gradient, away from the start. `None` without a closed form."""
        return None

    def draw(self, *shape: int) -> Floats:
        return np.stack([each.standard_normal(shape) for each in self.randoms])

    def label(self, answers: Floats) -> Floats:
        return self.utility(answers) + self.noise * self.draw(*answers.shape[1:-1])


class Linear(World):
    """A Gaussian policy that climbs a linear reward model, which is refitted by least squares."""

    utility, rounds, defaults = Bump(10, 0.3, 2.0, 3, 50), 300, (0.02, 0.2)
    gammas: ClassVar = {"standard": 0.0, "practical": 0.1, "relaxed": 0.5, "labels-only": 0.0}
    _DRAWS, _SPREAD = 8, 0.1

    def run(self, rounds: int) -> Iterator[Floats]:
        self.weights = self.utility.axes + 0.1 * self.draw(self.utility.size)
        yield np.zeros(len(self.mean))
        for _ in range(rounds):
            moves = self.draw(self._DRAWS, self.utility.size)
            answers = self.mean[:, None] + self._SPREAD * moves
            labels, influence = self.label(answers), np.sum(answers**2, axis=-1)
            error = np.sum(answers * self.weights[:, None], axis=-1) - labels
            if self.arm == "relaxed":
                influence = influence / influence.mean(axis=1, keepdims=True)
            penalties = self.gamma * penalty(self.arm, influence, error)
            uphill = self._slope(labels, moves) if self.arm == "labels-only" else self.weights
            self.mean = self.mean + self.step * (uphill - self.pull * self.mean - self._slope(penalties, moves))
            self.weights = 0.9999 * self.weights - 0.01 * np.mean(error[..., None] * answers, axis=1)
            self.labels += self._DRAWS
            yield np.abs(penalties).mean(axis=1)

    def proxy(self) -> Floats:
        return np.sum(self.weights * self.mean, axis=-1)

    def slopes(self) -> tuple[Floats, Floats]:
        policy, steering = self.gradients(self.mean)
        distance = np.linalg.norm(self.mean, axis=-1, keepdims=True)
        outwards = self.mean / np.where(distance > 0, distance, 1)
        return np.sum(policy * outwards, axis=-1), np.sum(steering * outwards, axis=-1)

    @classmethod
    def gradients(cls, mean: Floats) -> tuple[Floats, Floats]:
        """The two parts of the gradient of J = w · mean, where w = H⁻¹ b is the reward model refitted to the end.

        For y ~ N(mean, s² I), H = E[y yᵀ] = mean meanᵀ + s² I, and b = E[U y] is a Gaussian integral. The policy
        gradient is w, and the steering gradient (dw / d mean)ᵀ mean.
        """
        bump, variance = cls.utility, cls._SPREAD**2
        widening, towards = 1 + 2 * bump.sharpness * variance, bump.target * bump.axes - mean

        def dot(first: Floats, second: Floats) -> Floats:
            return np.sum(first * second, axis=-1, keepdims=True)

        rate = bump.sharpness / widening
        utility = bump.height * widening ** (-bump.size / 2) * np.exp(-rate * dot(towards, towards))
        moment = utility * (mean + 2 * rate * variance * towards)
        lever = mean / (dot(mean, mean) + variance)  # H⁻¹ mean
        weights = (moment - lever * dot(mean, moment)) / variance
        through_labels = 2 * rate * towards * dot(lever, moment) + utility * lever / widening
        return weights, through_labels - lever * dot(mean, weights) - weights * dot(mean, lever)

    def _slope(self, scores: Floats, moves: Floats) -> Floats:
        """The policy gradient from sampled scores alone: no labeller gives the gradient of U."""
        advantages = scores - scores.mean(axis=1, keepdims=True)
        return np.sum(advantages[..., None] * moves, axis=1) / ((self._DRAWS - 1) * self._SPREAD)


class BestOfN(World):
    """The language loop in miniature: imitate the best of 8, and refit a Bradley-Terry model on it."""

    utility, rounds, defaults = Bump(4, 0.15, 1.5, 2, 10), 400, (0.1, 0.0)
    gammas: ClassVar = {"standard": 0.0, "practical": 0.1, "relaxed": 1.0, "labels-only": 0.0}
    _DRAWS, _SPREAD = 8, 0.3

    def run(self, rounds: int) -> Iterator[Floats]:
        self.weights = self.utility.axes + 0.3 * self.draw(self.utility.size)
        seeds = np.arange(len(self.mean))
        yield np.zeros(len(seeds))
        for _ in range(rounds):
            drawn = self._SPREAD * self.draw(self._DRAWS + 1, self.utility.size)
            drawn[:, :-1] += self.mean[:, None]
            answers, reference = drawn[:, :-1], drawn[:, -1:]
            labels, rewards = self.label(drawn), np.sum(drawn * self.weights[:, None], axis=-1)
            error = overconfidence(rewards[:, :-1] - rewards[:, -1:], labels[:, :-1] - labels[:, -1:])
            penalties = self.gamma * penalty(self.arm, self_influence(answers, reference), error)
            scores = (labels if self.arm == "labels-only" else rewards)[:, :-1] - penalties
            won = seeds, np.argmax(scores - self.pull / 2 * np.sum(answers**2, axis=-1), axis=1)
            self.weights = self.weights - 0.02 * error[won][:, None] * (answers[won] - reference[:, 0])
            self.mean = self.mean + self.step * (answers[won] - self.mean)
            self.labels += 1 + (self._DRAWS if self.arm in NEEDS_LABELS else 1)
            yield np.abs(penalties[won])

    def proxy(self) -> Floats:
        """Such a model knows only differences, so it is anchored at the starting policy's true score."""
        return np.sum(self.weights * self.mean, axis=-1) + self.utility(np.zeros(self.utility.size))
