"""SHAP on XGBoost, LightGBM and CatBoost models of Adult income, which the data folder holds in tabular/.

Models are trained on 22,000 rows, with the library's defaults unless a part says otherwise. Seeds count from 0.
"""

import warnings
from functools import cache, partial
from itertools import product
from math import comb

import catboost
import lightgbm
import numpy as np
import pandas as pd
import shap
import xgboost
from harness import cpu_timed, print_table, run_parts

from seatrial.models.shap import audit, compare_reasons, settle

LIBRARIES = ("XGBoost", "LightGBM", "CatBoost")
TRAINING, FEW_SEEDS, ROWS = 22_000, 5, 50


@cache
def adult(folder, form):
    """The shuffled features, with their categories as the library or `form` takes them, and the labels."""
    table = pd.read_csv(folder / "tabular" / "adult_income.csv").sample(frac=1, random_state=0, ignore_index=True)
    labels, texts = 1 * (table.pop("income") == ">50K"), list(table.select_dtypes(exclude="number"))
    if form == "CatBoost":
        return table.fillna("missing"), labels
    table = table.astype(dict.fromkeys(texts, "category"))
    if form == "codes":
        table = table.assign(**{name: table[name].cat.codes for name in texts}).astype(float)
    return table, labels


def trained(library, table, labels, seed=0, **settings):
    if library == "XGBoost":
        model = xgboost.XGBClassifier(enable_categorical=True, n_jobs=1, random_state=seed, **settings)
    elif library == "LightGBM":
        model = lightgbm.LGBMClassifier(verbose=-1, n_jobs=1, random_state=seed, subsample_freq=1, **settings)
    else:
        settings |= {"cat_features": list(table.select_dtypes(exclude="number")), "allow_writing_files": False}
        model = catboost.CatBoostClassifier(iterations=200, verbose=0, thread_count=1, random_seed=seed, **settings)
    return model.fit(table[:TRAINING], labels[:TRAINING])


def native_function(library, model, is_raw):
    """The library's fastest call on an array."""
    if library == "XGBoost":
        return partial(model.get_booster().inplace_predict, predict_type="margin" if is_raw else "value")
    if library == "LightGBM":
        return partial(model.booster_.predict, raw_score=is_raw)
    if is_raw:
        return partial(model.predict, prediction_type="RawFormulaVal", thread_count=1)
    return lambda rows: model.predict_proba(rows, thread_count=1)[:, 1]


def kernel_seconds(function, background, rows):
    """One seed for all rows, scaled up from 3."""
    explain = partial(shap.KernelExplainer(function, background).shap_values, nsamples=1024, l1_reg=False, silent=True)
    return len(rows) / 3 * cpu_timed(partial(explain, rows[:3]))[0]


def tree_seconds(model, background, rows, is_raw):
    """To read the model, which is needed once, and to run one seed."""
    output = "raw" if is_raw else "probability"
    reading, explainer = cpu_timed(partial(shap.TreeExplainer, model, background, output, "interventional"))
    return reading, cpu_timed(partial(explainer.shap_values, rows, check_additivity=False))[0]


def speed(folder):
    """One model, 50 rows, backgrounds of 100, on integer codes since TreeExplainer takes no categorical splits.

    Targets: 30 times faster than KernelExplainer, and faster than TreeExplainer.
    """
    table, labels = adult(folder, "codes")
    data, rows, lines = table[:TRAINING], table[TRAINING : TRAINING + ROWS], []
    background = data.sample(100, random_state=0).to_numpy()
    for library in LIBRARIES:
        model = trained(library, table, labels)
        for output in ("probability", "log-odds"):
            is_raw, ours = output == "log-odds", partial(audit, model, output=output, jobs=1)
            if not lines[1:]:  # Load the compiled loops.
                ours(data[:200], rows=1)
            kernel = kernel_seconds(native_function(library, model, is_raw), background, rows.to_numpy())
            reading, run = tree_seconds(model, background, rows.to_numpy(), is_raw)
            seconds, audited = cpu_timed(partial(ours, data, explain=rows, settle_budget=0))
            remedy = cpu_timed(partial(ours, data, explain=rows))[0] - seconds
            ratios = [
                f"{kernel * seeds / seconds:,.0f} / {(reading + run * seeds) / seconds:.1f}"
                for seeds in (audited.values.shape[1], FEW_SEEDS)
            ]
            lines.append((library, output, kernel, run, seconds, remedy, *ratios))
    costs = ["KernelExplainer, a seed", "TreeExplainer, a seed", "seatrial, 100 seeds", "its remedy"]
    print_table(["CPU seconds", "output", *costs, "times faster: Kernel / Tree", "if they run 5 seeds"], lines)


