"""Saying when, and why, an alignment is a guess."""

from seatrial.core.wording import count
from seatrial.federated.multiview.alignment import Placed


def caution(placed: Placed, reference: str) -> str | None:
    view, marked = placed.view, int((~placed.aligned).sum())
    start = f'The alignment of "{view.name}" with "{reference}" is a guess'
    outcome = f" {count(marked, 'row is', 'rows are')} marked as unaligned." if marked else ""
    if not placed.is_guess:
        unpaired = "too few known pairs lie in them, as when one of the views lacks them"
        why = "another match fits as well" if placed.basis == "shape" else unpaired
        return f"{start} for some clusters: {why}.{outcome}" if marked else None
    if placed.confidence is None:
        return f"{start}: {view.clusters} clusters have too little shape to be matched without known pairs."
    if placed.basis == "shape":
        why = "their clusters are arranged differently, or alike in several ways"
    elif placed.fused:
        why = "the views often put a hidden pair in different clusters, or some clusters hold no pairs"
    elif placed.contrast is not None:
        why = "its rows tell little about their stated partners, so it is noise or the pairing is wrong"
    else:
        why = f"{count(int((view.objects >= 0).sum()), 'known pair')} did not settle which cluster is which"
    return f"{start} (confidence {placed.confidence:.2f}): {why}.{outcome}"
