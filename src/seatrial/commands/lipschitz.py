"""`seatrial lipschitz`: a certified bound on how far a network's output can move when its input moves."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.options import Positional, SavedModelOptions, TableOptions
from seatrial.core.arguments import named_as_files
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Result
from seatrial.models.lipschitz.meanings import METRICS, TABLES


class LipschitzOptions(TableOptions, SavedModelOptions):
    """Bounds a chain of linear layers and activations, and refuses by name any step that it cannot bound soundly."""

    network: Annotated[Path, Positional]
    """An ONNX, safetensors or NPZ file, or a saved scikit-learn MLP."""
    data: Path | None = None
    """A table of real inputs, which helps the search for the lower bound."""
    target: str | None = None
    """The column of --data that holds the labels. Each row then gets a certified radius."""
    radius: float | None = Field(default=None, gt=0)
    """The length of move at which to report certified_accuracy."""
    drop: list[str] = Field(default=[])
    """A column of --data that is not an input. Repeatable."""
    classes: list[str] = Field(default=[])
    """The label of each class in order, if the network does not name them (default: 0, 1, 2...). Repeatable."""
    after_scaler: bool = False
    """Measure moves after the scaler that the network starts with, and not in the raw inputs' units."""
    logits: bool = False
    """Bound the scores that go into a final log-softmax or sigmoid. Those of a softmax always are."""
    activation: list[str] = Field(default=[])
    """Needed for a file of weights alone, and states that it is a plain chain: relu, leaky_relu:SLOPE, tanh, sigmoid,
    gelu, gelu_tanh, silu, elu:ALPHA, softplus, clip:LOW:HIGH or none. Give one for all hidden layers, or one for each
    and optionally the output."""
    layer: list[str] = Field(default=[])
    """For a file of weights alone: the layers' names in order (default: by their numbers). Repeatable."""
    transposed: bool | None = None
    """For a file of weights alone: the matrices are stored inputs by outputs, as Keras and scikit-learn do,
    and not outputs by inputs, as torch does. Needed, either way, where the shapes fit both."""
    batch_norm: Literal["before", "after"] | None = None
    """For a file of weights alone: whether its batch norms stand before or after the activation."""
    batch_norm_epsilon: float | None = Field(default=None, ge=0)
    """For a file of weights alone: what its batch norms add to the variance (in torch, 1e-5 unless you set it)."""
    refine: bool = True
    """Tighten the bound toward that of the full semidefinite program."""
    evaluations: int | None = Field(default=None, ge=1)
    """The most steps of refinement, each worth about four sweeps (default: 600, or what fits in 400 GFLOP)."""
    verify: Path | None = None
    """Check this saved certificate against the network, in place of the search. It brings the architecture that
    was stated when it was made, unless you state one."""

    @field_validator("activation", "drop", "layer", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("classes", mode="before")
    @classmethod
    def _labels_are_text(cls, value: object) -> object:
        return [str(each) for each in value] if isinstance(value, list) else value

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        needs = {"target": "data", "drop": "data", "radius": "target", "classes": "target"}
        for option, needed in needs.items():
            if getattr(self, option) and getattr(self, needed) is None:
                raise ValueError(f"--{option} needs --{needed}.")
        if self.evaluations and not self.refine:
            raise ValueError("--evaluations is the budget of refinement. Leave it out, or leave out --no-refine.")
        if self.verify and (self.data or self.evaluations):
            raise ValueError("--verify only checks the certificate. Leave out --data and --evaluations.")
        return self

    def side_files(self) -> list[Path]:
        from seatrial.io.networks.read import side_files

        return side_files(self.network)


def run(options: LipschitzOptions) -> Result:
    from seatrial.io.certificates import read_certificate, write_certificate
    from seatrial.io.networks.read import read_network, read_rows, recorded_architecture
    from seatrial.models.lipschitz import lipschitz_bound, verified_bound

    saved = read_certificate(options.verify) if options.verify else None
    stated = options.named("activation", "transposed", "batch_norm", "batch_norm_epsilon")
    stated["layers"] = options.layer
    if all(each in (None, []) for each in stated.values()):
        stated = recorded_architecture(options.network, saved)
    network = read_network(
        options.network, **stated, **options.named("logits", "after_scaler", "allow_pickle", "trust")
    )
    files = {name: str(shown(path)) for name, path in options.input_paths()}
    with named_as_files(certificate=files.get("verify"), labels=f'{files.get("data")}, column "{options.target}"'):
        if saved:
            return verified_bound(network, saved).report()
        rows = read_rows(options.data, options.table_format(), network, options.target, options.drop)
        how = options.named("refine", "evaluations", "seed")
        bound = lipschitz_bound(network, *rows, classes=options.classes or None, **how)
    artifacts = {"certificate": Artifact("certificate.json", partial(write_certificate, bound.certificate))}
    return bound.report(radius=options.radius).replace(artifacts=artifacts if math.isfinite(bound.upper) else {})


def demo(folder: Path, seed: int) -> LipschitzOptions:
    import skops.io

    from seatrial.datasets import make_digit_classifier

    model, rows = make_digit_classifier(seed)
    skops.io.dump(model, folder / "digits.skops")
    rows.to_csv(folder / "digits.csv", index=False)
    return LipschitzOptions(network=folder / "digits.skops", data=folder / "digits.csv", target="digit", radius=0.25)


COMMAND = Command(
    options=LipschitzOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={"certificate": "The multipliers that prove the bound, which --verify checks."},
    imports=("seatrial.io.certificates", "seatrial.io.networks", "seatrial.models.lipschitz.report"),
    comparable_on=("logits", "after_scaler", "radius"),
    budget="give more rows of data",
    demo=demo,
)
