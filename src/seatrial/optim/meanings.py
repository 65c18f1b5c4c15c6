"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "validation_loss": "FOAM's held-out loss at its best rate, as the mean over the seeds.",
    "gain": "AdamW's loss at its own best rate, minus FOAM's. Above 0, FOAM helps.",
    "step_share": "The share of the steps after which FOAM has reached AdamW's final loss.",
    "state_bytes": "The size of FOAM's state for this model.",
    "time_share": "FOAM's training time to AdamW's final loss, over AdamW's. It depends on the machine.",
    "state_ratio": "FOAM's state over AdamW's.",
    "best_rate": "The learning rate that suited FOAM best.",
    "rate_range": "The highest over the lowest of the rates at which FOAM beat the best AdamW; 0 if it did not.",
    "gain_over_muon": "Muon's loss at its own best rate, minus FOAM's.",
}
TABLES = {
    "optimizers": "Each optimizer at its best rate, and what it needs to match AdamW's final loss.",
    "runs": "Every run. Rates are chosen by `choosing_loss`, on other windows than `validation_loss`.",
    "curves": "The held-out loss in the course of every run.",
}
