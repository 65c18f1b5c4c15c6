"""An ONNX model of a table, run by onnxruntime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped, listing
from seatrial.engines.categories import Column
from seatrial.engines.native.base import Floats, NativeModel, as_numbers

_TEXT = "tensor(string)"
_TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16, _TEXT: object}
_TYPES |= {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(bool)": np.bool_}
_LINKS = {"Sigmoid", "Softmax", "Exp", "ArgMin"}
"""The nodes that turn margins into probabilities. Isotonic calibration is exported as a look-up by ArgMin."""


class OnnxModel(NativeModel):
    """It has an input for each column, under that column's name, or takes them side by side, without names."""

    def __init__(self, graph: Any) -> None:
        """`graph` is an `onnx.ModelProto`."""
        import onnxruntime

        self.graph = graph
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4  # Its errors reach us as exceptions.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        onnxruntime.disable_telemetry_events()
        self.session = onnxruntime.InferenceSession(graph.SerializeToString(), settings, ["CPUExecutionProvider"])
        self._feeds = self.session.get_inputs()
        widths = [_width(feed) for feed in self._feeds]
        self._starts = np.cumsum([0, *widths])
        self._types = [feed.type for feed, width in zip(self._feeds, widths, strict=True) for _ in range(width)]
        outputs, classes = self.session.get_outputs(), _class_labels(graph)
        self._label = outputs[0].name if classes is not None and len(outputs) > 1 else None
        if len(outputs) > 1 and classes is None:
            raise InputError(
                f"the model has the outputs {listing(each.name for each in outputs)}.\nExport it with one."
            )
        self._scores = outputs[0 if self._label is None else 1].name
        self._score_shape = outputs[0].shape
        names = [feed.name for feed in self._feeds] if len(widths) > 1 and max(widths) == 1 else None
        super().__init__(sum(widths), names, classes, names_classes=True)
        self.names_classes = classes is not None and classes != list(range(len(classes)))
        links = {node.op_type for node in graph.graph.node} & _LINKS
        self.gives_probabilities = bool(links) or not any(map(_gives_margins, graph.graph.node))

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            type(self),
            (self.graph,),
            {key: each for key, each in vars(self).items() if key not in ("session", "_feeds")},
        )

    def name_classes(self, classes: Sequence[Any], where: str) -> None:
        # A network's graph does not say that its output is a classifier's.
        if not hasattr(self, "classes_"):
            width = self._score_shape[-1] if len(self._score_shape) > 1 else 1
            self.classes_ = np.arange(max(width, 2) if isinstance(width, int) else len(classes))
        super().name_classes(classes, where)

    def coded_columns(self) -> set[int]:
        """XGBoost's and LightGBM's splits on categories are exported as tests of equality."""
        coded = set()
        for node in self.graph.graph.node:
            if (
                node.op_type.startswith("TreeEnsemble")
                and len(self._feeds) == 1
                and node.input[0] == self._feeds[0].name
            ):
                settings = attributes(node)
                nodes = zip(settings.get("nodes_featureids", ()), settings.get("nodes_modes", ()), strict=False)
                coded |= {at for at, mode in nodes if mode in (b"BRANCH_EQ", b"BRANCH_NEQ")}
        return coded

    def columns(self, table: pd.DataFrame) -> list[Column]:
        columns = super().columns(table)
        for column, kind in zip(columns, self._types, strict=True):
            column.is_opaque = kind == _TEXT
        return columns

    def inputs(self, table: Any) -> NDArray[Any]:
        if _TEXT not in self._types:
            return super().inputs(table)
        frame = self.in_order(table)
        cells = np.empty(frame.shape, dtype=object)
        for at, (name, column) in enumerate(frame.items()):
            cells[:, at] = self.filled(column).astype(str) if self._types[at] == _TEXT else as_numbers(column, name)
        return cells

    def scores(self, inputs: NDArray[Any]) -> Floats:
        scores = self._run(self._scores, inputs)
        if hasattr(self, "predict_proba") and not (scores.min() >= -1e-6 and scores.max() <= 1 + 1e-6):
            raise InputError("the model's scores are not probabilities.\nExport it with its softmax or sigmoid.")
        if hasattr(self, "predict_proba"):
            return scores.clip(0, 1)
        # For two classes, a margin comes with its negative.
        return scores[:, -1:] if len(getattr(self, "classes_", ())) == 2 else scores

    def decide(self, inputs: NDArray[Any], outputs: Floats) -> NDArray[np.intp]:
        if self._label is None:
            return super().decide(inputs, outputs)
        return pd.Index(_class_labels(self.graph)).get_indexer(self._run(self._label, inputs)[:, 0])

    def _run(self, output: str, inputs: NDArray[Any]) -> NDArray[Any]:
        feeds = {}
        for feed, start, stop in zip(self._feeds, self._starts, self._starts[1:], strict=False):
            cells, kind = inputs[:, start:stop], _TYPES[feed.type]
            if np.dtype(kind).kind in "ib" and (cells.astype(np.float64) % 1 != 0).any():
                raise InputError(
                    f'the model takes whole numbers for "{feed.name}", and found a gap or a fraction.\n'
                    "Export it with floats for that input."
                )
            feeds[feed.name] = cells.astype(kind) if len(feed.shape) == 2 else cells[:, 0].astype(kind)
        # An exporter that was shown one row may have fixed the batch at that.
        step = 1 if self._feeds[0].shape[0] == 1 else len(inputs)
        batches = ({name: cells[at : at + step] for name, cells in feeds.items()} for at in range(0, len(inputs), step))
        try:
            answers = [self.session.run([output], batch)[0] for batch in batches]
        except Exception as error:  # Its errors share no base class.
            raise InputError(
                f"onnxruntime cannot run the model on these rows ({clipped(' '.join(str(error).split()), 300)}).\n"
                "Give the columns that it was trained on, and export it for any number of rows."
            ) from error
        if isinstance(answers[0], list):
            labels = _class_labels(self.graph) or ()
            return np.array([[row[label] for label in labels] for batch in answers for row in batch])
        return np.concatenate(answers).reshape(len(inputs), -1)


def attributes(node: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {each.name: get_attribute_value(each) for each in node.attribute}


def _width(feed: Any) -> int:
    if (
        feed.type not in _TYPES
        or len(feed.shape) not in (1, 2)
        or not all(isinstance(each, int) for each in feed.shape[1:])
    ):
        raise InputError(
            f'the model\'s input "{feed.name}" is a {feed.type} of shape {feed.shape}, and so no part of a table.\n'
            "Export it with inputs of shape (rows, a fixed number of columns)."
        )
    return feed.shape[1] if len(feed.shape) == 2 else 1


def _class_labels(graph: Any) -> list[Any] | None:
    """Those of the last node that lists any, since an ensemble's members number theirs."""
    for node in reversed(graph.graph.node):
        for each in node.attribute:
            if each.name.startswith("classlabels_"):
                return [text.decode() for text in each.strings] or list(each.ints)
        if node.op_type == "ArrayFeatureExtractor" and node.input[0].startswith("classes"):
            from onnx.numpy_helper import to_array

            return next(
                (to_array(each).tolist() for each in graph.graph.initializer if each.name == node.input[0]), None
            )
    return None


def _gives_margins(node: Any) -> bool:
    if node.op_type not in ("LinearClassifier", "SVMClassifier"):
        return False
    settings = attributes(node)
    return settings.get("post_transform", b"NONE") == b"NONE" and "prob_a" not in settings
