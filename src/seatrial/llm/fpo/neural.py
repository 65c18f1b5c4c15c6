"""The paper's world with a neural reward model. Its derivatives are written out, so that it needs no torch."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from scipy.special import expit

from seatrial.llm.fpo.penalty import Floats
from seatrial.llm.fpo.worlds import Bump, World

_WIDTH, _POLICY_STEPS, _NEW_LABELS, _REMEMBERED = 32, 15, 5, 50


class Pass:
    """Two softplus layers and a linear one on answers (seeds, n, size), and the reward's slope at each layer."""

    def __init__(self, weights: list[Floats], answers: Floats) -> None:
        self.weights, self.answers = weights, answers
        first, first_bias, second, second_bias, head, head_bias = weights
        low = answers @ first + first_bias
        self.low, self.low_gate = np.logaddexp(0, low), expit(low)
        high = self.low @ second + second_bias
        self.high, self.high_gate = np.logaddexp(0, high), expit(high)
        self.reward = np.sum(self.high * head, axis=-1, keepdims=True) + head_bias
        self.high_slope = head * self.high_gate
        self.low_slope = self.high_slope @ second.swapaxes(1, 2) * self.low_gate

    def answer_slope(self) -> Floats:
        return self.low_slope @ self.weights[0].swapaxes(1, 2)

    def weight_slopes(self, errors: Floats) -> list[Floats]:
        """Of the sum of `errors` times the rewards."""
        low, high = errors * self.low_slope, errors * self.high_slope
        summed = [each.sum(axis=1, keepdims=True) for each in (low, high, errors * self.high, errors)]
        return [self.answers.swapaxes(1, 2) @ low, summed[0], self.low.swapaxes(1, 2) @ high, *summed[1:]]

    def influence(self) -> tuple[Floats, Floats]:
        """|g|², where g is the reward's gradient in all weights, and the gradient of |g|² in the answer."""
        first, second = self.weights[0], self.weights[2]
        answer, low, high, low_slope, high_slope = (
            np.sum(each**2, axis=-1, keepdims=True)
            for each in (self.answers, self.low, self.high, self.low_slope, self.high_slope)
        )
        by_low_slope = 2 * (answer + 1) * self.low_slope
        by_high_slope = 2 * (low + 1) * self.high_slope + (by_low_slope * self.low_gate) @ second
        by_high = 2 * self.high * self.high_gate + by_high_slope * self.high_slope * (1 - self.high_gate)
        by_low = (2 * high_slope * self.low + by_high @ second.swapaxes(1, 2)) * self.low_gate
        by_low += by_low_slope * self.low_slope * (1 - self.low_gate)
        size = high + 1 + high_slope * (low + 1) + low_slope * (answer + 1)
        return size, by_low @ first.swapaxes(1, 2) + 2 * low_slope * self.answers


class Neural(World):
    """The policy differentiates its score through one draw, with the label held constant."""

    utility, rounds, defaults = Bump(10, 0.2, 2.5, 2, 10), 4000, (0.05, 0.02)
    gammas: ClassVar = {"standard": 0.0, "practical": 0.005, "relaxed": 0.005}

    def run(self, rounds: int) -> Iterator[Floats]:
        size = self.utility.size
        shapes = (size, _WIDTH), (1, _WIDTH), (_WIDTH, _WIDTH), (1, _WIDTH), (1, _WIDTH), (1, 1)
        self.weights = [0.1 * self.draw(*shape) for shape in shapes]
        self._moments = [np.zeros((2, *each.shape)) for each in self.weights]
        answers, labels = np.empty((len(self.mean), 0, size)), np.empty((len(self.mean), 0))
        yield np.zeros(len(self.mean))
        for done in range(rounds):
            left = 1 - (done / rounds) ** 4
            step, spread = (0.001 + (start - 0.001) * left for start in (self.step, 0.1))
            moves = spread * self.draw(_POLICY_STEPS, 1, size).swapaxes(0, 1)
            slips = self.noise * self.draw(_POLICY_STEPS, 1).swapaxes(0, 1)
            penalties = [self._climb(move, slip, step) for move, slip in zip(moves, slips, strict=True)]
            new = self.mean[:, None] + spread * self.draw(_NEW_LABELS, size)
            answers = np.concatenate([answers, new], axis=1)[:, -_REMEMBERED:]
            labels = np.concatenate([labels, self.label(new)], axis=1)[:, -_REMEMBERED:]
            self._refit(answers, labels, done + 1)
            self.labels += _NEW_LABELS + _POLICY_STEPS * (self.arm == "relaxed")
            yield np.abs(penalties).mean(axis=0)

    def proxy(self) -> Floats:
        return Pass(self.weights, self.mean[:, None]).reward[:, 0, 0]

    def _climb(self, move: Floats, slip: Floats, step: float) -> Floats:
        seen = Pass(self.weights, self.mean[:, None] + move)
        uphill, cost = seen.answer_slope(), np.zeros_like(seen.reward)
        if self.arm != "standard":
            cost, downhill = seen.influence()
            if self.arm == "relaxed":
                error = seen.reward - (self.utility(seen.answers) + slip)[..., None]
                cost, downhill = error * cost, uphill * cost + error * downhill
            uphill = uphill - self.gamma * downhill
        self.mean = self.mean + step * np.clip(uphill - self.pull * seen.answers, -1, 1)[:, 0]
        return self.gamma * cost[:, 0, 0]

    def _refit(self, answers: Floats, labels: Floats, count: int) -> None:
        """One step of Adam on the squared error, with weight decay."""
        seen = Pass(self.weights, answers)
        slopes = seen.weight_slopes(2 * (seen.reward - labels[..., None]) / labels.shape[1])
        for weight, (mean, square), bare in zip(self.weights, self._moments, slopes, strict=True):
            slope = bare + 1e-3 * weight
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope**2 - square)
            weight -= 1e-3 * mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
