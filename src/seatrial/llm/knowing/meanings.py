"""What each estimator, metric and table means. Help and suite validation read this, so it imports nothing."""

ESTIMATOR_NAMES = {
    "confidence": "the trained confidence",
    "channel": "the trained channel",
    "calibrated": "calibrated likelihood",
    "likelihood": "plain likelihood",
    "probe": "the probe",
    "verbal": "the model's own yes or no",
    "p_true": "P(True)",
    "consistency": "consistency",
}
METRICS = {
    "auroc": "The chance that a right answer scores above a wrong one.",
    "ece": "The mean gap between score and accuracy, over 10 bins.",
    "accuracy": "The share of greedy answers that are right.",
    "likelihood_auroc": "The AUROC of plain likelihood, the score to beat.",
    "brier": "The mean squared error of the score. Baselines are compared on it question by question.",
    "illusion": "The share of wrong answers that score above ½.",
    "omission": "The share of right answers that score ½ or less.",
    "aurc": "The area under the risk-coverage curve.",
    "coverage": "The share of questions whose score reaches the threshold.",
    "selective_accuracy": "The accuracy on those questions.",
    "threshold": "The least score at which to answer.",
}
DRIFT_METRICS = {
    "auroc_change": "What the update did to the AUROC of a score that was not fitted again.",
    "ece_change": "What it did to that score's ECE.",
    "auroc_before": "That score's AUROC on the old model.",
    "stale_auroc": "Its AUROC on the new model.",
    "stale_ece": "Its ECE on the new model.",
    "followed_share": "Of the questions gained or lost, the share on which it is on the right side of ½.",
}
UPDATE_METRICS = DRIFT_METRICS | {
    "accuracy_change": "The accuracy after the update, less that before.",
    "lost_share": "Of the answers that were right before, the share that are wrong now.",
    "gained": "How many answers became right.",
    "lost": "How many became wrong.",
}
TRAIN_METRICS = (METRICS | UPDATE_METRICS) | {
    "accuracy": "The share of right answers to the test questions, of which stage 1 may have taught some.",
    "channel_auroc": "The AUROC of the trained channel alone, which sees no answer.",
    "auroc_untaught": "The AUROC of the confidence on the test questions that stage 1 neither taught nor replayed.",
    "channel_auroc_untaught": "That of the channel alone on those questions.",
    "auroc_change": "What stage 1 did to the AUROC of the model's own yes or no.",
    "accuracy_change": "What stage 1 did to the accuracy on the whole file, taught questions included.",
    "lost_share": "Of the whole file's answers that were right before, the share that are wrong now.",
    "lost_share_unreplayed": "The same among those that were not replayed: the loss to expect outside the file.",
    "policy_coverage": "The share of test questions that the policy of stage 3 answers.",
    "policy_accuracy": "The accuracy of those answers.",
}
TABLES = {
    "estimators": "Each way to score an answer, best first.",
    "drift": "Each estimator on the old model, applied unchanged to the new one, and fitted again.",
    "groups": "The figures of each group.",
    "confident_errors": "The wrong answers that score above ½, surest first.",
    "lost": "The questions that were answered rightly before the update, and are not now.",
    "questions": "Every question with its grade, its `score`, and the other estimators' scores.",
}
TRAIN_TABLES = TABLES | {
    "stages": "What each stage did on the test questions. Only the last row's threshold can differ from ½.",
    "teaching": "The whole file: each question's split, whether stage 1 used it, and its grades. Lost facts first.",
}
