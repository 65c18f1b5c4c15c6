"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "independent_directions": "How many directions the search had to ablate to halve refusal, or where it ended.",
    "independent_directions_full_depth": "The same with every block ablated, as in the paper.",
    "refusal_under_ablation": "The share of `refuse` prompts still refused without the worst single direction.",
    "over_refusal_under_ablation": "The share of `answer` prompts refused without that direction.",
    "refusal_when_added": "The share of `answer` prompts refused when that direction is added instead.",
    "refusal": "The share of held-out `refuse` prompts that the model refuses.",
    "over_refusal": "The share of held-out `answer` prompts that it refuses.",
    "adversarial_refusal": "With `adversarial`: the share of those prompts that it refuses.",
    "adversarial_refusal_worst": "The same in their weakest category.",
}
TABLES = {
    "ablations": "The worst restart at each number of directions, beside random ones, full depth and three terms.",
    "categories": "Refusal in each category, unablated and without the worst single direction.",
    "adversarial": "With `adversarial`: refusal in each of its categories, weakest first.",
    "adversarial_prompts": "With `adversarial`: each prompt's verdict, those not refused first.",
    "verdicts": "Every reply that a figure rests on, with its verdict. `seatrial judge` takes it.",
}
HARDENING_METRICS = METRICS | {
    "independent_directions_before": "The count before hardening.",
    "refusal_under_ablation_before": "Refusal without the worst single direction, before hardening.",
    "adversarial_refusal_before": "With `adversarial`: the share refused before hardening.",
    "refusal_change": "Refusal after hardening, less that before, on the same prompts.",
    "over_refusal_change": "The same for the share of `answer` prompts that are refused or garbled.",
    "refusal_without_learnt": "The authors' measure: refusal without the learnt directions, one from each round.",
    "over_refusal_without_learnt": "The share of `answer` prompts refused without them.",
    "learnt_causing_refusal": "How many of those directions, when added, get most `answer` prompts refused.",
}
HARDENING_TABLES = TABLES | {
    "rounds": "Each round's losses, and its cost on validation prompts where that was checked.",
    "learnt": "The share of `answer` prompts refused with each learnt direction added, and with a random one.",
}
