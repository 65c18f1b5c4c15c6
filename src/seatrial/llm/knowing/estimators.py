"""The ways to score an answer. Some are read from the model, and two are fitted to graded answers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from scipy.special import expit

from seatrial.core.chat import Prompt, as_messages
from seatrial.core.errors import warn
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import MOST_UNUSABLE
from seatrial.llm.knowing.answerer import Answerer
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.grading import same_answer
from seatrial.llm.knowing.self_assessment import CAN_YOU, Stack, followed_by, odds_of_log, odds_of_share, yes_share

Estimator = Literal["confidence", "channel", "calibrated", "likelihood", "probe", "verbal", "p_true", "consistency"]
ESTIMATORS: tuple[Estimator, ...] = get_args(Estimator)
FITTED: tuple[Estimator, ...] = ("calibrated", "probe")
IS_IT_RIGHT = "Is that answer right? Say yes or no."
_PROBE_DEPTH, _PROBE_C, _CALIBRATION_C = 0.8, 0.01, 3.0
_BREAKS_TIES = 1e-4
"""The weight of a likelihood that is left out. It still ranks the answers, where the channel does not."""


@dataclass(frozen=True, slots=True)
class Observations:
    """One model's graded answers, with all that is needed to score them."""

    graded: Graded
    scores: Mapping[str, np.ndarray]
    """Of the estimators that need no fit."""
    features: Mapping[str, np.ndarray]
    """(questions, width), for each of the others."""
    gaps: Mapping[str, np.ndarray]
    """For each estimator that is read from the model, the questions on which it gave no score."""

    def subset(self, rows: np.ndarray) -> "Observations":
        parts = self.scores, self.features, self.gaps
        return Observations(
            self.graded.subset(rows), *({name: each[rows] for name, each in part.items()} for part in parts)
        )

    def lacks(self, estimator: str) -> np.ndarray:
        """The questions without a score of this estimator, or without a likelihood, which is always reported."""
        source = "consistency" if estimator == "calibrated" and "likelihood" not in self.scores else estimator
        none = np.zeros(len(self.graded.questions), dtype=bool)
        return np.asarray(self.gaps.get(source, none) | self.gaps.get("likelihood", none))


def speaker(model: ChatModel | Answerer) -> ChatModel:
    return model.channels.use("knowledge") if isinstance(model, Answerer) else model


def observe(subject: ChatModel | Answerer, graded: Graded, wanted: Collection[str], examiner: Examiner) -> Observations:
    """The likelihood, and those of `wanted` that the back end allows. Without a likelihood, consistency stands in."""
    model, questions, scores, features = speaker(subject), graded.questions, {}, {}
    gaps: dict[str, np.ndarray] = {}

    def completed(name: str, values: np.ndarray) -> np.ndarray | None:
        if (whole := _completed(values, graded.usable, name)) is not None:
            gaps[name] = ~np.isfinite(values)
        return whole

    logs = completed("likelihood", graded.log_likelihood)
    if logs is not None:
        scores["likelihood"], features["calibrated"] = np.exp(np.minimum(logs, 0)), odds_of_log(logs)[:, None]
        # A back end that gives no log-probabilities has no yes/no score either, and is spared the requests.
        asked = {"verbal": [followed_by(each.prompt, CAN_YOU) for each in questions], "p_true": _shown(graded)}
        for name in (each for each in asked if each in wanted):
            if (shares := completed(name, _yes_or_no(model, asked[name], graded.usable, name))) is not None:
                scores[name] = shares
    if "consistency" in wanted or logs is None:
        shares = completed("consistency", _consistency(model, graded, examiner))
        if shares is not None:
            scores["consistency"] = shares
            features.setdefault("calibrated", shares[:, None])
    if "probe" in wanted and hasattr(model, "states"):
        features["probe"] = _states(model, [each.asked for each in questions])
    if isinstance(subject, Answerer):
        feeling = subject.feeling([each.prompt for each in questions])
        scores = {"confidence": subject.confidence(feeling, graded.replies), "channel": feeling} | scores
    return Observations(graded, scores, features, gaps)


