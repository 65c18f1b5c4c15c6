"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "top_k_jaccard": "The overlap of two reruns' top k features; 1 is the same set.",
    "top_k_changed": "The share of rerun pairs whose top k differ.",
    "explainer_share": "The share of the variance that is the explainer's; the rest is the training seed's.",
    "settled_share": "The share of rows whose top k the remedy made certain.",
    "first_changed": "The share of rerun pairs whose first feature differs.",
    "rbo": "The rank-biased overlap of two reruns; 1 is the same ranking.",
    "l2_distance": "The root mean square distance between two reruns, in the output's units.",
    "model_jaccard": "The overlap of two models' top k under one explainer seed.",
    "estimand_gap": "A run's relative error against the Shapley values of the whole training set.",
    "right_top_k": "The share of runs that name the top k of those values.",
    "coalition_share": "The share of a rerun's variance that comes from sampling coalitions.",
    "worst_group_jaccard": "top_k_jaccard in the least stable group.",
}
TABLES = {
    "features": "Each feature's weight, how often it is in the top k, and how often two reruns disagree on that.",
    "chance": "Each distance between runs beside its Dirichlet (l2) or Mallows chance band.",
    "confidence": "Stability by the model's confidence, or by its output if it gives no probabilities.",
    "reasons": "Each row's settled top k, with intervals of three standard errors, and any features tied to it.",
    "unseen": "The values that the model never saw in training, by table and column.",
    "groups": "Stability by group, the least stable first.",
    "rows": "The explained rows, the least stable first.",
    "backgrounds": "The first model's stability and error with each kind of background.",
    "sizes": "The first model's stability and error with random backgrounds of other sizes.",
}
