"""The options of `seatrial shap`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.commands.options import NameOrPath, Positional, SavedModelOptions, TableOptions


class ShapOptions(TableOptions, SavedModelOptions):
    """Explains the same rows under several explainer seeds and model seeds, then settles each row's top k."""

    data: Annotated[Path, Positional]
    """The training table, which backgrounds are drawn from."""
    target: str | None = None
    """The column that the model predicts. A saved model that knows its columns needs none."""
    model: Annotated[str, NameOrPath] = "forest"
    """A learner to train (forest, boosting, mlp or linear), or the file of a saved scikit-learn model."""
    na: Literal["gap", "text"] | None = None
    """What NA, None or null in a column of text were in training. Asked for if a saved model does not show it."""
    spaces: Literal["keep", "strip"] | None = None
    """What became of spaces around text in training. Asked for if a saved model does not show it."""
    by_position: bool = False
    """The table's columns are in the order of training. Asked for if a saved model does not know their names."""
    explain: Path | None = None
    """A table of rows to explain (default: rows of DATA, which a learner is then not trained on)."""
    rows: int | None = Field(default=None, ge=1, le=5000)
    """How many rows to explain, drawn at random (default: 50)."""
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
