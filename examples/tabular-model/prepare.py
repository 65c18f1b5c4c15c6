"""Stand in for a training pipeline: write the model, data and scores of a release to `build/`.

The data is the Wisconsin diagnostic breast cancer set (Wolberg, Street and Mangasarian), which scikit-learn ships.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import skops.io
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

BUILD = Path(__file__).parent / "build"


def main() -> None:
    BUILD.mkdir(exist_ok=True)
    tumours = load_breast_cancer(as_frame=True)
    table = tumours.data.rename(columns=lambda name: name.replace(" ", "_"))
    features = list(table.columns)
    table["diagnosis"] = tumours.target_names[tumours.target]
    train, test = train_test_split(table, test_size=0.35, stratify=table["diagnosis"], random_state=0)
    train.to_csv(BUILD / "train.csv", index=False)
    test.to_csv(BUILD / "test.csv", index=False)

    # Two labs measured the same tumours; half of the case numbers are known to both, and the row order is lost.
    cases = train.assign(case=train.index.astype("string").where(np.arange(len(train)) % 2 == 0))
    for seed, lab in enumerate(("mean", "worst")):
        columns = ["case", *(name for name in features if name.startswith(lab))]
        cases[columns].sample(frac=1, random_state=seed).to_csv(BUILD / f"lab-{lab}.csv", index=False)

    network = MLPClassifier((32, 16), alpha=1.0, max_iter=1000, random_state=0)
    model = make_pipeline(StandardScaler(), network).fit(train[features], train["diagnosis"])
    save_if_changed(model, BUILD / "model.skops", test[features])

    chances = model.predict_proba(test[features])
    truth = np.searchsorted(model.classes_, test["diagnosis"])
    scores = {
        "id": test.index,
        "accuracy": (chances.argmax(axis=1) == truth).astype(int),
        "brier": (1 - chances[np.arange(len(test)), truth]) ** 2,
    }
    pd.DataFrame(scores).to_csv(BUILD / "scores.csv", index=False)

    retrained = clone(model).set_params(mlpclassifier__random_state=1).fit(train[features], train["diagnosis"])
    for name, (scaler, layers) in (("hidden", model), ("hidden-retrained", retrained)):
        inputs = scaler.transform(test[features])
        np.save(BUILD / f"{name}.npy", np.maximum(inputs @ layers.coefs_[0] + layers.intercepts_[0], 0))


def save_if_changed(model, path: Path, rows: pd.DataFrame) -> None:
    """skops writes other bytes each time, which would make every check on the model miss the cache."""
    if path.exists():
        saved = skops.io.load(path, trusted=["sklearn.neural_network._stochastic_optimizers.AdamOptimizer"])
        if np.array_equal(saved.predict_proba(rows), model.predict_proba(rows)):
            return
    skops.io.dump(model, path)


if __name__ == "__main__":
    main()
