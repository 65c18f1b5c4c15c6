"""What the metrics and tables mean. Help and suite validation read this, so it imports nothing."""

WORST_GROUP = "worst_group_"
CLASSIFICATION = {
    "accuracy": "The share of rows whose class was predicted.",
    "roc_auc": "How often a row of the class scores above a row of another. Ties count half.",
    "f1": "The harmonic mean of precision and recall.",
    "log_loss": "The mean negative logarithm of the probability of the true class.",
    "balanced_accuracy": "The mean of the classes' recalls.",
    "precision": "Of the rows predicted as the class, the share that belongs to it.",
    "recall": "Of the rows of the class, the share predicted as it.",
    "specificity": "Of the negative rows, the share predicted as negative.",
    "mcc": "Matthews' correlation between the labels and the predictions.",
    "average_precision": "The area under the precision-recall curve.",
    "brier": "The mean squared error of the probabilities.",
}
OF_A_CLASS = ("roc_auc", "f1", "precision", "recall", "average_precision")
"""These are the positive class's of two classes, and the unweighted mean over three or more."""
REGRESSION = {
    "mae": "The mean absolute error.",
    "rmse": "The root of the mean squared error.",
    "r2": "The share of the labels' variance that the predictions explain.",
    "mape": "The mean of the absolute error over the size of the label.",
    "mse": "The mean squared error.",
}
TABLES = {
    "groups": "Each group's figures, worst first. Only those that are counted enter the worst_group figures.",
    "tiny_groups": "The groups that are not counted, and so small that their figures would give their rows away.",
    "classes": "Each class's precision, recall and F1.",
    "worst_items": "The ten worst items of each metric that has items and a direction, or the worst predictions.",
}
