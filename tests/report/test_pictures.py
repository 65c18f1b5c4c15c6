import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from seatrial.core.figures import Figure, Picture
from seatrial.core.result import Result
from seatrial.report.html import check_page
from seatrial.suite.gate import judge

PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


def encoded(image, kind):
    file = io.BytesIO()
    image.save(file, kind)
    return base64.b64encode(file.getvalue()).decode()


def test_a_stored_picture_is_drawn_whole_and_its_name_stays_text():
    name = '"><script>.png'
    figure = Figure(kind="pictures", title="Seen", pictures=[Picture.of(PIXELS, name, name)])
    stored = Result.model_validate_json(Result(headline="Seen.", figures=[figure]).model_dump_json())
    page = check_page(judge("seen", "Seen", None, stored, []))
    assert "<script" not in page
    assert page.count("&lt;script&gt;.png") == 2
    (png,) = re.findall(r'src="data:image/png;base64,([^"]*)"', page)
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(png))), PIXELS)


@pytest.mark.parametrize(
    "png",
    [
        Picture.of(PIXELS).png + '" onerror="',
        Picture.of(PIXELS).png[:24],
        encoded(Image.fromarray(PIXELS), "GIF"),
        encoded(Image.new("1", (1, 5000)), "PNG"),
    ],
    ids=["markup", "cut short", "not PNG", "large"],
)
def test_only_a_small_png_is_let_in(png):
    with pytest.raises(ValidationError):
        Picture(png=png)
