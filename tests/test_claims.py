"""docs/claims.md gives each claim a verdict and a link. `make docs` checks that the link's section exists."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
CLAIMS = (DOCS / "claims.md").read_text(encoding="utf-8").partition("## The papers")[0]
ROW = re.compile(r"^\| `(?P<method>[\w-]+)` \|[^|]+\| \[(?P<verdict>[^]]+)\]\((?P<page>[^)#]+)#[\w-]+\) \|$", re.M)
ROWS = list(ROW.finditer(CLAIMS))


def test_every_claim_has_a_known_verdict_that_links_to_its_methods_page():
    assert len(ROWS) == len(re.findall(r"^\| `", CLAIMS, re.MULTILINE))
    for row in ROWS:
        assert row["verdict"].startswith(("Reproduced", "In part", "Not at our scale", "Not tested"))
        assert row["page"] == f"methods/{row['method']}.md"


def test_every_method_has_a_claim():
    assert {row["method"] for row in ROWS} == {page.stem for page in (DOCS / "methods").glob("*.md")} - {"metrics"}


def test_claims_that_did_not_reproduce_come_first():
    others = [not row["verdict"].startswith("Not at our scale") for row in ROWS]
    assert others == sorted(others)
