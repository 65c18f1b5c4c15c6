"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "alignment_confidence": "The least sure view's score, from 0 to 1. Under 0.5 its alignment is a guess.",
    "aligned_share": "The share of rows, outside the reference view, whose cluster means what it does there.",
    "paired_share": "The share of all rows whose object is known to be in another view.",
    "views": "How many views were clustered. A party that was lost does not count.",
    "bytes_up": "The size of all messages from the parties to the server.",
    "bytes_down": "The size of all messages from the server to the parties.",
}
TABLES = {
    "views": "How each view was aligned with the reference, how surely, and whether it shaped the clusters.",
    "clusters": "Each cluster's rows in each view, and a typical one: the row whose id would help most.",
    "matches": "For views matched by their categories: each match's evidence, and its runner-up.",
    "labels": "Each row's cluster. Where aligned is false, the same number may mean something else in another view.",
}
PARTY_METRICS = {
    "alignment_confidence": "This view's score, or for the reference the least sure view's. Under 0.5: a guess."
} | {name: METRICS[name] for name in ("bytes_up", "bytes_down")}
