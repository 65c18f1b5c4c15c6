"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "distance": "The sum, over the rows of A, of the distance to the nearest row of B; both ways if symmetric.",
    "mean": "The mean distance to the nearest row; if symmetric, the two directions' means added.",
    "largest": "The largest distance of any one row from the other set: the Hausdorff distance.",
    "a_to_b": "If symmetric: the mean from A to B.",
    "b_to_a": "If symmetric: the mean from B to A.",
}
TABLES = {"farthest": "The rows that lie farthest from the other set, and each one's share of the distance."}
