"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "degradation": "The perplexity under faults over the clean one, less 1. For a classifier, the fall in accuracy.",
    "clean_perplexity": "The perplexity without faults.",
    "faulty_perplexity": "The perplexity under faults. Compare models by this.",
    "clean_accuracy": "A classifier's accuracy without faults, or the mean of your own metric.",
    "faulty_accuracy": "The same under faults; an output that is not finite is wrong. Compare classifiers by this.",
    "changed_share": "The share of a classifier's answers that faults change.",
    "fault_budget": "The share of tiles that may fail before the degradation passes `tolerance`.",
    "kl": "The mean divergence of the faulty prediction from the clean one.",
    "loss_increase": "The mean rise in loss, ln(1 + degradation). Baselines are compared on it window by window.",
    "nonfinite_share": "The share of windows or examples in which faults made the loss NaN or infinite.",
    "failed_tiles": "How many tiles failed.",
    "false_alarms": "With checksums: the strips that they flagged in the passes without faults.",
}
TABLES = {
    "sites": "The damage when only one site fails, worst first.",
    "rates": "The damage at each rate of the sweep.",
}
HARDENING_METRICS = METRICS | {
    "degradation_before": "The degradation before hardening, on the same windows and faults.",
    "clean_change": "What hardening cost: the relative change of the clean perplexity, or the fall in clean accuracy.",
    "faulty_change": "The same under faults: what it gained, if negative.",
}
HARDENING_TABLES = {
    "objectives": "The model before, and after each objective, best first by faulty perplexity or accuracy.",
    **TABLES,
    "probe": "With `probe`: the cosine between each consistency term's gradient and the damage's, before training.",
}
TRAINING_METRICS = {"training_loss": "The objective's mean over the last twentieth of the steps."}
