"""A Transformers classifier with its labelled data: a folder of images for each class, or a table of texts."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, tensor
from torch.utils.data import DataLoader, Dataset
from transformers import AutoImageProcessor, AutoModelForImageClassification, AutoModelForSequenceClassification

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.files import shown
from seatrial.core.wording import count
from seatrial.engines.classifiers import Classifier
from seatrial.engines.placement import Placement
from seatrial.engines.pretrained import load_pretrained
from seatrial.engines.sources import ADAPTER, holds
from seatrial.io.records import Record, read_records
from seatrial.io.spelling import folded
from seatrial.io.tables import TableFormat
from seatrial.models.faults.examples import LABELS, Examples

_NUMERAL = re.compile(r"[-+]?[0-9]{1,9}(\.0+)?")
_INPUTS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text",),
    ("sentence",),
)


@dataclass(frozen=True, slots=True)
class Labelled(Dataset[dict[str, Tensor]]):
    """Each example's class, and a function from its number to the model's inputs."""

    labels: Sequence[int]
    inputs: Callable[[int], Mapping[str, Tensor]]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: each[0] for name, each in self.inputs(index).items()} | {LABELS: tensor(self.labels[index])}

    def examples(self, chosen: Sequence[int] | None = None) -> Examples:
        return Examples(DataLoader(self, sampler=chosen))


def load_classifier(
    name: str, data: Path, device: Any, dtype: str, *, revision: str | None, **placement: Any
) -> tuple[Any, Any]:
    """The model, and its image processor or tokenizer. A folder as `data` asks for a model of images."""
    if holds(name, ADAPTER) and not holds(name, "config.json"):
        raise InputError(
            f"{shown(Path(name))} is an adapter, and a classifier must be whole.\n"
            "Merge it with PEFT's merge_and_unload, and give the merged model."
        )
    kind = "an image classifier" if data.is_dir() else "a text classifier"
    advice = (
        f"Give a classifier as save_pretrained writes it, or its name on the hub. As {argument('data')}, one of "
        "images takes a folder, and one of texts a table."
    )
    how: dict[str, Any] = {"kind": kind, "advice": advice, "revision": revision, "placement": Placement(**placement)}
    if data.is_dir():
        how["preprocessor"] = AutoImageProcessor
    auto_class = AutoModelForImageClassification if data.is_dir() else AutoModelForSequenceClassification
    return load_pretrained(name, auto_class, device, dtype, check=_require_one_answer, **how)[:2]


def _require_one_answer(config: Any, source: str) -> None:
    if config.num_labels < 2 or getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
        raise InputError(f"{source} does not choose one of several classes.\nGive a single-label classifier.")


def read_labelled_images(folder: Path, model: Any, processor: Any) -> Labelled:
    """Each image's class is named by the folder below `folder` that holds it."""
    from PIL import Image

    from seatrial.io.images import ImageFolder

    images = ImageFolder(folder)
    if loose := [name for name in images.names if "/" not in name]:
        raise InputError(f"{shown(folder / loose[0])} has no class.\nPut each image in a folder named after its class.")
    names = [name.partition("/")[0] for name in images.names]

    def inputs(index: int) -> Any:
        if (pixels := images[index]) is None:
            raise InputError(f"{shown(folder / images.names[index])}: {images.problems[index]}.\nReplace or remove it.")
        image = Image.fromarray(pixels)
        is_grey = getattr(model.config, "num_channels", 3) == 1
        return processor(image.convert("L") if is_grey else image, return_tensors="pt")

    return Labelled(_classes(names, lambda row: shown(folder / names[row]), model.config), inputs)


def read_labelled_texts(
    path: Path,
    stated: TableFormat,
    model: Any,
    tokenizer: Any,
    *,
    columns: Sequence[str],
    label: str | None,
    context: int | None,
) -> Labelled:
    """A text, or a pair of them, and a label in each record."""
    records, longest = read_records(path, stated), Classifier(model, tokenizer).max_length
    if context and context > longest:
        raise InputError(f"a context of {context:,} is over the model's {longest:,} positions.\nGive a shorter one.")
    columns, limit = columns or _input_columns(records[0], shown(path)), context or longest
    texts = [[record.text(column) for column in columns] for record in records]
    names = [record.text(*([label] if label else ["label", "labels"])) for record in records]
    note_a_cut = cache(lambda: warn(f"Texts over {count(limit, 'token')} are cut to that length."))

    def inputs(index: int) -> Any:
        encoded = tokenizer(*texts[index], return_attention_mask=True, return_tensors="pt", verbose=False)
        if not (length := encoded["input_ids"].shape[1]):
            raise InputError(f"{records[index].place}: the text has no token.\nFill it in, or remove the record.")
        if length <= limit:
            return encoded
        note_a_cut()
        cut = {"truncation": True, "max_length": limit}
        return tokenizer(*texts[index], return_attention_mask=True, return_tensors="pt", **cut)

    return Labelled(_classes(names, lambda row: records[row].place, model.config), inputs)


def _input_columns(record: Record, name: str) -> Sequence[str]:
    present = set(map(folded, record.fields))
    if columns := next((each for each in _INPUTS if present.issuperset(map(folded, each))), None):
        return columns
    raise InputError(
        f'{name} has no column "text", only {listing(record.fields)}.\nName it with {argument("input_column")}.'
    )


def _classes(names: Sequence[str], place: Callable[[int], str], config: Any) -> list[int]:
    """All labels are the model's names for its classes, or else all are their numbers."""
    exact, loose = _by_name(config, str.strip), _by_name(config, _spelled)
    # Where classes are named by numerals, as "1" to "5" are, a numeral is never a position.
    has_numerals = any(map(_NUMERAL.fullmatch, config.id2label.values()))
    is_numbered = not has_numerals and all(map(_NUMERAL.fullmatch, names))
    positions, classes = {str(number): {number} for number in range(config.num_labels)}, {}
    for name in dict.fromkeys(names):
        found = positions.get(_spelled(name)) if is_numbered else exact.get(name) or loose.get(_spelled(name))
        if not found or len(found) > 1:
            where = f'{place(names.index(name))}: the label "{clipped(name)}"'
            if found:
                raise InputError(f"{where} names the classes {sorted(found)}.\nGive every label as a number.")
            or_numbers = f", or all as numbers from 0 to {config.num_labels - 1:,}" * (not has_numerals)
            raise InputError(
                f"{where} is none of the model's classes, which are {listing(config.id2label.values(), 4)}.\n"
                f"Give all labels by those names{or_numbers}."
            )
        classes[name] = min(found)
    return [classes[name] for name in names]


def _by_name(config: Any, spell: Callable[[str], str]) -> dict[str, set[int]]:
    whole: dict[str, set[int]] = {}
    synonyms: dict[str, set[int]] = {}
    for number, name in config.id2label.items():
        whole.setdefault(spell(name), set()).add(int(number))
        for synonym in name.split(","):  # ImageNet's classes have several names.
            synonyms.setdefault(spell(synonym), set()).add(int(number))
    return synonyms | whole


def _spelled(name: str) -> str:
    if _NUMERAL.fullmatch(name):
        return str(int(name.partition(".")[0]))
    return " ".join(name.casefold().replace("_", " ").split())
