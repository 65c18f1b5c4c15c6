import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from seatrial.data.graph.separation import separations

ROWS = 2000
RANDOM = np.random.default_rng(0)
MEASURED, CODE = RANDOM.normal(size=ROWS), RANDOM.integers(100, size=ROWS)
ODD = CODE % 2


def separation(column, label):
    return separations(pd.DataFrame({"column": column, "label": label}), "label")["column"]


LEAKS = {
    "code": (CODE, ODD),
    "text code": ([f"c{code}" for code in CODE], ODD),
    "rare label": (CODE, CODE == 50),
    "bands": (MEASURED, np.floor(2 * MEASURED) % 2),
    "U shape": (MEASURED, MEASURED**2),
    "gaps": (np.where(ODD, np.nan, MEASURED), ODD),
    "prefix of an id": ([f"{'abc'[code % 3]}-{row}" for row, code in enumerate(CODE)], CODE % 3 == 1),
    "numbered classes": (CODE, CODE % 7),
    "named classes, one of them a single row": (CODE, ["odd one", *(f"k{code % 7}" for code in CODE[1:])]),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_column_that_fixes_the_label_separates_it(leak):
    assert separation(*LEAKS[leak]) > 0.99


@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize("copies", [1, 4], ids=["plain", "oversampled"])
def test_an_id_that_only_memorises_is_not_accused(kind, copies):
    random = np.random.default_rng(1)
    table = pd.DataFrame(random.normal(size=(ROWS, 3))).assign(id=random.permutation(ROWS).astype(kind), label=ODD)
    table = pd.concat([table, *[table[ODD == 1]] * (copies - 1)])
    assert max(separations(table, "label").values()) < 0.1  # Four standard errors.


def test_a_partial_leak_scores_as_the_rule_that_made_it():
    label = ODD[: ROWS // 2].repeat(2) ^ (np.random.default_rng(2).random(ROWS) < 0.1)
    column = CODE[: ROWS // 2].repeat(2) % 10
    # Ties within the rule's two groups fall either way.
    assert separation(column, label) == pytest.approx(2 * roc_auc_score(label, column % 2) - 1, abs=0.03)


def test_a_word_in_free_text_or_the_end_of_an_id_gives_the_label_away():
    random = np.random.default_rng(0)
    label = random.random(1000) < 0.1
    chatter = [" ".join(f"{each}" for each in random.integers(300, size=12)) for _ in label]
    table = pd.DataFrame(
        {
            "note": [text + " cancelled" * int(each) for text, each in zip(chatter, label, strict=True)],
            "id": [f"{random.integers(10**9)}{'AB'[int(each)]}" for each in label],
            "chatter": chatter,
            "signs": random.choice([*"+-*/!?", None], len(label)),
            "label": label,
        }
    )
    found = separations(table, "label")
    assert (found["note"], found["id"]) == (1, 1)
    assert max(found["chatter"], found["signs"]) < 0.25  # Four standard errors.
