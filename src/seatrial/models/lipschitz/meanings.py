"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "upper_bound": "Certified: the output moves at most this many times as far as the input (Euclidean lengths).",
    "lower_bound": "The steepest slope found at a real input. No valid bound is below it.",
    "product_bound": "The product of the layers' spectral norms and slopes: the naive bound, for comparison.",
    "bound_ratio": "The upper bound over the lower. At 1, the bound is exact.",
    "certified_accuracy": "With labels and a radius: the share of rows that are right, and stay so within it.",
    "median_radius": "With labels: half of the rows are right, and stay so under any shorter move.",
    "median_global_radius": "With local bounds: what `median_radius` would be from the global bound alone.",
    "accuracy": "With labels: the share of rows that are classified correctly.",
}
TABLES = {
    "layers": "Each layer's spectral norm, and both bounds from the input up to it.",
    "radii": "With labels: how far each row can move without a change of class, and by the global bound alone.",
    "curve": "With labels: the certified accuracy at each radius.",
    "witness": "The input at which the slope is `lower_bound`.",
}
