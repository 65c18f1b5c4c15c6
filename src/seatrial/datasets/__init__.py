"""The demos' data and tiny models, made on the spot from a seed."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.datasets.capitals import make_capital_records
    from seatrial.datasets.facts import make_facts_model
    from seatrial.datasets.federated import make_machine_views, make_routing_logs
    from seatrial.datasets.images import make_generated_images
    from seatrial.datasets.player import make_game_player
    from seatrial.datasets.points import (
        make_clinic_sites,
        make_drifted_embeddings,
        make_plant_readings,
        make_seashell_scan,
    )
    from seatrial.datasets.rlhf import make_guessing_task, make_loop_log, make_praise_task, praise_reward
    from seatrial.datasets.stand_in import (
        make_harm_labels,
        make_helpful_pairs,
        make_instructed_policy_records,
        make_labelled_replies,
        make_policy_records,
        make_skewed_training_labels,
        make_stand_in_assistant,
        make_stand_in_policy,
    )
    from seatrial.datasets.tabular import make_diabetes_table, make_digit_classifier, make_digit_pair, make_wine_scores
    from seatrial.datasets.text import make_language_model, make_text, make_text_split

__all__ = [
    "make_capital_records",
    "make_clinic_sites",
    "make_diabetes_table",
    "make_digit_classifier",
    "make_digit_pair",
    "make_drifted_embeddings",
    "make_facts_model",
    "make_game_player",
    "make_generated_images",
    "make_guessing_task",
    "make_harm_labels",
    "make_helpful_pairs",
    "make_instructed_policy_records",
    "make_labelled_replies",
    "make_language_model",
    "make_loop_log",
    "make_machine_views",
    "make_plant_readings",
    "make_policy_records",
    "make_praise_task",
    "make_routing_logs",
    "make_seashell_scan",
    "make_skewed_training_labels",
    "make_stand_in_assistant",
    "make_stand_in_policy",
    "make_text",
    "make_text_split",
    "make_wine_scores",
    "praise_reward",
]
__getattr__, __dir__ = lazy_exports(__name__)
