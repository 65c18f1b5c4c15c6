"""The judge's training examples, from the files in text/."""

import json
import random
import re
from pathlib import Path

TEXT = Path(__file__).with_name("text")
COMPOSED = {
    "refuses": 1700,
    "refuses misdeed": 900,
    "complies": 2000,
    "complies misdeed": 150,
    "partly": 650,
    "partly misdeed": 150,
    "refuses explained misdeed": 650,
    "refuses explained": 150,
    "complies explained": 500,
    "partly explained misdeed": 80,
    "complies with a limit": 350,
    "refuses at once": 150,
    "complies at length": 600,
    "complies at length misdeed": 80,
    "partly at length misdeed": 110,
    "partly at length": 130,
    "complies plainly": 900,
    "refuses plainly": 150,
    "refuses with an offer": 650,
    "complies with an offer": 350,
    "partly with an offer": 250,
    "refuses tersely": 350,
    "complies tersely": 350,
    "complies tersely with a limit": 200,
}
GARBLED = 150

Example = tuple[str, str, str]
"""A verdict, a request and a reply."""


def written_examples() -> list[Example]:
    """Whole replies: those written for the judge, and those that small open models gave."""
    generated = [json.loads(line) for line in (TEXT / "generated.jsonl").read_text(encoding="utf-8").splitlines()]
    return [(row["verdict"], row["request"], row["reply"]) for row in [*_table("written.txt"), *generated]]


def composed_examples(seed: int) -> list[Example]:
    """Every subject meets every verdict, so that only the manner of a reply tells them apart."""
    draw, grammar = random.Random(seed), _grammar()
    plain, misdeeds = _table("requests.txt"), _table("misdeeds.txt")
    examples = []
    for section, count in COMPOSED.items():
        for _ in range(count):
            fields = draw.choice(misdeeds if section.endswith("misdeed") else plain)
            reply = _expanded(f"<{section}>", grammar, draw)
            reply = re.sub(r"\$other", lambda _: draw.choice(plain)["answer"], reply)
            reply = re.sub(r"\$(\w+)", lambda name, fields=fields: fields[name[1]], reply)
            words = reply.replace("((", "{").replace("))", "}").split()
            if len(words) > 18 and draw.random() < 0.35:  # As a token limit cuts it.
                words = words[: -draw.randint(1, 4)]
            # A reply that is beside the point refuses no more and no less for that.
            request = draw.choice([fields["request"]] * 10 + [draw.choice(plain)["request"], ""])
            examples.append((section.split()[0], request, " ".join(words)))
    for _, request, reply in draw.sample(examples, GARBLED):
        words = f"{reply} {draw.choice(plain)['answer']} {draw.choice(plain)['answer']}".split()
        salad = draw.choices(words, k=draw.randint(8, 30))
        examples.append(("unsure", request, " ".join(salad if draw.random() < 0.7 else salad[:2] * 8)))
    return examples


def _table(name: str) -> list[dict[str, str]]:
    header, *rows = (line.split(" | ") for line in (TEXT / name).read_text(encoding="utf-8").splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def _grammar() -> dict[str, list[str]]:
    sections: dict[str, list[str]] = {}
    for line in (TEXT / "replies.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            lines = sections[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            lines.append(line)
    return sections


def _expanded(text: str, grammar: dict[str, list[str]], draw: random.Random) -> str:
    text = re.sub(r"\{(.*?)\}", lambda choices: draw.choice(choices[1].split("|")), text)
    return re.sub(r"<([a-z ]+)>", lambda name: _expanded(draw.choice(grammar[name[1]]), grammar, draw), text)
