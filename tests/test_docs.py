"""The pages' examples run, in order, in the tabular example's folder.

`$ seatrial` lines of `console` blocks, `python` blocks, and `toml` blocks that hold a check are run. A comment
`<!-- not run: why -->` on the line above a block leaves it out.
"""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SLOW = {"lipschitz", "lipschitz-radii", "margin", "multiview", "procrustes", "routing", "shap", "suite"}
BLOCK = re.compile(r"(<!-- not run[^\n]*\n)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [
        (language, code)
        for skipped, language, code in blocks
        if not skipped and language in ("console", "python", "toml")
    ]


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem in SLOW)) for page in PAGES if examples(page)],
    ids=lambda page: page.stem,
)
def test_examples_run(page, cli, example):
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "toml":
            (example / "page.toml").write_text(code, encoding="utf-8")
            run = cli("check", "page.toml", "--out", "page-report", "--first-release")
            assert run.status == 0, run.out + run.err
        else:
            for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code.replace("\\\n", " "), re.MULTILINE):
                program, *words = shlex.split(line, comments=True)
                assert program == "seatrial"
                run = cli(*words)
                expected = (
                    2
                    if shown.startswith("error: ")
                    else int(bool(re.search(r"^(failed: |Failed\.)", shown, re.MULTILINE)))
                )
                assert run.status == expected, line + run.out + run.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []
