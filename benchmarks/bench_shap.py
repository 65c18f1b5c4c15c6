"""SHAP multiplicity on Pima diabetes, German credit and Adult income, which the data folder holds in tabular/.

The claims are those of Hwang, Lee, Rosenblatt, Whang and Stoyanovich, "Explanation Multiplicity in SHAP" (2026).
"""

import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
import shap
from harness import cpu_timed, print_table, run_parts
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from seatrial.models.shap import audit, audit_attributions, settle

TABLES = {
    "Pima": ("pima_diabetes.csv", "Outcome"),
    "German": ("german_credit.csv", "default"),
    "Adult": ("adult_income.csv", "income"),
}


def table(folder, name):
    file, target = TABLES[name]
    features = pd.read_csv(folder / "tabular" / file)
    return features, features.pop(target)


@cache
def coded(folder, name, held_out):
    """Training rows, their labels and held-out rows as plain numbers, on which shap is at its fastest."""
    features, target = table(folder, name)
    numbers = features.apply(lambda cells: cells if cells.dtype.kind in "if" else pd.factorize(cells, sort=True)[0])
    order, values = np.random.default_rng(0).permutation(len(target)), numbers.to_numpy(float)
    return values[order[held_out:]], target.to_numpy()[order[held_out:]], values[order[:held_out]]


def forest(data, labels, seed=0):
    return RandomForestClassifier(max_depth=8, random_state=seed).fit(data, labels)


def chance_of(model, rows):
    return model.predict_proba(rows)[:, 1]


def drawn(data, seed):
    return data[np.random.default_rng(seed).choice(len(data), 100, replace=False)]


def kernel_run(data, rows, model, seed):
    explainer = shap.KernelExplainer(partial(chance_of, model), drawn(data, seed))
    return explainer.shap_values(rows, nsamples=1024, l1_reg=False, silent=True)


def tree_run(data, rows, model, seed):
    explainer = shap.TreeExplainer(model, drawn(data, seed), feature_perturbation="interventional")
    return explainer.shap_values(rows, check_additivity=False)[..., 1]


def top(values):
    return np.sort(np.argsort(-np.abs(values), kind="stable")[..., :3])


def right(values, truth):
    return (top(values) == top(truth)).all(axis=-1)


def speed(folder):
    """German credit, 5 forests, 50 rows, training included, on one thread. shap gets the bare forests and arrays."""
    features, target = table(folder, "German")
    data, labels, rows = coded(folder, "German", 50)
    models = []
    training = cpu_timed(lambda: models.extend(forest(data, labels, seed) for seed in range(5)))[0]
    functions = [partial(chance_of, model) for model in models]
    for warm_up in (models[0], functions[0]):
        audit(warm_up, data[:200], rows=1, settle_budget=0)

    def peer(run):
        """Each model under one of the five seeds, on a fifth of the rows."""
        work = [(rows[seed::5], model, seed) for seed, model in enumerate(models)]
        return training + 25 * cpu_timed(lambda: [run(data, *each) for each in work])[0]

    kernel = peer(kernel_run)
    seconds = {
        "KernelExplainer, 5 seeds (50 of 1,250 explanations, scaled)": kernel,
        "TreeExplainer, 5 seeds (likewise)": peer(tree_run),
        "seatrial, 100 seeds and the remedy": cpu_timed(lambda: audit("forest", features, target, jobs=1))[0],
        "seatrial, the forests as opaque functions, 100 seeds": training
        + cpu_timed(lambda: audit(functions, data, explain=rows, settle_budget=0, jobs=1))[0],
    }
    print_table(["audit", "CPU seconds", "times faster"], [(name, it, kernel / it) for name, it in seconds.items()])
    print("Target: at least 18 times faster than KernelExplainer; aim: 30.")


