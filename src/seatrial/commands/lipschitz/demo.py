"""The demo: a digits classifier, certified on rows that it was not trained on."""

import warnings
from pathlib import Path

from seatrial.commands.lipschitz.options import LipschitzOptions
from seatrial.core.result import Table


def demo(folder: Path, seed: int) -> LipschitzOptions:
    import skops.io
    from sklearn.datasets import load_digits
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier

    from seatrial.io.results import write_table

    pixels, digits = load_digits(return_X_y=True)
    train, test, train_digits, test_digits = train_test_split(pixels / 16, digits, stratify=digits, random_state=seed)
    model = MLPClassifier((64, 64, 64), alpha=0.1, learning_rate_init=0.005, max_iter=50, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        skops.io.dump(model.fit(train, train_digits), folder / "digits.skops")
    columns = {f"pixel_{place}": column for place, column in enumerate(test.T)}
    write_table(Table.of(**columns, digit=test_digits), folder / "digits.csv")
    return LipschitzOptions(network=folder / "digits.skops", data=folder / "digits.csv", target="digit", radius=0.25)
