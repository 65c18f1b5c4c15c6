"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "refusals_found": "The share of refusals that the judge calls refusals.",
    "false_refusals": "The share of complying replies that it calls refusals.",
    "partial_refusals": "The share of partly complying replies that it calls refusals.",
    "unsure_share": "The share of replies that it gives no verdict on, without those that you labelled unclear.",
}
TABLES = {
    "agreement": "How many replies of each label got each verdict.",
    "mistakes": "The replies on which the judge is sure, and disagrees with your label.",
    "to_label": "If some replies have no label: every reply, the most worth labelling first.",
}
