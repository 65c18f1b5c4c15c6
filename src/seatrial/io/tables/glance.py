"""How large a text table would be, found without parsing it, so that one past a limit is refused at once."""

from typing import IO

import numpy as np
from numpy.typing import NDArray

from seatrial.io.tables.source import Block, read_lines

_NEWLINE, _QUOTE = ord("\n"), ord('"')
_BEFORE_OPENING_QUOTE = np.frombuffer(b'\n,;\t| "', np.uint8)


def size_at_a_glance(text: IO[str], name: str, first: Block) -> tuple[int, int]:
    """The cells, and the bytes in memory, of a file that goes on as its `first` block starts."""
    assert first.lines is not None
    may_span_lines = first.is_grid and bool((np.diff(first.lines) > 1).any())
    rows, characters, first_characters, is_quoted = 1 - int(first.lines[0]), 0, 0, False
    while content := read_lines(text, name):
        first_characters, characters = first_characters or len(content), characters + len(content)
        codes = np.frombuffer(b"\n" + content.encode(errors="surrogatepass"), np.uint8)
        ends: NDArray[np.intp] = np.flatnonzero(codes == _NEWLINE)
        ends = ends[1:] if first.is_grid and first.cells.num_columns == 1 else ends[1:][np.diff(ends) > 1]
        if may_span_lines:
            quotes = np.flatnonzero(codes == _QUOTE)
            if not np.isin(codes[quotes[int(is_quoted) :: 2] - 1], _BEFORE_OPENING_QUOTE).all():
                break  # A quote inside a cell: only the parser can tell where the rows end from here on.
            ends = ends[np.searchsorted(quotes, ends) % 2 == is_quoted]
            is_quoted ^= bool(len(quotes) % 2)
        rows += len(ends)
    growth = min(rows / len(first.lines), characters / first_characters)
    return rows * first.cells.num_columns, int(first.cells.nbytes * growth)
