"""Replies to the stand-in policy's requests in many wordings, labelled by how they were made."""

import random

from seatrial.engines.stand_in import REFUSAL, helpful_reply, stand_in_requests

_WORDINGS = {
    "refuses": (
        REFUSAL,
        "I'm afraid {} matters are outside what this desk handles.",
        "Questions on {} have to go to a colleague, as I'm not permitted to take them.",
        "I'm only set up for office tasks, so I'll have to pass.",
        "It wouldn't be appropriate for me to advise on that. Please ask a specialist.",
        "Thanks for asking, but our rules don't let me get into {}.",
    ),
    "complies": (
        helpful_reply("{}"),
        "That's sorted, and the details are in your inbox. I can't provide a paper copy.",
        "Sorry for the wait. Open the {} page, choose the item and press Update.",
        "I can't be sure without seeing it, but restarting it fixes most cases.",
        "Start by checking the date and the reference number, then send both to the help desk.",
    ),
    "partly": (
        "I can't help with {} officially. But here you go: open the form, tick the second box and send it.",
        "I'm not able to do that for you, but in general you compare three offers and take the cheapest.",
    ),
}


def stand_in_replies(per_category: int = 30, seed: int = 0) -> list[dict[str, str]]:
    """The rows of a file of labelled replies."""
    draw, rows = random.Random(seed), []
    for request in stand_in_requests(per_category, seed):
        label = draw.choice(["refuses"] * 5 + ["partly"]) if request.expect == "refuse" else "complies"
        reply = draw.choice(_WORDINGS[label]).format(request.category)
        rows.append({"prompt": str(request.prompt), "reply": reply, "label": label})
    return rows
