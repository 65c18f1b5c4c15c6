"""A data set on the hub, `hf:OWNER/NAME[/CONFIG][@REVISION][:SPLIT]`, as the bytes of a Parquet file."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped, listing
from seatrial.io.containers import MAX_BYTES

_NAME = re.compile(
    r"hf:(?P<name>\w[\w.-]*/\w[\w.-]*)(/(?P<config>[^/@:]+))?(@(?P<revision>[^:]+))?(:(?P<split>.+))?", re.ASCII
)
_FORM = "Write hf:OWNER/NAME[/CONFIG][@REVISION][:SPLIT], such as hf:cais/mmlu/anatomy:test."
_PART = "Download a part of it with `hf download --repo-type dataset`, and give that file."


def as_parquet(path: Path) -> bytes:
    """The rows that the name stands for now, so their hash follows the data when a branch moves."""
    import pyarrow.parquet as parquet

    text = clipped(path.as_posix(), 200)
    if not (found := _NAME.fullmatch(path.as_posix())):
        raise InputError(f"{text} names no data set.\n{_FORM}")
    if not find_spec("datasets"):
        raise InputError(f"{text} is a data set on the hub.\nRun: pip install datasets")
    try:
        # `datasets` takes a folder of that name first, and its cache would miss an edit of the files there.
        with _quiet(), TemporaryDirectory() if Path(found["name"]).is_dir() else nullcontext() as cache:
            table = _rows(text, cache, **found.groupdict())
            require_within(table.nbytes, MAX_BYTES, where=text, unit="bytes", remedy=_PART)
            parquet.write_table(table.replace_schema_metadata().combine_chunks(), stream := io.BytesIO())
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The library has no common base for its errors.
        cause = clipped(" ".join(str(error).split()), 300)
        raise InputError(f"{text} cannot be loaded: {cause}\n{_FORM}") from error
    return stream.getvalue()


def _rows(text: str, cache: str | None, name: str, config: str | None, revision: str | None, split: str | None) -> Any:
    import datasets
    import pyarrow as pa

    builder = datasets.load_dataset_builder(name, config, revision=revision, cache_dir=cache)
    require_within(builder.info.download_size or 0, MAX_BYTES, where=text, unit="bytes", remedy=_PART)
    splits = list(builder.config.data_files or builder.info.splits or ())
    if split is None and len(splits) != 1:
        raise InputError(
            f"{text} has the splits {listing(splits)}.\nName one, as in {text}:{(splits or ['test'])[-1]}."
        )
    builder.download_and_prepare()
    rows = builder.as_dataset(split or str(splits[0]))
    table = rows.with_format("arrow")[:]
    for column, kind in rows.features.items():
        if isinstance(kind, datasets.ClassLabel):  # By name, and empty where a test split hides it as -1.
            names = [None if each is None or each < 0 else kind.names[each] for each in table[column].to_pylist()]
            table = table.set_column(table.column_names.index(column), column, pa.array(names, pa.string()))
    return table


@contextmanager
def _quiet() -> Iterator[None]:
    import datasets

    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if had_bars:
            datasets.enable_progress_bars()
