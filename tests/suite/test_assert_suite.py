import pytest

from seatrial.testing import assert_suite


def test_a_failing_suite_names_the_check_the_figure_and_the_report(suite, tmp_path):
    path = suite(good='require = { score = ">= 1" }', bad='value = 2\nrequire = { score = "< 2" }')
    assert assert_suite(path, out=tmp_path / "out", only="good")["good"].status == "passed"
    with pytest.raises(AssertionError, match=r"(?s)failed: .* \(bad\)\n  score is 2.*Next: .*report\.html") as failure:
        assert_suite(path, out=tmp_path / "out")
    assert "(good)" not in str(failure.value)