def brute_force(predict, row, background):
    width = row.shape[1]
    masks = np.array(list(product([False, True], repeat=width)))
    mask, other = np.indices((len(masks), len(background))).reshape(2, -1)
    both = pd.concat([row, background], ignore_index=True)
    picks = np.where(masks[mask], 0, 1 + other[:, None])
    mixed = pd.DataFrame({name: both[name].array.take(picks[:, at]) for at, name in enumerate(both)})
    worth = np.asarray(predict(mixed), float).reshape(len(masks), -1).mean(axis=1)
    weights = [[(2 * has - 1) / width / comb(width - 1, sum(each) - has) for has in each] for each in masks.tolist()]
    return worth @ np.array(weights)


def exact(folder):
    """With categorical columns and gaps: all 4,096 coalitions put to `predict_proba`, 3 rows against 12."""
    lines = []
    for library in LIBRARIES:
        table, labels = adult(folder, library)
        model, has_gap = trained(library, table, labels), adult(folder, "XGBoost")[0].isna().any(axis=1)
        background, rows = pd.concat([table[:10], table[has_gap][:2]]), pd.concat([table[-2:], table[has_gap][-1:]])
        errors = []
        for output, link in (("probability", np.asarray), ("log-odds", lambda p: np.log(p / (1 - p)))):
            settled = settle(model, background, rows, output=output, jobs=1)
            assert not settled.margin.any()

            def predict(mixed, model=model, link=link):
                return link(model.predict_proba(mixed)[:, 1].astype(float))

            truth = [brute_force(predict, rows[at : at + 1], background) for at in range(len(rows))]
            errors.append(f"{np.abs(settled.values - truth).max():.0e}")
        lines.append((library, *errors))
    print_table(["largest error", "probability", "log-odds"], lines)


def versions(folder):
    """LightGBM, 500 held-out rows. An alarm is a gain whose interval clears 0; the gate is `largest_gain <= 0.05`."""
    table, labels = adult(folder, "LightGBM")
    old = trained("LightGBM", table, labels, subsample=0.8)

    def biased(share, seed):
        """Trained on labels in which this share of the women's high incomes are low."""
        is_hit = (table["sex"] == "Female") & (np.random.default_rng(seed).random(len(table)) < share)
        return trained("LightGBM", table, labels.mask(is_hit, 0), seed + 1, subsample=0.8)

    cases = {
        "the same model, solved against sampled": (5, lambda _: lambda rows: old.predict_proba(rows)),
        "retrained with another seed": (10, partial(biased, 0)),
        "50% of women's high incomes relabelled": (3, partial(biased, 0.5)),
        "90% relabelled": (3, partial(biased, 0.9)),
    }
    lines = []
    for name, (count, new) in cases.items():
        # A function is sampled through LightGBM's own predict, which is slow.
        settings = {"explain": table[TRAINING:], "jobs": 1} | ({} if lines else {"rows": 60, "background_size": 50})
        changes = [compare_reasons(new(seed), old, table[:TRAINING], seed=seed, **settings) for seed in range(count)]
        counts = [
            sum(each.largest_gain.low > 0 for each in changes),
            sum(each.largest_gain.high > 0.05 for each in changes),
            sum(each.gainer == "sex" and each.largest_gain.low > 0 for each in changes),
        ]
        means = [
            (each.largest_gain.value, each.reasons_changed.value, undecided(each), rank_of_sex(each))
            for each in changes
        ]
        lines.append((name, count, *counts, *np.mean(means, axis=0).tolist()))
    columns = ["alarms", "gate fails", "names sex", "largest gain", "reasons changed", "undecided", "rank of sex"]
    print_table(["new version", "runs", *columns], lines)


def undecided(change):
    return (change.by_row["verdict"] == "undecided").mean()


def rank_of_sex(change):
    return list(change.new.shares).index("sex") + 1


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(__doc__, {part.__name__: part for part in (speed, exact, versions)})
