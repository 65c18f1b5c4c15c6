"""Figures as inline SVG. Their colours are the page's CSS variables, so one drawing serves light and dark."""

import io
import re
import warnings
from html import escape
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure as Canvas

from seatrial.core.figures import Figure
from seatrial.report.figures import add_legend, draw_on, label_of, size_of

# Stand-in colours, swapped for variables in the finished SVG.
_NAMES = ("text", "soft", "line", "faint", "card", "c0", "c1", "c2", "c3", "c4", "c5", "c6", "c7")
_INK = {name: f"#0102{place:02x}" for place, name in enumerate(_NAMES)}
_VARIABLES = {colour: f"var(--{name})" for name, colour in _INK.items()}
_GRID = "gap:8px;margin:8px 0;font-size:12px;line-height:1.3"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": _INK["text"],
    "axes.labelcolor": _INK["soft"],
    "axes.edgecolor": _INK["line"],
    "axes.facecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "figure.facecolor": "none",
    "grid.color": _INK["line"],
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.columnspacing": 1.2,
    **dict.fromkeys(("xtick.color", "ytick.color"), _INK["line"]),
    **dict.fromkeys(("xtick.labelcolor", "ytick.labelcolor"), _INK["soft"]),
}


def draw(figure: Figure, salt: str) -> str:
    """The figure's SVG, or HTML for pictures. `salt` keeps its ids apart from those of the page's other figures."""
    if figure.kind == "pictures":
        return _pictures(figure)
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE | {"svg.hashsalt": salt})
        # The browser, not matplotlib's font, draws the glyphs; and a cramped layout is still a picture.
        warnings.simplefilter("ignore")
        canvas = Canvas(figsize=size_of(figure), layout="constrained")
        axes = canvas.add_subplot()
        draw_on(axes, figure, _INK)
        add_legend(axes, figure, canvas.legend, loc="outside upper left", borderaxespad=0.1)
        drawn = io.StringIO()
        canvas.savefig(drawn, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = drawn.getvalue()
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], count=1, flags=re.DOTALL)
    return re.sub(r"<[^>]*>", _themed, svg)


def _pictures(figure: Figure) -> str:
    cells = "".join(
        f'<div><img src="data:image/png;base64,{escape(picture.png)}" alt="" '
        'style="display:block;width:100%;aspect-ratio:1;object-fit:contain;image-rendering:pixelated">'
        f'{escape(label_of(picture.label, 40))}<div class="soft">{escape(label_of(picture.note, 60))}</div></div>'
        for picture in figure.pictures
    )
    columns = f"repeat({4 if len(figure.pictures) > 3 else 3},minmax(0,1fr))"
    return f'<div style="display:grid;grid-template-columns:{columns};{_GRID}">{cells}</div>'


def _themed(tag: re.Match[str]) -> str:
    """Rewrite one tag. Users' text lies between tags, escaped, and is never touched."""
    text = re.sub(r"#0102[0-9a-f]{2}\b(?![\w)])", lambda colour: _VARIABLES.get(colour[0], colour[0]), tag[0])
    text = re.sub(r"font: (\d+ )?([\d.]+px) [^;\"]*", r"font-size: \2", re.sub(r"font-family: [^;\"]*;? ?", "", text))
    text = re.sub(r'^<g id="[^"]*"', "<g", text)
    return re.sub(r' (width|height|xmlns(:\w+)?)="[^"]*"', "", text) if text.startswith("<svg") else text
