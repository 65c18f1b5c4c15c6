"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "true_reward": "The final true reward of the foresighted loop, or the last audited score of a log.",
    "standard_true_reward": "That of standard iterated RLHF, from the same start.",
    "collapsed": "1 if the loop gave back more of its gain than the tolerance; 0 to 1 if noise leaves that open.",
    "proxy_gap": "The final proxy reward less the true one. It can be 0 in a collapsed loop.",
    "best_round": "The audited round to go back to.",
    "given_back": "The fall from the peak, as a share of the gain from the start to the peak.",
    "standard_collapsed": "As `collapsed`, for the standard loop.",
    "gain": "The foresighted loop's true reward less the standard loop's, paired by seed or prompt.",
    "labels": "How many labels the foresighted loop spent on training.",
    "practical_true_reward": "The final true reward of the practical arm.",
    "relaxed_true_reward": "That of the relaxed arm.",
    "labels_only_true_reward": "That of the arm that follows the labels and ignores the reward model.",
    "start_true_reward": "That of the model before training.",
    "answer_words": "The mean length of the trained model's answers.",
    "distinct_bigrams": "The share of their pairs of neighbouring words that are distinct.",
}
TABLES = {
    "arms": "Each loop's verdict and its true reward at the start, the peak and the end, averaged where noisy.",
    "rounds": "Each loop's true and proxy reward, penalty and labels used, by round.",
    "gradient": "In the linear environment: the standard loop's exact policy and steering gradients, by round.",
    "sweep": "With `sweep`: the final true reward at each gamma.",
    "answers": "With `model`: the answers to the held-out prompts at the start and at the end of each loop.",
}
