from pathlib import Path


def test_a_rejected_model_fails_the_suite_and_its_dependants_and_the_earlier_one_stays(cli, suite):
    def check(first, *words, other=1):
        suite(train=first, use='source = "@train/number"', other=f"value = {other}")
        return cli("check", "--out", "out", "--json", *words)

    assert check("value = 7").status == 0
    run = check('rejected = "it got worse"', other=2)
    assert (run.status, [each["status"] for each in run.json["checks"]]) == (1, ["failed", "skipped", "measured"])
    assert "No model was saved, because it got worse." in Path("out/summary.md").read_text()
    assert "No model was saved" in Path("out/junit.xml").read_text()
    assert sorted(each.name for each in Path("out/checks.previous").iterdir()) == ["train", "use"]
    assert check('rejected = "it got worse"', "--no-strict", "--only", "train").status == 1
    assert check('rejected = "it got worse"', "--only", "other").status == 0
    assert Path("out/checks.previous/train/number.txt").read_text() == "7.0"
    assert check("value = 7").status == 0
    assert not Path("out/checks.previous").exists()
