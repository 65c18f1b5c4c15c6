"""Remakes the logs in this folder by running lm-eval and Inspect on made-up tasks, with no model and no network.

In an environment of its own: `pip install lm-eval inspect_ai`, then `python remake.py`.
The logs here are from lm-eval 0.4.13 and Inspect 0.3.298.
"""

import gzip
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

SCORING = """
def follow(doc, results):
    followed = [(doc["n"] + rule) % 4 > 0 for rule in range(1 + doc["n"] % 3)]
    return {"prompt_level_strict_acc": all(followed), "inst_level_strict_acc": followed}

def share_of_rules(documents):
    return sum(map(sum, documents)) / sum(map(len, documents))
"""
# The command line has no flag for the 100,000 bootstrap draws, which take minutes.
QUICK_LM_EVAL = """
import lm_eval.api.metrics as metrics
from lm_eval.__main__ import cli_evaluate

bootstrap = metrics.bootstrap_stderr
metrics.bootstrap_stderr = lambda f, xs, iters: bootstrap(f, xs, min(iters, 200))
cli_evaluate()
"""
CHOICE = "output_type: multiple_choice\ndoc_to_choice: [even, odd]\ndoc_to_target: parity\n"
LM_EVAL_TASKS = {
    "parity": (12, CHOICE, ["acc", "acc_norm", "f1", "mcc", "brier_score"]),
    "parity_short": (4, CHOICE, ["acc"]),
    "cloze": (12, "output_type: loglikelihood\ndoc_to_target: word\n", ["perplexity", "acc"]),
    "prose": (
        12,
        "output_type: loglikelihood_rolling\ndoc_to_target: sentence\n",
        ["word_perplexity", "byte_perplexity", "bits_per_byte"],
    ),
    "echo": (
        12,
        "output_type: generate_until\ndoc_to_target: word\nfilter_list:\n"
        "- {name: whole, filter: [{function: take_first}]}\n"
        "- {name: start, filter: [{function: regex, regex_pattern: '(lo)'}, {function: take_first}]}\n",
        ["exact_match", "bleu", "chrf"],
    ),
    "rules": (
        12,
        "output_type: generate_until\ndoc_to_target: word\nprocess_results: !function scoring.follow\n",
        [
            "prompt_level_strict_acc, aggregation: mean, higher_is_better: true",
            "inst_level_strict_acc, aggregation: !function scoring.share_of_rules, higher_is_better: true",
        ],
    ),
}


def lm_eval_logs():
    Path("tasks").mkdir()
    Path("tasks/scoring.py").write_text(SCORING)
    for task, (size, settings, metrics) in LM_EVAL_TASKS.items():
        words = ["lol", "lo", "lol", "sail"] * 3
        docs = [
            {"n": n, "parity": n % 2, "word": words[n], "sentence": "The tide turns. " * (n + 1)} for n in range(size)
        ]
        Path(f"{task}.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in docs))
        Path(f"tasks/{task}.yaml").write_text(
            f"task: {task}\ndataset_path: json\ndataset_kwargs: {{data_files: {{test: {task}.jsonl}}}}\n"
            f"test_split: test\ndoc_to_text: 'Buoy {{{{n}}}}:'\n{settings}metric_list:\n"
            + "".join(f"- {{metric: {metric} }}\n" for metric in metrics)
        )
    Path("tasks/both.yaml").write_text(
        "group: both\ntask: [parity, parity_short]\naggregate_metric_list: [{metric: acc, weight_by_size: false}]\n"
    )
    runs = {
        "results": ["--tasks", "both,cloze,prose,echo,rules", "--log_samples"],
        "results_limit": ["--tasks", "cloze", "--limit", "5"],
    }
    for name, flags in runs.items():
        command = [sys.executable, "-c", QUICK_LM_EVAL, "--model", "dummy", "--include_path", "tasks"]
        subprocess.run([*command, "--output_path", name, *flags], check=True)
        results = json.loads(next(Path(name).rglob("results_*.json")).read_text())
        del results["pretty_env_info"]  # It describes the machine.
        save(f"lm_eval_{name}.json", json.dumps(results, indent=2))
    for task in LM_EVAL_TASKS.keys() - {"parity_short"}:
        save(f"lm_eval_samples_{task}.jsonl", next(Path("results").rglob(f"samples_{task}_2*")).read_text())


def save(name, text):
    text = text.replace(f"{Path.cwd()}{os.sep}", "")
    (HERE / f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def inspect_logs():
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import Score, accuracy, aggregate, grouped, mean, scorer, std, stderr
    from inspect_ai.solver import solver

    @solver
    def attempt(failing=()):
        async def solve(state, generate):
            if [state.sample_id, state.epoch] in failing:
                raise ConnectionError("The model did not answer.")
            return state

        return solve

    def grader(name, metrics, grade):
        @scorer(metrics=metrics, name=name)
        def made():
            async def score(state, target):
                return Score(value=grade(state.sample_id, state.epoch))

            return score

        return made()

    def run(name, scorers, *, failing=(), epochs=None, log_format="eval", **settings):
        samples = [
            Sample(id=n + 1, input=f"Buoy {n}?", metadata={"side": "port" if n % 3 else "bow", "reef": n // 2})
            for n in range(8)
        ]
        task = inspect_ai.Task(name=name, dataset=samples, solver=attempt(failing), scorer=scorers, epochs=epochs)
        settings |= {"display": "none", "fail_on_error": False, "log_dir": name, "log_format": log_format}
        inspect_ai.eval(task, model="mockllm/model", **settings)
        log = next(Path(name).glob(f"*.{log_format}"))
        if log_format == "eval":
            shutil.copy(log, HERE / f"inspect_{name}.eval")
            return
        document = json.loads(log.read_text())
        for sample in document["samples"]:  # Tracebacks name the machine's paths.
            sample["events"] = []
            if "error" in sample:
                sample["error"] |= {"traceback": "", "traceback_ansi": ""}
        save(f"inspect_{name}.json", json.dumps(document, indent=2))

    usual, by_key = [accuracy(), stderr()], {"*": [accuracy(), stderr()]}
    plain = grader("plain", [*usual, std()], lambda n, _: "CCPI"[n % 4])
    scorers = [
        plain,
        grader("strict", by_key, lambda n, _: {"safe": n <= 2, "brief": n <= 7}),
        grader("lenient", by_key, lambda n, _: {"safe": True}),
        grader("reefs", [accuracy(), stderr(cluster="reef")], lambda n, _: "C" if n > 2 else "I"),
        grader("sides", [grouped(accuracy(), "side"), stderr()], lambda n, _: "C" if n % 4 else "I"),
        grader("rating", [mean(), stderr()], lambda n, _: 1 + n % 5),
        grader("parts", [aggregate("tone", mean()), aggregate("tone", stderr())], lambda n, _: {"tone": n / 10}),
        grader("unsure", usual, lambda n, _: "C" if n <= 2 else math.nan),
    ]
    run("scorers", scorers)
    run("scorers", scorers, log_format="json")
    varying = grader("varying", usual, lambda n, epoch: "C" if n * epoch % 4 == 0 else "I")
    run("epochs", varying, epochs=inspect_ai.Epochs(3, ["mean", "pass_at_2", "max"]), limit=6)
    run("errors", grader("right", usual, lambda *_: "C"), failing=[[3, 2], [5, 1], [5, 2]], epochs=2, log_format="json")
    run("no_samples", plain, log_samples=False)


if __name__ == "__main__":
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "DISABLE_MULTIPROC": "1"}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["HF_HOME"] = folder
        inspect_logs()
        lm_eval_logs()
