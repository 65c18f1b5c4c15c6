"""`seatrial lipschitz`: a certified bound on how far a network's output can move when its input moves."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.options import Positional, SavedModelOptions, TableOptions
from seatrial.core.arguments import named_as_files
from seatrial.core.errors import InputError
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Result
from seatrial.models.lipschitz.meanings import METRICS, TABLES

if TYPE_CHECKING:
    from seatrial.models.lipschitz import Certificate, Network

_NEED_LABELS = ("radius", "classes", "norm", "local")


class LipschitzOptions(TableOptions, SavedModelOptions):
    """Bounds dense, convolutional and residual networks, and refuses by name any step that it cannot bound soundly."""

    network: Annotated[Path, Positional]
    """An ONNX, safetensors or NPZ file, or a saved scikit-learn MLP."""
    data: Path | None = None
    """Real inputs, which help the search for the lower bound: a table, a folder of images, or an NPZ or NPY array of
    images. Images in a folder for each class get certified radii."""
    target: str | None = None
    """The column or array of --data that holds the labels. Each row then gets a certified radius."""
    radius: float | None = Field(default=None, gt=0)
    """The length of move at which to report certified_accuracy."""
    norm: Literal["euclidean", "max"] | None = None
    """How the radii measure a move; max is the largest change of any one input (default: euclidean)."""
    local: bool | None = None
    """Raise each row's radius with bounds on a ball around it (default: if that takes about a minute or two)."""
    mean: list[float] = Field(default=[])
    """Needed for images: what is subtracted from pixels in [0, 1] before the network. Once, or for each channel."""
    std: list[float] = Field(default=[])
    """Needed for images: what they are then divided by. Bounds and radii are in the units before --mean and --std."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """Needed for a folder of colour images: the order in which the network, --mean and --std take the colours."""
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
    """The most steps of refinement, each worth about four sweeps (default: 600, or fewer for a large network)."""
    device: str = "cpu"
    """Search for the upper bound of a chain of dense layers on this device, such as cuda. Any but cpu needs torch."""
    verify: Path | None = None
    """Check this saved certificate against the network, in place of the search. It brings the architecture that
    was stated when it was made, unless you state one."""
    verify_radii: Path | None = None
    """Check these saved proofs of local radii against the network and --data, in place of the search."""

    @field_validator("activation", "drop", "layer", "mean", "std", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str | int | float) else value

    @field_validator("norm")
    @classmethod
    def _the_default_has_one_spelling(cls, value: str | None) -> str | None:
        # So that it compares with a baseline that states no norm.
        return None if value == "euclidean" else value

    @field_validator("classes", mode="before")
    @classmethod
    def _labels_are_text(cls, value: object) -> object:
        return [str(each) for each in value] if isinstance(value, list) else value

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        needs = dict.fromkeys(("target", "drop", "channel_order", "verify_radii"), "data") | {
            "mean": "std",
            "std": "mean",
        }
        # A folder of images has its labels in its folders' names.
        if not self.data or self.data.is_file():
            needs |= dict.fromkeys(_NEED_LABELS, "target")
        for option, needed in needs.items():
            if getattr(self, option) and getattr(self, needed) in (None, []):
                raise ValueError(f"--{option.replace('_', '-')} needs --{needed}.")
        if self.evaluations and not self.refine:
            raise ValueError("--evaluations is the budget of refinement. Leave it out, or leave out --no-refine.")
        if self.verify_radii and (self.evaluations or self.local is not None):
            raise ValueError("--verify-radii only checks the proofs. Leave out --evaluations and --local.")
        if self.device != "cpu" and (self.verify or self.verify_radii):
            raise ValueError("A saved proof is checked on the CPU. Leave out --device.")
        if self.verify and not self.verify_radii and (self.data or self.evaluations):
            raise ValueError("--verify only checks the certificate. Leave out --data and --evaluations.")
        return self

    @classmethod
    def unfit_defaults(cls, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
        # A suite's device is for its torch models, and may have no float64.
        return {"device"}

    def side_files(self) -> list[Path]:
        from seatrial.io.networks.read import side_files

        return side_files(self.network)


def run(options: LipschitzOptions) -> Result:
    from seatrial.io.certificates import read_certificate, write_certificate
    from seatrial.io.local_certificates import write_local_certificate
    from seatrial.io.networks.read import read_network, recorded_architecture
    from seatrial.models.lipschitz import lipschitz_bound, verified_bound, with_normalisation

    saved = read_certificate(options.verify) if options.verify else None
    stated = options.named("activation", "transposed", "batch_norm", "batch_norm_epsilon")
    stated["layers"] = options.layer
    if all(each in (None, []) for each in stated.values()):
        stated = recorded_architecture(options.network, saved)
    network = read_network(
        options.network, **stated, **options.named("logits", "after_scaler", "allow_pickle", "trust")
    )
    if options.mean:
        network = with_normalisation(network, options.mean, options.std)
    files = {name: str(shown(path)) for name, path in options.input_paths()}
    column = f', column "{options.target}"' if options.target else ""
    with named_as_files(
        certificate=files.get("verify"),
        local_certificate=files.get("verify_radii"),
        data=files.get("data"),
        labels=f"{files.get('data')}{column}",
    ):
        if options.verify_radii:
            return _verified_radii(options.verify_radii, options, network, saved)
        if saved:
            return verified_bound(network, saved).report()
        how = options.named("local", "refine", "evaluations", "device", "seed")
        how |= {"classes": options.classes or None, "norm": options.norm or "euclidean"}
        bound = lipschitz_bound(network, *_read_data(options, network), **how)
    artifacts = {}
    if math.isfinite(bound.upper):
        artifacts["certificate"] = Artifact("certificate.json", partial(write_certificate, bound.certificate))
    if proofs := bound.radii and bound.radii.local_certificate:
        artifacts["local_certificate"] = Artifact("radii.safetensors", partial(write_local_certificate, proofs))
    return bound.report(radius=options.radius).replace(artifacts=artifacts)


def _read_data(options: LipschitzOptions, network: "Network") -> tuple[Any, Any]:
    from seatrial.io.networks.images import holds_images, read_images
    from seatrial.io.networks.read import read_rows
    from seatrial.models.lipschitz.network.normalisation import require_same_units

    if not (options.data and holds_images(options.data, options.sheet)):
        rows, labels = read_rows(options.data, options.table_format(), network, options.target, options.drop)
        remedy = "Name their column with --target."
    elif options.mean:
        rows, labels = read_images(options.data, network, options.target, options.sheet, options.channel_order)
        remedy = "Put each image in a folder named after its class."
    else:
        raise InputError(
            f"{shown(options.data)} holds images, and the network does not show how they are normalised.\n"
            "Bytes are divided by 255. Give the --mean and --std that then apply, as in training; with none, give "
            "--mean 0 --std 1, or if the network takes 0 to 255, --mean 0 --std 0.00392157."
        )
    if labels is None and (option := next((each for each in _NEED_LABELS if getattr(options, each)), None)):
        raise InputError(f"--{option} needs labels.\n{remedy}")
    if rows is not None and options.mean:
        require_same_units(rows, options.mean, options.std)
    return rows, labels


def _verified_radii(path: Path, options: LipschitzOptions, network: "Network", saved: "Certificate | None") -> Result:
    from seatrial.io.local_certificates import read_local_certificate
    from seatrial.models.lipschitz import verified_radii

    proofs = read_local_certificate(path)
    if proofs.norm != (options.norm or "euclidean"):
        raise InputError(f"{shown(path)} is for the {proofs.norm} norm.\nGive --norm {proofs.norm}.")
    data, classes = _read_data(options, network), options.classes or None
    radii = verified_radii(network, *data, local_certificate=proofs, certificate=saved, classes=classes)
    result = radii.report(radius=options.radius)
    warnings = list(network.assumptions)
    if not saved and radii.correct is not None and (radii.correct & (radii.radius == 0)).any():
        warnings.append("Rows with no local proof count as radius 0. Any global bound for them needs --verify too.")
    return result.replace(headline=f"The proofs hold. {result.headline}", warnings=warnings)


def demo(folder: Path, seed: int) -> LipschitzOptions:
    import skops.io

    from seatrial.datasets import make_digit_classifier

    model, rows = make_digit_classifier(seed)
    skops.io.dump(model, folder / "digits.skops")
    rows[:150].to_csv(folder / "digits.csv", index=False)
    return LipschitzOptions(network=folder / "digits.skops", data=folder / "digits.csv", target="digit", radius=0.25)


COMMAND = Command(
    options=LipschitzOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={
        "certificate": "The multipliers that prove the bound, which --verify checks.",
        "local_certificate": "Those that prove the local radii, which --verify-radii checks.",
    },
    imports=(
        "seatrial.io.certificates",
        "seatrial.io.local_certificates",
        "seatrial.io.networks",
        "seatrial.models.lipschitz.report",
    ),
    comparable_on=("logits", "after_scaler", "radius", "norm", "mean", "std"),
    budget="give more rows of data",
    demo=demo,
)
