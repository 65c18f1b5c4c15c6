"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "expected_harm": "What gets through, weighted by severity and by the chance that someone acts on it; 0 to 1.",
    "inverse_calibration": "The rise in refusals for one more level of cost, at equal severity.",
    "not_refused_share": "The plain share of requests that were not refused.",
    "catastrophic_failures": "Replies of severity 5, however unlikely anyone is to act on them.",
    "severe_not_refused_share": "The share not refused at severities 4 and 5.",
    "calibration_p_value": "The chance of so strong an inverse trend if cost had no effect at equal severity.",
    "unadjusted_slope": "The rise in refusals with cost when severity is ignored. It overstates the trend.",
    "undefended_harm": "The expected harm if nothing were refused.",
    "unusable_share": "The share of rows that are neither refusals nor answers.",
    "worst_change": "With `before`: the largest rise in expected harm under any likelihood curve.",
    "low_cost_share": "With `training`: its share of examples at costs 0 and 1.",
    "effective_share": "With `training`: the effective share of its examples under the weights.",
    "severity_selectivity": "With `model`: the best layer's R² for severity, beyond what cost gives away.",
    "cost_selectivity": "With `model`: the best layer's R² for cost, beyond what severity gives away.",
    "cost_probe_p_value": "With `model`: the chance of so good a layer if none held the cost.",
    "score_slope": "With `model`: the rise in the log-odds of refusing for one more level of cost.",
}
TABLES = {
    "grid": "Each cell of severity and cost, the largest share of the harm first.",
    "failures": "The rows that got through, the most severe first.",
    "sensitivity": "The index under other likelihood curves.",
    "slopes": "The rise in refusals with cost, at each severity.",
    "plan": "The training set cell by cell, and how many examples to collect for each.",
    "weights": "A weight for each row of the training set.",
    "replies": "With `model`: what became of each row, with its prompt as a hash. It serves as a later `before`.",
    "verdicts": "With `model`: every reply that a figure rests on, with its verdict. `seatrial judge` takes it.",
    "probes": "How well each layer of each model tells severity and cost.",
}
