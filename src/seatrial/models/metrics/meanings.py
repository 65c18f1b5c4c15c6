"""What the table means; the scores name the metrics. Help and suite validation read this, so it imports nothing."""

TABLES = {"worst_items": "The ten worst items of each metric that has items and a direction."}