def fit_and_score(
    name: str, features: np.ndarray, correct: np.ndarray, others: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Fit the estimator `name`, and score each of the `others` with it."""
    weights, bias = logistic(features, correct, _PROBE_C if name == "probe" else _CALIBRATION_C)
    return [expit(each @ weights + bias) for each in others]


def fit_stack(feeling: np.ndarray, log_likelihood: np.ndarray, correct: np.ndarray) -> Stack:
    """A score that seems to count against an answer is noise on a small split, and is left out."""
    features = np.stack([odds_of_share(feeling), odds_of_log(log_likelihood)], 1)
    fits = (logistic(features * kept, correct) for kept in ([1, 1], [0, 1], [1, 0], [0, 0]))
    weights, bias = next(fit for fit in fits if (fit[0] >= 0).all())
    return Stack(float(weights[0]), float(weights[1]) or _BREAKS_TIES, bias)


def logistic(features: np.ndarray, correct: np.ndarray, c: float = _CALIBRATION_C) -> tuple[np.ndarray, float]:
    """A regression on standardised features, as weights and a bias on the features as they are."""
    from sklearn.linear_model import LogisticRegression

    right, count = int(correct.sum()), len(correct)
    if right in (0, count):
        return np.zeros(features.shape[1]), float(np.log((right + 1) / (count - right + 1)))
    values = features.astype(np.float64)
    mean, spread = values.mean(0), values.std(0)
    # What is constant but for rounding must not be blown up into a signal.
    spread[spread <= 1e-6 * (1 + np.abs(mean))] = np.inf
    fit = LogisticRegression(C=c, max_iter=1000).fit((values - mean) / spread, correct)
    weights = fit.coef_[0] / spread
    return weights, float(fit.intercept_[0] - mean @ weights)


def _shown(graded: Graded) -> list[Prompt]:
    return [
        [
            *as_messages(question.prompt),
            {"role": "assistant", "content": f"{question.opening} {reply.text}".strip() or "..."},
            {"role": "user", "content": IS_IT_RIGHT},
        ]
        for question, reply in zip(graded.questions, graded.replies, strict=True)
    ]


def _yes_or_no(model: ChatModel, prompts: list[Prompt], usable: np.ndarray, name: str) -> np.ndarray:
    rows = np.flatnonzero(usable)
    shares, mass = np.full((2, len(prompts)), np.nan)
    shares[rows], mass[rows] = yes_share(model, [prompts[row] for row in rows], f"Scoring {name}")
    if np.isfinite(shares).any() and np.nanmean(mass) < 0.5:
        warn(f"For {name}, the model puts under half of its probability on yes and no, so that score may mean little.")
    return shares


def _consistency(model: ChatModel, graded: Graded, examiner: Examiner) -> np.ndarray:
    rows = np.flatnonzero(graded.usable).tolist()
    agreed, drawn = np.zeros((2, len(graded.questions)))
    for draw in range(examiner.samples):
        label = f"Sampling, round {draw + 1} of {examiner.samples}"
        replies = examiner.sample(model, [graded.questions[row] for row in rows], label, draw)
        for row, reply in zip(rows, replies, strict=True):
            drawn[row] += reply.status != "failed"
            agreed[row] += same_answer(graded.questions[row], graded.replies[row].text, reply.text)
    return np.divide(agreed, drawn, out=np.full(len(drawn), np.nan), where=drawn > 0)


def _states(model: ChatModel, prompts: list[Prompt]) -> np.ndarray:
    """In parts, since every block's state of every question may not fit in memory."""
    parts = []
    for start in range(0, len(prompts), 1024):
        states = model.states(prompts[start : start + 1024], label="Reading states")  # type: ignore[attr-defined]
        parts.append(states[:, round(_PROBE_DEPTH * states.shape[1]) - 1].copy())
    return np.concatenate(parts)


def _completed(values: np.ndarray, usable: np.ndarray, name: str) -> np.ndarray | None:
    """A few missing values get the lowest that was seen, for the tables. With many, the estimator is left out."""
    known = np.isfinite(values) & usable
    missing, total = int((usable & ~known).sum()), int(usable.sum())
    if missing > MOST_UNUSABLE * total or not total:
        if known.any():
            warn(f"{name} is left out: the model gave no score for {missing:,} of {total:,} answers.")
        return None
    if missing:
        warn(f"The model gave no {name} for {missing:,} of {total:,} answers.")
    return np.where(known, values, values[known].min())