def fidelity(folder):
    """One forest, 50 rows. An exact rerun draws 100 rows and solves the trees for them. Target: within 0.03."""
    lines = []
    for name in TABLES:
        data, labels, rows = coded(folder, name, 50)
        model = forest(data, labels)
        exact = np.array([settle(model, drawn(data, seed), rows).values for seed in range(200)])
        truth, errors = audit_attributions(exact).top_k_jaccard.value, []
        for form in (model, partial(chance_of, model)):
            replays = [
                audit(form, data, explain=rows, explainer="replay", settle_budget=0, seed=seed) for seed in range(3)
            ]
            errors.append(max(abs(each.stability.top_k_jaccard.value - truth) for each in replays))
        lines.append((name, truth, *errors, float(np.abs(exact[0] - tree_run(data, rows, model, 0)).max())))
    columns = ["Jaccard, 200 exact reruns", "worst error of 3 replays", "as a function", "exact against TreeExplainer"]
    print_table(["table", *columns], lines)


def switch(_folder):
    """A network on scikit-learn's 64-pixel digits, 20 rows. Target: it switches to real reruns."""
    pixels, digits = load_digits(return_X_y=True)
    model = make_pipeline(StandardScaler(), MLPClassifier((64, 32), random_state=0)).fit(pixels, digits > 4)
    found = {each: audit(model, pixels, rows=20, explainer=each, settle_budget=0) for each in ("auto", "replay")}
    print_table(
        ["asked for", "ran", "coalition share", "top_k_jaccard"],
        [(name, it.explainer, it.coalition_share, it.stability.top_k_jaccard.value) for name, it in found.items()],
    )


def remedy(folder):
    """200 rows, the forest as an opaque function. Targets: 97% right, 1% of settled wrong, 100 times fewer rows."""
    lines = []
    for name in TABLES:
        data, labels, rows = coded(folder, name, 200)
        model = forest(data, labels)
        solved, found = settle(model, data, rows), settle(partial(chance_of, model), data, rows)
        assert not solved.margin.any()
        reruns = audit(model, data, explain=rows, rows=200, explainer="replay", settle_budget=0).values[0]
        is_right, spent = right(found.values, solved.values), found.model_rows.mean()
        shares = right(reruns, solved.values), right(reruns.mean(axis=0), solved.values), is_right
        wrong = f"{(found.is_settled & ~is_right).sum()} of {found.is_settled.sum()}"
        covered = (np.abs(found.values - solved.values) <= found.margin + 1e-12).mean()
        averaging = 100 * 100 * min(1024, 2 ** data.shape[1] - 2)
        lines.append((name, *(each.mean() for each in shares), wrong, covered, spent, averaging / spent))
    columns = ["right: one run", "mean of 100", "settle", "settled but wrong", "covered", "model rows", "times fewer"]
    print_table(["table", *columns], lines)


def paper(folder):
    """5 forests and 50 rows; 3 networks and 20 rows, trained on at most 4,096 rows. The tables are as they come."""
    lines, backgrounds = [], []
    for name in TABLES:
        features, target = table(folder, name)
        for learner, size, settings in (
            ("forest", None, {"compare_backgrounds": True}),
            ("mlp", 4096, {"models": 3, "rows": 20}),
        ):
            found = audit(learner, features[:size], target[:size], settle_budget=0, **settings)
            stability, sure = found.stability, found.by_row.query("confidence >= 0.9")
            beyond = stability.chance.query("between == 'reruns' and distance == 'l2'")["pairs_beyond"].item()
            confident = f"{sure['top_k_changed'].mean():.2f} ({len(sure)} rows)"
            changed, share = stability.top_k_changed.value, stability.explainer_share.value
            lines.append((name, learner, found.explainer, changed, confident, beyond, share))
            backgrounds += [(name, *line) for line in found.backgrounds.itertuples(index=False)]
    claims = [
        "German .28 to .33; up to .49",
        "also changes",
        "German: .002 at most",
        "low on small data, high on large",
    ]
    columns = ["table", "learner", "runs", "top 3 changes", "if confident", "pairs beyond l2 chance", "explainer share"]
    print_table(columns, [("the paper", "", "", *claims), *lines])
    print(
        "The paper: kernel thinning (cte) only lowers German's changes to .19 to .27; k-means is steady but biased.\n"
    )
    print_table(["table", "background", "Jaccard", "top 3 changes", "estimand gap", "right top 3"], backgrounds)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(__doc__, {part.__name__: part for part in (speed, fidelity, switch, remedy, paper)})
