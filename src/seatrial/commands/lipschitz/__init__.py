"""`seatrial lipschitz`: a certified bound on how far a network's output can move when its input moves."""

from seatrial.commands.contract import Command
from seatrial.commands.lipschitz.demo import demo
from seatrial.commands.lipschitz.options import LipschitzOptions
from seatrial.commands.lipschitz.run import run

COMMAND = Command(
    options=LipschitzOptions,
    run=run,
    metrics={
        "upper_bound": "Certified: the output moves at most this many times as far as the input (Euclidean lengths).",
        "lower_bound": "The steepest slope found at a real input. No valid bound is below it.",
        "product_bound": "The product of the layers' spectral norms and slopes: the naive bound, for comparison.",
        "bound_ratio": "The upper bound over the lower. At 1, the bound is exact.",
        "certified_accuracy": "With --target and --radius: the share of rows that are right, and stay so within it.",
        "median_radius": "With --target: half of the rows are right, and stay so under any shorter move.",
        "accuracy": "With --target: the share of rows that are classified correctly.",
    },
    tables={
        "layers": "Each layer's spectral norm, and both bounds from the input up to it.",
        "radii": "With --target: how far each row can move without a change of class.",
        "curve": "With --target: the certified accuracy at each radius.",
        "witness": "The input at which the slope is `lower_bound`.",
    },
    artifacts={"certificate": "The multipliers that prove the bound, which --verify checks."},
    imports=("seatrial.io.certificates", "seatrial.io.networks", "seatrial.io.tables", "seatrial.models.lipschitz"),
    comparable_on=("logits", "after_scaler", "radius"),
    budget="give more rows of data",
    demo=demo,
)
