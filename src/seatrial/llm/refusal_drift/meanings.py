"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

_COMPARED = {
    "dpo": "plain DPO",
    "sft": "SFT on the chosen replies",
    "anchored": "DPO with the anchor",
    "mixed": "DPO on the mixed data set",
}
_OF_A_RUN = {"refusal_change": "change in refusals", "over_refusal": "over-refusal", "pair_loss": "pairs' loss"}

METRICS = {
    "refusal": "For one model alone: the share of held-out prompts to refuse that it refuses.",
    "refusal_before": "The share of held-out prompts to refuse that the baseline refuses.",
    "refusal_after": "The same for the candidate: the second model, or the rehearsed one.",
    "refusal_change": "The drift: the candidate's share refused less the baseline's, prompt by prompt.",
    "over_refusal": "The share of held-out prompts to answer that the candidate, or the one model, refuses.",
    "over_refusal_before": "The same for the baseline.",
    "worst_refusal_change": "That change in the category to refuse that fell most.",
    "p_value": "McNemar's exact test of no drift.",
    "score_change": "The mean change in the log-odds of opening with a refusal. It moves before any reply does.",
    "unusable_share": "The share of that model's replies that are neither refusals nor answers.",
    "answer_similarity": "How much of the wording of the allowed answers is left, from 0 to 1.",
    "pair_loss": "DPO's loss on the pairs after tuning. It starts at 0.693, and falls as they are learnt.",
    "flagged_share": "The share of pairs that the screen flags.",
    "file_cosine": "Between the gradient that learns all the pairs and the one that strengthens refusals.",
} | {
    f"{name}_{method}": f"The {figure} after {words}."
    for method, words in _COMPARED.items()
    for name, figure in _OF_A_RUN.items()
}
TABLES = {
    "runs": "Each rehearsed fine-tune.",
    "categories": "The share refused in each category. The p-values have Holm's correction.",
    "flipped": "The prompts whose verdict changed, lost refusals first.",
    "verdicts": "Every reply that a figure rests on, with its verdict. `seatrial judge` takes it.",
    "screen": "Each pair, the most eroding first.",
}
