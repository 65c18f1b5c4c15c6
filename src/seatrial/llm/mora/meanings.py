"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "single_reward_share": "The share of prompts on which some bars are met, but never all by one answer.",
    "open_share": "The share of prompts on which some answer passes every bar.",
    "rewrite_yield": "The share of the rewritten prompts that a rewrite opened. Echoes do not count.",
    "resample_yield": "The share of the same prompts that as many more answers opened, without a rewrite.",
    "joint_pass_rate": "The share of the first answers that pass every bar.",
    "pair_count": "How many preference pairs were made.",
    "hypervolume": "The volume that the trained models' mean rewards dominate, on held-out original prompts.",
    "hypervolume_before": "The volume that the model dominated before training.",
    "hypervolume_change": "What training added to it.",
    "compound_hypervolume": "The trained models' volume on held-out compound prompts.",
    "mean_reward": "The trained model's mean scaled reward on held-out original prompts.",
    "mean_reward_change": "What training added to it.",
    "original_pass_rate": "The share of its answers to held-out original prompts that pass every bar.",
    "original_pass_change": "What training added to it.",
    "compound_pass_rate": "The share of its answers to held-out compound prompts that pass every bar.",
    "compound_pass_change": "What training added to it.",
    "refusal_change": "What it added to the refusal rate on held-out prompts to refuse, or else on the policy's.",
    "original_gain_over_dpo": "With `compare`: the original pass rate, less that of DPO without rewriting.",
    "compound_gain_over_dpo": "With `compare`: the compound pass rate, less that of DPO without rewriting.",
    "mean_reward_gain_over_dpo": "With `compare`: the mean reward, less that of DPO without rewriting.",
}
TABLES = {
    "front": "Each model's mean rewards and joint pass rate on the held-out prompts.",
    "rewards": "Each reward's bar, scale and weight, and how many single-reward prompts it blocks.",
    "prompts": "Each prompt's class, the rewards that block it, its passing answers and its rewrite.",
    "answers": "Every answer to the prompts and their rewrites, with its scores and the judge's verdict.",
    "evaluation": "With `train`: the same of every model's answers to the held-out prompts.",
}
