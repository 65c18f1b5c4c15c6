"""A user's saved scikit-learn model. Opening one runs none of its code unless the user allows that."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seatrial.core.errors import InputError, listing
from seatrial.core.files import require_exists, shown
from seatrial.core.limits import require_within

MAX_UNPACKED_BYTES = 2 << 30
# Plain data holders that ordinary fitted models contain and that skops does not trust by itself.
_ALLOWED = {
    "numpy.dtype",
    "sklearn._loss.link.Interval",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.ensemble._hist_gradient_boosting.binning._BinMapper",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
}


def read_estimator(path: Path, *, allow_pickle: bool = False, trust: Sequence[str] = ()) -> Any:
    """Open a skops file, whose types must be on the allow-list or in `trust`, or a pickle if `allow_pickle`."""
    require_exists(path)
    name = shown(path)
    if path.is_dir():
        raise InputError(f"{name} is a folder.\nGive the model's file.")
    if zipfile.is_zipfile(path):
        return _read_skops(path, name, trust)
    if not allow_pickle:
        raise InputError(
            f"{name} is not a skops file, and opening a pickle runs whatever code it holds.\n"
            'Save the model with skops.io.dump(model, "model.skops"), or give --allow-pickle if you trust the file.'
        )
    import joblib

    try:
        return joblib.load(path)
    except Exception as error:  # Unpickling can raise anything that the model's own code does.
        raise InputError(f"{name} cannot be unpickled ({error!r}).\nInstall the packages that saved it.") from error


def _read_skops(path: Path, name: str, trust: Sequence[str]) -> Any:
    import skops.io

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        require_within(unpacked, MAX_UNPACKED_BYTES, where=name, unit="unpacked bytes", remedy="Use the Python API.")
        needed = skops.io.get_untrusted_types(file=path)
        if unknown := sorted(set(needed) - _ALLOWED - set(trust)):
            flags = " ".join(f"--trust {kind}" for kind in unknown)
            raise InputError(
                f"{name} holds types that are not on the allow-list: {listing(unknown)}.\nIf you trust them, give {flags}"
            )
        return skops.io.load(path, trusted=needed)
    except InputError:
        raise
    except Exception as error:  # skops has no error of its own for a damaged or foreign archive.
        raise InputError(
            f"{name} is not a skops model that can be read ({error!r}).\nSave it with skops.io.dump."
        ) from error
