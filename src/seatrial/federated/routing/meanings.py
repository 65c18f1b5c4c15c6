"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

FRONTIER_METRICS = {
    "frontier_auc": "The mean quality over all budgets from the cheapest to the dearest model's cost.",
    "gain_over_blind": "That area less the blind router's, on the same queries: what reading the query adds.",
    "blind_auc": "The area of the router that knows each model's means and ignores the query.",
    "best_mix_auc": "The area of the best random mix of single models, chosen in hindsight on the test queries.",
    "oracle_auc": "The area of a router that knows every outcome in advance.",
    "log_cost_auc": "The area over the logarithm of the cost, in which the cheap end weighs more.",
    "budget_quality": "The mean quality of the test queries under `budget`.",
    "budget_cost": "What 1,000 test queries really cost under `budget`.",
    "overlap": "The share of the training queries whose like a model has met, for the model with the least.",
}
PARTY_METRICS = FRONTIER_METRICS | {
    "federation_gain": "The area less the mean area of the clients' local routers.",
    "local_auc": "The mean area of routers that each client trains alone.",
    "parties": "How many parties' logs the router has learnt from, with those of a `base`.",
    "bytes_up": "The size of all messages from the parties to the server.",
    "bytes_down": "The size of all messages from the server to the parties.",
}
METRICS = PARTY_METRICS | {"pooled_auc": "The area of the same router trained on all logs in one place."}
FRONTIER_TABLES = {
    "models": "Each model's records, overlap, mean quality and cost for 1,000 queries, in training and on the test.",
    "frontier": "Each operating point: the budget that selects it, the quality expected, and what the test gave.",
}
PARTY_TABLES = FRONTIER_TABLES | {
    "clients": "Each client's records and bytes, its local router's area, and what it gains by joining."
}
TABLES = PARTY_TABLES | {"learning": "The area, and its distance from the oracle's, by the number of records."}
PROXY_METRICS = {
    "requests": "The requests that were routed.",
    "fallbacks": "Those that another model than the first choice answered.",
    "unanswered": "Those that no model answered in full.",
}
PROXY_TABLES = {"models": "How often each model answered, and how often it failed."}
