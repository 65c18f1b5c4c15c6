from seatrial.core.result import Line, Result, Transcript
from seatrial.report.html import MOST_CHARACTERS, MOST_LINES, check_page
from seatrial.suite.gate import judge


def page(*transcripts):
    stored = Result.model_validate_json(Result(headline="Played.", transcripts=list(transcripts)).model_dump_json())
    return check_page(judge("played", "Played", None, stored, []))


def test_every_text_stays_text():
    text = '"><script>alert(1)</script>'
    line = Line(label=text, text=text, note=text, reply=text)
    shown = page(Transcript(title=text, summary=text, lines=[line], withheld=False))
    assert "<script" not in shown
    assert shown.count("&lt;script&gt;") == 6


def test_replies_are_left_out_unless_asked_for():
    lines = [Line(label="Test 1", text="2 4 6", reply="my own words")]
    withheld = page(Transcript(title="one", lines=lines))
    assert ("2 4 6" in withheld, "my own words" in withheld, "--show-replies" in withheld) == (True, False, True)
    shown = page(Transcript(title="one", lines=lines, withheld=False))
    assert ("my own words" in shown, "--show-replies" in shown, "The rest is in" in shown) == (True, False, False)


def test_many_transcripts_are_cut_between_two_of_them():
    shown = page(*[Transcript(title="one", lines=[Line(label="turn")] * 99)] * 60)
    assert shown.count("<li class") == MOST_LINES // 100 * 99
    assert "The rest is in" in shown


def test_one_long_transcript_is_cut_and_each_reply_keeps_its_end():
    lines = [Line(label="turn", reply="x" * 10_000 + "the answer")] * 1000
    shown = page(Transcript(title="one", lines=lines, withheld=False))
    assert len(shown) < 1.1 * MOST_CHARACTERS
    assert shown.count("the answer") == shown.count("<li class") > 100
    assert "The rest is in" in shown
