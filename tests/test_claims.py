"""docs/claims.md repeats figures of the methods' pages, so it is held to them."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(
    r"^\| \[`(?P<method>[\w-]+)`\]\((?P<page>[^)#]+)#(?P<section>[\w-]+)\) "
    r"\|[^|]+\|(?P<figure>[^|]+)\|(?P<set_up>[^|]+)\| (?P<verdict>[^|]+) \|$",
    re.MULTILINE,
)
CLAIMS = (DOCS / "claims.md").read_text(encoding="utf-8")
ROWS = list(ROW.finditer(CLAIMS))


def numbers(text):
    """Whole numbers as written, with their sign, so that 0.8 is not found in 0.84, nor 4 in -4."""
    return set(re.findall(r"\N{MINUS SIGN}?\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?", text))


def section(page, anchor):
    parts = re.split(r"^## (.+)$", (DOCS / page).read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {title.lower().replace(" ", "-"): body for title, body in zip(parts[1::2], parts[2::2], strict=True)}[anchor]


def test_every_row_with_a_link_is_read():
    assert len(ROWS) == len(re.findall(r"^\| *\[", CLAIMS, re.MULTILINE)) > 0


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["method"])
def test_figures_stand_in_the_linked_section_of_the_methods_page(row):
    assert row["page"] == f"methods/{row['method']}.md"
    missing = numbers(row["figure"] + row["set_up"]) - numbers(section(row["page"], row["section"]))
    assert not missing, f"docs/claims.md has {sorted(missing)}, and docs/{row['page']} does not"


def test_a_verdict_on_a_tested_claim_has_a_figure_and_a_set_up():
    tested = [row for row in ROWS if row["verdict"] != "Not tested"]
    assert {row["verdict"] for row in tested} <= {"Reproduced", "In part", "Not at our scale"}
    assert [row[0] for row in tested if not (numbers(row["figure"]) and row["set_up"].strip())] == []


def test_every_method_has_a_claim():
    assert {row["method"] for row in ROWS} == {page.stem for page in (DOCS / "methods").glob("*.md")} - {"metrics"}


def test_claims_that_did_not_reproduce_come_first():
    others = [row["verdict"] != "Not at our scale" for row in ROWS]
    assert others == sorted(others)
