"""`seatrial multiview`: clusters that mean the same in several parties' tables, and `join` for a remote party."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.federation import TRAFFIC_METRICS
from seatrial.commands.multiview.options import MultiviewOptions, PartyOptions
from seatrial.core.result import Result

_LABELS = "Each row's cluster. Where aligned is false, the same number may mean something else in another view."


def run(options: MultiviewOptions) -> Result:
    from seatrial.commands.multiview.running import serve

    return serve(options)


def run_party(options: PartyOptions) -> Result:
    from seatrial.commands.multiview.running import join

    return join(options)


def demo(folder: Path, seed: int) -> MultiviewOptions:
    from seatrial.commands.multiview.machines import write_views

    return MultiviewOptions(views=write_views(folder, seed), clusters=6, id_column="serial")


COMMAND = Command(
    options=MultiviewOptions,
    run=run,
    metrics={
        "alignment_confidence": "The least sure view's score, from 0 to 1. Under 0.5 its alignment is a guess.",
        "aligned_share": "The share of rows, outside the reference view, whose cluster means what it does there.",
        "paired_share": "The share of all rows whose object is known to be in another view.",
        "views": "How many views were clustered. A party that was lost does not count.",
        **TRAFFIC_METRICS,
    },
    tables={
        "views": "How each view was aligned with the reference, how surely, and whether it shaped the clusters.",
        "clusters": "Each cluster's rows in each view, and a typical one: the row whose id would help most.",
        "matches": "For views matched by their categories: each match's evidence, and its runner-up.",
        "labels": _LABELS,
    },
    imports=("seatrial.commands.multiview.running",),
    comparable_on=("clusters", "aligned", "id_column"),
    demo=demo,
)

JOIN = Command(
    options=PartyOptions,
    run=run_party,
    metrics={
        "alignment_confidence": "This view's score, or for the reference the least sure view's. Under 0.5: a guess.",
        **TRAFFIC_METRICS,
    },
    tables={"labels": _LABELS},
    imports=("seatrial.commands.multiview.running",),
)
