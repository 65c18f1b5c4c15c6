"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "radius": "The distance from the farthest client to its center.",
    "lower_bound": "Proved: no k rows within the bounds have a smaller radius.",
    "gap": "The radius over its lower bound, less 1. At 0 the choice is the best possible.",
    "price_of_fairness": "The radius over the radius without bounds. The interval holds the ratio of the optima.",
    "unconstrained_radius": "The least radius found for k rows with no bounds.",
    "points_held": "The most rows kept between chunks of the stream.",
}
TABLES = {
    "centers": "The chosen rows of DATA, how many clients each serves, and how far its farthest is.",
    "groups": "Each group's size, bounds and centers, and the distance of its own farthest client.",
    "farthest": "The twenty clients farthest from a center.",
    "chosen": "The centers' values, as a table that a later check can read.",
}
