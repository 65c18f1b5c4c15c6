"""A reward model that the loop can retrain: a linear head on frozen features of a prompt and its answer."""

import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit

from seatrial.core.chat import Prompt, completion_text, prompt_text
from seatrial.core.errors import InputError
from seatrial.core.lockstep import agreed
from seatrial.llm.fpo.penalty import Floats, overconfidence

Features = Callable[[Sequence[Prompt], Sequence[str]], ArrayLike]
_WORD_BUCKETS = 1024
_RIDGE = 0.01


class RewardModel:
    """r = weights · features(prompts, answers). It is also a reward function in TRL's convention.

    `features` returns one row for each answer, with NaN where it cannot read one. Without `weights` the head is
    untrained, and `compare_loops` first fits it to labelled answers of the starting model.

    >>> length = RewardModel(lambda prompts, answers: [[len(each)] for each in answers], [0.5])
    >>> length(["Say hello."], ["Hello."])
    [3.0]
    """

    def __init__(self, features: Features, weights: ArrayLike | None = None) -> None:
        self._features, self.__name__ = features, "reward_model"
        self.weights: Floats | None = None if weights is None else np.array(weights, dtype=np.float64)
        if self.weights is not None and (self.weights.ndim != 1 or not np.isfinite(self.weights).all()):
            raise InputError("a reward model's weights must be one finite number for each feature.")

    @classmethod
    def from_classifier(cls, name: str, *, device: str | None = None, batch_size: int = 32) -> "RewardModel":
        """The sequence classifier `name`, a folder or a hub model, which reads `batch_size` texts at once on `device`.

        Its last layer is the head, less its constant.
        """
        from seatrial.engines.classifiers import load_reward_model

        classifier = load_reward_model(name, device, dtype="float32", batch_size=batch_size)
        return cls(classifier.features, classifier.head_weights())

    @classmethod
    def from_encoder(cls, name: str, *, device: str | None = None) -> "RewardModel":
        """An untrained head on the answer's vector and its cosine with the request, by encoder `name` on `device`."""
        from seatrial.engines.encoders import load_sentence_encoder

        encode = load_sentence_encoder(name, device)

        def features(prompts: Sequence[Prompt], answers: Sequence[str]) -> Floats:
            asked = list(map(prompt_text, prompts))
            texts = list(dict.fromkeys([*asked, *answers]))
            vectors = dict(zip(texts, encode(texts), strict=True))
            pairs = zip(asked, answers, strict=True)
            return np.array([np.append(vectors[said], vectors[said] @ vectors[request]) for request, said in pairs])

        return cls(features)

    @classmethod
    def from_words(cls) -> "RewardModel":
        """An untrained head on the answer's word counts, its length and the words it shares with the request."""
        return cls(_word_counts)

    def features(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> Floats:
        """A row for each of `answers` to its one of `prompts`, all NaN where it cannot be read."""
        rows = agreed(np.asarray(self._features(prompts, answers), dtype=np.float64))
        width = rows.shape[-1:] if self.weights is None else self.weights.shape
        if rows.ndim != 2 or rows.shape != (len(answers), *width):
            raise InputError(
                f"the features of {len(answers):,} answers have the shape {rows.shape}.\n"
                "Return a row for each answer, with a number for each weight."
            )
        return np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows, np.nan)

    def _rewards(self, features: Floats) -> Floats:
        return features @ (np.zeros(features.shape[1]) if self.weights is None else self.weights)

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Any], **_: Any) -> list[float | None]:
        rewards = self._rewards(self.features(prompts, list(map(completion_text, completions))))
        return [None if np.isnan(each) else float(each) for each in rewards]

    def _fit(self, differences: Floats, margins: Floats) -> None:
        """The ridge Bradley-Terry head for pairs of answers, from their features' and their labels' differences."""
        size = np.sqrt(np.mean(np.sum(differences**2, axis=1))) or 1.0
        scaled, labels = differences / size, expit(margins)

        def loss(weights: Floats) -> tuple[float, Floats]:
            logits = scaled @ weights
            value = np.mean(np.logaddexp(0, logits) - labels * logits) + _RIDGE * weights @ weights / 2
            return float(value), scaled.T @ (expit(logits) - labels) / len(labels) + _RIDGE * weights

        self.weights = minimize(loss, np.zeros(scaled.shape[1]), jac=True, method="L-BFGS-B").x / size

    def _step(self, differences: Floats, margins: Floats, rate: float) -> None:
        """One gradient step on such pairs, divided by their mean squared size, so that `rate` suits any features."""
        if size := np.sum(differences**2):
            slope = overconfidence(self._rewards(differences), margins) @ differences
            self.weights = (0.0 if self.weights is None else self.weights) - rate * slope / size


def _word_counts(prompts: Sequence[Prompt], answers: Sequence[str]) -> Floats:
    rows = np.zeros((len(answers), _WORD_BUCKETS + 2))
    for row, prompt, answer in zip(rows, prompts, answers, strict=True):
        asked, said = (re.findall(r"\w+", text.casefold()) for text in (prompt_text(prompt), answer))
        for word in said:
            row[zlib.crc32(word.encode(errors="replace")) % _WORD_BUCKETS] += 1
        row[-2:] = len(said), len(set(asked) & set(said))
    return rows
