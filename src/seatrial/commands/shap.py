"""`seatrial shap`: would this explanation be the same if I ran it again?"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from seatrial.commands.contract import Command
from seatrial.commands.options import (
    ModelFileOptions,
    ModelTableOptions,
    NameOrPath,
    Positional,
    is_on_disk,
)
from seatrial.core.arguments import argument
from seatrial.core.errors import InputError
from seatrial.core.files import require_exists
from seatrial.core.result import Artifact, Result
from seatrial.models.shap.meanings import METRICS, TABLES

_AUDIT_ONLY = ("attributions", "background", "compare_backgrounds", "explainer", "group", "refit")


class ShapOptions(ModelTableOptions, ModelFileOptions):
    """Explains the same rows under several explainer seeds and model seeds, then settles each row's top k."""

    data: Annotated[Path, Positional]
    """The training table, which backgrounds are drawn from."""
    target: str | None = None
    """The column that the model predicts. A saved model that knows its columns needs none."""
    model: Annotated[str, NameOrPath] = "forest"
    """A learner to train (forest, boosting, mlp or linear), or a model's file: skops, XGBoost, LightGBM, cbm, ONNX."""
    by_position: bool = False
    """The table's columns are in the order of training. Asked for if a saved model does not know their names."""
    explain: Path | None = None
    """A table of rows to explain (default: rows of DATA, which a learner is then not trained on)."""
    rows: int | None = Field(default=None, ge=1, le=5000)
    """How many rows to explain, drawn at random (default: 50, or 500 for shares and against)."""
    k: int = Field(default=3, ge=1, le=50)
    """How many reasons you report for a prediction."""
    drop: list[str] = Field(default=[])
    """A column that is not a feature. Repeatable."""
    group: str | None = None
    """Break stability down by this column of the explained rows."""
    task: Literal["classification", "regression"] | None = None
    """What a learner is trained for (default: classes for text or two values, else regression). Needed if the target
    is 3 to 20 whole numbers."""
    explain_class: str | None = None
    """The class whose probability is explained (default: the second of two, else each row's predicted one)."""
    output: Literal["probability", "log-odds"] | None = None
    """What is explained of that class (default: probability)."""
    models: int = Field(default=5, ge=1, le=100)
    """How many training seeds."""
    seeds: int | None = Field(default=None, ge=2, le=1000)
    """How many explainer seeds (default: 100 replayed, 20 if the background is not random, 5 real reruns)."""
    refit: Literal["seeds", "bootstrap"] | None = None
    """Train copies of a saved model under other seeds, or copies of any model on bootstrap samples."""
    background: Annotated[str, NameOrPath] = "random"
    """How each rerun gets its background (random, stratified, cte, kmeans or herding), or a table that all use."""
    background_size: int = Field(default=100, ge=1, le=5000)
    """How many rows a drawn background has."""
    compare_backgrounds: bool = False
    """Also measure the stability and the error of all five kinds of background."""
    explainer: Literal["auto", "replay", "kernel", "permutation", "tree"] = "auto"
    """auto replays, and reruns shap's KernelExplainer where replay would mislead. The last three are shap's own."""
    coalitions: int = Field(default=1024, ge=5, le=100_000)
    """How many coalitions shap's kernel and permutation explainers evaluate."""
    settle_budget: int = Field(default=100_000, ge=0)
    """The most model rows spent on settling one row's top k; 0 settles nothing."""
    goal: float = Field(default=0.95, gt=0, le=1)
    """The top_k_jaccard that you want. The report names the background size that reaches it."""
    attributions: bool = False
    """DATA holds attributions from any explainer: columns seed, row, optionally model, and one for each feature."""
    against: Path | None = None
    """An older version of the saved model. In place of the audit, tell how the reasons changed since."""
    shares: bool = False
    """In place of the audit, only measure each feature's share of the saved model's reasons, for a baseline to pair."""

    @field_validator("output")
    @classmethod
    def _as_the_default(cls, output: str | None) -> str | None:
        """A baseline from before this option has `None` for it."""
        return None if output == "probability" else output

    @classmethod
    def unfit_defaults(cls, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
        # Such a model names its own classes.
        model = str({**defaults, **own}.get("model", ""))
        return {"classes"} if not model or model.endswith((".skops", ".joblib", ".pkl", ".pickle")) else set()


def run(options: ShapOptions) -> Result:
    from seatrial.io.shap_inputs import read_attributions, read_audit_inputs, write_background
    from seatrial.models.shap import audit, audit_attributions

    if options.against or options.shares:
        return _run_on_versions(options)
    if options.attributions:
        runs = read_attributions(options.data, options.table_format(), options.drop)
        return audit_attributions(**runs, k=options.k, seed=options.seed).report()
    model = options.model
    if _names_a_file(model):
        model = options.read_model(model)
    reading = options.named("target", "drop", "explain", "group", "refit", "by_position", "na", "spaces")
    reading["background"] = Path(options.background) if _names_a_file(options.background) else options.background
    audited = audit(
        model,
        **read_audit_inputs(options.data, options.table_format(), model, **reading),
        **options.named("rows", "k", "models", "seeds", "refit", "task", "explain_class", "explainer", "coalitions"),
        **options.named("background_size", "compare_backgrounds", "settle_budget", "seed", "jobs"),
        output=options.output or "probability",
    )
    background = Artifact("background.parquet", partial(write_background, audited.herded))
    result = audited.report(goal=options.goal, names=("reasons.csv", background.file))
    return result.replace(artifacts={"background": background})


def _run_on_versions(options: ShapOptions) -> Result:
    from seatrial.io.shap_versions import read_version
    from seatrial.models.shap.change import change_between
    from seatrial.models.shap.shares import shares_of

    mode = argument("against" if options.against else "shares")
    if not _names_a_file(options.model):
        raise InputError(f"{mode} explains a saved model.\nGive its file with {argument('model')}.")
    if idle := [argument(name) for name in options._changed(*_AUDIT_ONLY)]:
        raise InputError(
            f"{mode} takes the place of the audit, so it has no use for {', '.join(idle)}.\nLeave that out."
        )
    reading = options.named("target", "drop", "explain", "by_position", "na", "spaces")
    models = [options.read_model(path) for path in (options.model, options.against) if path]
    versions = (read_version(options.data, options.table_format(), model, **reading) for model in models)
    new, *old = (replace(version, output=options.output or "probability") for version in versions)
    settings = options.named("rows", "explain_class", "background_size", "seed", "jobs")
    return (change_between(new, old[0], k=options.k, **settings) if old else shares_of(new, **settings)).report()


def _names_a_file(name: str) -> bool:
    """Whether this is a file, and not the name of a learner or of a kind of background."""
    if not name.isalpha() and Path(name).suffix:
        require_exists(Path(name))
    # A folder may well be called after the learner whose report it holds.
    return is_on_disk(name) and not (name.isalpha() and Path(name).is_dir())


def demo(folder: Path, seed: int) -> ShapOptions:
    from seatrial.datasets import make_diabetes_table

    make_diabetes_table().to_csv(folder / "diabetes.csv", index=False)
    return ShapOptions(data=folder / "diabetes.csv", target="progression", group="sex", compare_backgrounds=True)


COMMAND = Command(
    options=ShapOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={"background": "Herded training rows, to give shap as its background."},
    imports=("seatrial.io.shap_inputs", "seatrial.models.shap.report", "shap"),
    comparable_on=("k", "explain_class", "output"),
    budget="raise `rows`, and in an audit `seeds` or `models`",
    demo=demo,
)
