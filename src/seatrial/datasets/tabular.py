"""Tables, a small network and scores, from the data sets that scikit-learn ships."""

import warnings

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, cross_val_predict, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier


def make_digit_pair(seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Training and test rows of handwritten 3s and 8s, split by `seed`: 64 pixels, and the class in `digit`."""
    digits = load_digits(as_frame=True).frame.rename(columns={"target": "digit"}).astype(int).query("digit in (3, 8)")
    train, test = train_test_split(digits, test_size=0.4, random_state=seed)
    return train, test


def make_digit_classifier(seed: int = 0) -> tuple[MLPClassifier, pd.DataFrame]:
    """A small network trained on handwritten digits from `seed`, and held-out rows with their class in `digit`."""
    pixels, digits = load_digits(return_X_y=True)
    train, test, train_digits, test_digits = train_test_split(pixels / 16, digits, stratify=digits, random_state=seed)
    model = MLPClassifier((64, 64, 64), alpha=0.1, learning_rate_init=0.005, max_iter=50, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(train, train_digits)
    return model, pd.DataFrame(test).add_prefix("pixel_").assign(digit=test_digits)


def make_diabetes_table() -> pd.DataFrame:
    """Ten measurements of 442 patients, and the `progression` of their diabetes a year later."""
    return load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "progression"})


def make_wine_scores(seed: int = 0) -> pd.DataFrame:
    """A classifier's `accuracy` and `brier` score on each of 178 wines, cross-validated in folds drawn from `seed`."""
    features, labels = load_wine(return_X_y=True)
    folds = KFold(5, shuffle=True, random_state=seed)
    probabilities = cross_val_predict(GaussianNB(), features, labels, cv=folds, method="predict_proba")
    accuracy, brier = (probabilities.argmax(axis=1) == labels) * 1, ((probabilities - np.eye(3)[labels]) ** 2).sum(1)
    return pd.DataFrame({"id": range(len(labels)), "accuracy": accuracy, "brier": brier})
