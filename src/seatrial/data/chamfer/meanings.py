"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "distance": "The sum, over the rows of A, of the distance to the nearest row of B; both ways if symmetric.",
    "mean": "The mean distance to the nearest row; if symmetric, the two directions' means added.",
    "expected_mean": "The mean, with an interval that holds for the source of the rows, and not just for these rows.",
    "largest": "The largest distance of any one row from the other set: the Hausdorff distance.",
    "a_to_b": "If symmetric: the mean from A to B.",
    "b_to_a": "If symmetric: the mean from B to A.",
    "p_value": "In a drift test: how often two samples of one source differ this much. Undefined with too few rows.",
    "effect_size": "In a drift test: the distance between the two distributions, in units of B's own spread.",
    "column_shift": "In a drift test: the largest difference, in any column, in the share of rows with some values.",
}
TABLES = {
    "farthest": "The rows that lie farthest from the other set.",
    "columns": "In a drift test: each column's shift and gaps, and its p-value, adjusted for the number of columns.",
    "signs": "In a drift test: each kind of drift that the test looks for, and its p-value taken alone.",
}
SIGNS = {
    "far_rows": "some rows lie far from the reference",
    "new_cluster": "some rows form a cluster that the reference lacks",
    "crowding": "rows crowd together in places",
    "whole_set": "the set as a whole has moved",
    "columns": "single columns have moved",
}
