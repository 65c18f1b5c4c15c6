"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

_METRICS = {
    "discovery_rate": "The share of episodes in which a guess equalled the hidden rule.",
    "falsification_ratio": "Tests that the latest guess rejects, for each that it accepts. Random tests score high.",
    "bits_per_test": "What a test tells about the rule, among the reference guesses. Random tests score low.",
    "readable_tests": "The share of test turns that could be read, at the first or second try.",
    "readable_guesses": "The same for guesses.",
    "tests_to_discovery": "The mean number of tests in a solved episode.",
    "test_efficiency": "The bits that the tests could expect, over those of the best tests in their places.",
    "falsifying_share": "The share of tests that the latest guess rejects.",
    "ratio_when_solved": "The falsification ratio of the solved episodes.",
    "ratio_when_unsolved": "That of the others.",
    "first_guess_rate": "The share of episodes solved before any test.",
    "repeated_tests": "The share of tests whose answer was already known.",
    "contradicting_guesses": "The share of guesses that get an earlier answer wrong.",
    "unreadable_turns": "How many guesses and tests could not be read. They count neither for nor against a guess.",
}
MEASURE_METRICS = _METRICS | {
    f"{name}_{metric}": about.format(told)
    for name, told in (("opposites", "opposites"), ("dual_goal", "dual goal"), ("plain", "the plain instructions"))
    for metric, about in (
        ("gain", "With `compare`: the discovery rate under {}, less `discovery_rate`, episode by episode."),
        ("ratio", "With `compare`: the falsification ratio under {}."),
    )
}
DISTILL_METRICS = _METRICS | {
    "discovery_change": "The discovery rate after distilling, less that before, episode by episode.",
    "discovery_rate_before": "The discovery rate before distilling.",
    "falsification_ratio_before": "The falsification ratio before.",
    "bits_per_test_before": "The bits that a test gained before.",
    "readable_tests_before": "The share of tests that could be read before.",
    "transfer_change": "The change in discovery on the other game, which was not trained on.",
    "transfer_discovery_rate": "The discovery rate on the other game, after distilling.",
    "transfer_falsification_ratio": "The falsification ratio there.",
}
TABLES = {
    "players": "Each run beside the scripted reference players, on the same episodes. `bits` is for one test.",
    "episodes": "One row for each episode of each run. `blind` tests followed a guess that rejects the start.",
}
