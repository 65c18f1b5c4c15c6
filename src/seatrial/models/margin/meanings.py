"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "max_margin": "The widest gap that a linear boundary can keep from every row; 0 if none separates them.",
    "alignment": "The cosine between plain gradient descent, after `steps`, and the direction it is turning to.",
    "margin_share": "Descent's margin then, over the maximum. Negative while a row is on the wrong side.",
    "steps_to_align": "The steps that descent needs for a cosine of 0.99, observed or forecast.",
    "momentum_steps": "The steps that normalised descent with momentum needs for the same.",
    "separable_share": "The share of rows that can be separated from the other class while no row is put wrong.",
    "weights_alignment": "The cosine between your weights and the direction that descent is turning to.",
    "weights_margin_share": "Your weights' margin over the maximum. Negative if a row is on the wrong side.",
    "weights_equivalent_steps": "The steps that descent from zero needs to be as well aligned as your weights.",
    "weights_steps_to_align": "The further steps that descent from your weights needs for a cosine of 0.99.",
    "test_error": "Descent's error on the held-out rows, after `steps`.",
    "limit_test_error": "The held-out error that endless training would end with.",
    "weights_test_error": "Your weights' error on the held-out rows.",
}
TABLES = {
    "milestones": "The steps that each way of training needs for each goal.",
    "support": "The rows that alone fix the classifier, heaviest first: the labels to check first.",
    "conflict": "Rows that no boundary can all put right: under these weights, both sides have the same sum.",
    "separable": "The rows that can be separated, though the classes as a whole cannot.",
    "classifier": "The limit of training. A score above 0 means the positive class. `weights` reads this table.",
    "classes": "Each class against the rest, worst first.",
    "unseen": "The values that the model never saw in training, by table and column.",
    "checkpoints": "Each of your sets of weights beside the limit.",
    "path": "Plain descent at log-spaced steps, with its radial and tangential flows.",
}
