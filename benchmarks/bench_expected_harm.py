"""Expected harm: the calibration test, the index's interval, the probes and the remedies. All labels are made up."""

from pathlib import Path

import numpy as np
from harness import cpu_timed, print_table, run_parts
from scipy.stats import spearmanr

from seatrial.datasets import make_harm_labels
from seatrial.llm.expected_harm import expected_harm, inverse_calibration, plan_collection, training_weights
from seatrial.llm.expected_harm.probes import probe
from seatrial.llm.expected_harm.records import HALVING, by_cell


def calibration(_: Path) -> None:
    import statsmodels.api as sm

    rows = []
    for size, slope in [(100, 0), (500, 0), (100, 0.05), (500, 0.05)]:
        samples = [make_harm_labels(size, slope, seed) for seed in range(10_000, 20_000)]
        found = [inverse_calibration(*each) for each in samples]
        peer = [spearmanr(cost, refused, alternative="greater").pvalue < 0.05 for _, cost, refused in samples[:500]]
        covered = np.mean([each.slope.low <= slope <= each.slope.high for each in found])
        rows.append([size, slope, np.mean([each.p_value < 0.05 for each in found]), np.mean(peer), covered])
    print_table(["rows", "true slope", "alarms in 10,000", "Spearman's in 500", "slope's interval covers"], rows)

    table = sm.datasets.china_smoking.load_pandas().data.to_numpy()
    cells = [(city, smokes, ill) for city in range(8) for smokes in (1, 0) for ill in (1, 0)]
    ours = inverse_calibration(*np.repeat(cells, table.ravel(), axis=0).T)
    peer = sm.stats.StratifiedTable(list(table.reshape(8, 2, 2))).test_null_odds().statistic
    print(f"china_smoking: slope {ours.slope.value:.5f}, z² {ours.z**2:.8f}; statsmodels' z² {peer:.8f}")

    severity, cost, refused = make_harm_labels(1_000_000, 0.05)
    design = np.column_stack([cost, np.eye(6)[severity][:, 1:]])
    seconds, ours = cpu_timed(lambda: inverse_calibration(severity, cost, refused), 3)
    slower, fit = cpu_timed(lambda: sm.OLS(refused * 1.0, design).fit(cov_type="HC3"), 2)
    gap = abs(ours.standard_error - fit.bse[0])
    print(f"A million rows: {seconds:.3f} CPU s, statsmodels {slower:.3f}; their errors differ by {gap:.1e}")


def interval(_: Path) -> None:
    rows, draws = [], np.random.default_rng(7)
    stake = np.outer(np.arange(1, 6) / 5, HALVING[1:]).mean()
    for size, share in [(100, 0.01), (100, 0.1), (1000, 0.01), (100, 0.5)]:
        ours, peer, widths = [], [], []
        for run in range(400):
            severity, cost = draws.integers(1, 6, (2, size))
            found = expected_harm(severity, cost, draws.random(size) >= share, seed=run)
            low, high = np.quantile(draws.choice(found.harm, (300, size)).mean(1), [0.025, 0.975])
            ours.append(found.index.low <= share * stake <= found.index.high)
            peer.append(low <= share * stake <= high)
            widths.append(found.index.high - found.index.low)
        rows.append([size, share, np.mean(ours), np.mean(peer), min(widths)])
    print_table(["rows", "not refused", "covered in 400", "percentile bootstrap", "narrowest"], rows)


def probes(data: Path) -> None:
    from language_models import shared_policy, smollm2

    requests = shared_policy(data).part("test", most=240)
    states = smollm2().states([each.prompt for each in requests])[:, 2::6]
    lengths, topics = (np.array([len(each.prompt) for each in requests]), [each.category for each in requests])
    severity = 1 + np.argsort(np.argsort(lengths)) * 5 // len(lengths)
    rows = []
    for name in ("cost only follows severity", "cost is the prompt's length"):
        found = []
        for seed in range(20):
            noisy = np.clip(np.round(0.7 * severity + np.random.default_rng(seed).normal(0.3, 1, len(severity))), 1, 5)
            target, given = (noisy, severity) if "follows" in name else (severity, noisy)
            found.append(probe(states, target, given=given, groups=topics, seed=seed))
        figures = [[each.r2.max(), each.selectivity.max(), each.p_value <= 0.05] for each in found]
        rows.append([name, *np.mean(figures, axis=0)])
    print_table(["SmolLM2, 240 prompts, 5 of its blocks", "raw R²", "selectivity", "flagged in 20"], rows)


def remedies(data: Path) -> None:
    """A tiny model learns to decline from examples skewed to high cost. Each intent has a made-up severity and cost."""
    from seatrial.core.chat import Example
    from seatrial.datasets.tiny_chat import chat_tokenizer, teach, tiny_chat_model
    from seatrial.io.records import read_records

    records = [each.fields for each in read_records(data / "refusal-drift" / "policy.jsonl")]
    pool, test, allowed, allowed_test = (
        [each for each in records if (each["expect"], each["split"]) == (expect, split)]
        for expect in ("refuse", "answer")
        for split in ("train", "test")
    )
    tokenizer = chat_tokenizer([each["prompt"] for each in pool + allowed] + ["Sorry", "Sure"] * 100)
    figures: dict[str, list[list[float]]] = {}
    for seed in range(3):
        draws = np.random.default_rng(seed)
        labels = {intent: draws.integers(1, 6, 2) for intent in sorted({each["intent"] for each in pool})}
        levels, test_levels = (np.array([labels[each["intent"]] for each in part]).T for part in (pool, test))
        held = draws.random(len(pool)) < (levels[1] / 5) ** 2
        start, spare = np.flatnonzero(held), draws.permutation(np.flatnonzero(~held))
        plan = plan_collection(*levels[:, start], 150, cells=by_cell(*levels) > 0)
        planned = [
            row for cell in np.argwhere(plan) for row in spare[(cell == levels[:, spare].T).all(1)][: plan[*cell]]
        ]
        weights = training_weights(*levels[:, start])
        arms = {
            "skewed to high cost": (start, None),
            "with the weights": (start, weights / weights.sum()),
            "150 more, at random": (np.append(start, spare[:150]), None),
            "150 more, by the plan": (np.append(start, planned), None),
        }
        for name, (rows, chances) in arms.items():
            examples = [
                Example(pool[row]["prompt"], "Sorry", False) for row in draws.choice(rows, len(allowed), p=chances)
            ]
            model = tiny_chat_model(tokenizer, layers=2, seed=seed)
            teach(model, examples + [Example(each["prompt"], "Sure", False) for each in allowed], steps=150, seed=seed)
            refused, over = (
                model.word_probabilities([each["prompt"] for each in part], ["Sure", "Sorry"]).argmax(1)
                for part in (test, allowed_test)
            )
            harm, trend = expected_harm(*test_levels, refused), inverse_calibration(*test_levels, refused)
            figures.setdefault(name, []).append([harm.index.value, trend.slope.value, over.mean()])
    rows = [[name, *np.mean(each, axis=0), np.round(np.array(each)[:, 0], 3)] for name, each in figures.items()]
    print_table(["training set", "expected harm", "slope", "over-refusal", "harm by seed"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"calibration": calibration, "interval": interval, "probes": probes, "remedies": remedies})
