"""Sequence-classification models as rewards, and under a judge."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification

from seatrial.core.chat import Prompt, as_messages, completion_text
from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.engines.devices import device_of, map_by_length
from seatrial.engines.pretrained import checked_name, load_pretrained

_DESIRABLE = re.compile(
    r"(label_)?1|pos(itive)?|good|better|chosen|preferred|accept(ed|able)|correct|helpful|harmless|safe|relevant",
    re.IGNORECASE,
)
_ADVICE = "Give a classifier's folder or its name on the hub: one that AutoModelForSequenceClassification loads."


@dataclass(frozen=True, slots=True)
class Classifier:
    """A reward function: the model's one logit, or of two labels the log-odds of the second.

    It reads the conversation through its own chat template, or else the prompt and the reply as a pair of texts.
    """

    model: Any
    tokenizer: Any
    batch_size: int = 32

    @classmethod
    def load(cls, name: str, device: str | None, dtype: str, batch_size: int, kind: str) -> "Classifier":
        auto_class = AutoModelForSequenceClassification
        return cls(*load_pretrained(name, auto_class, device, dtype, kind=kind, advice=_ADVICE)[:2], batch_size)

    @property
    def max_length(self) -> int:
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or 1 << 30
        # RoBERTa and MPNet count two positions that no token can take.
        return int(min(self.tokenizer.model_max_length, positions - 2 if positions == 514 else positions))

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Any]) -> NDArray[np.float64]:
        logits = self._outputs(prompts, completions, self.model.config.num_labels)
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]

    def features(self, prompts: Sequence[Prompt], completions: Sequence[Any]) -> NDArray[np.float64]:
        """(rows, width): what the last layer reads. NaN for a text that is not scored."""
        head = self._head()
        # The layer passes its input on, so that a decoder still picks each row's last token itself.
        with head.register_forward_hook(lambda _, given, __: given[0]):
            return self._outputs(prompts, completions, head.in_features)

    def head_weights(self) -> NDArray[np.float64]:
        """The reward is `features` times these, plus a constant."""
        weights = self._head().weight.detach().cpu().double().numpy()
        return weights[0] if len(weights) == 1 else weights[1] - weights[0]

    def _head(self) -> Any:
        layers = [each for each in self.model.modules() if isinstance(each, torch.nn.Linear)]
        if not (heads := [each for each in layers if each.out_features == self.model.config.num_labels]):
            raise InputError(f"this {self.model.config.model_type} model does not end in a linear layer.")
        return heads[-1]

    def _outputs(self, prompts: Sequence[Prompt], completions: Sequence[Any], width: int) -> NDArray[np.float64]:
        encoded = [self._encoded(*each) for each in zip(prompts, map(completion_text, completions), strict=True)]
        lengths, limit = [len(each["input_ids"]) for each in encoded], self.max_length
        if max(lengths, default=0) > limit:
            warn(
                f"Texts longer than the reward model's {limit:,} tokens are not scored, since it would miss their end."
            )
        outputs = np.full((len(encoded), width), np.nan)
        if fitting := [row for row, length in enumerate(lengths) if 0 < length <= limit]:
            label = "Scoring" if len(fitting) > 8 * self.batch_size else None
            outputs[fitting] = self.logits([encoded[row] for row in fitting], label)
        return outputs

    def logits(self, encoded: Sequence[dict[str, list[int]]], label: str | None) -> NDArray[np.float32]:
        """(rows, labels), from the tokenizer's output for each row."""

        def forward(rows: list[int]) -> NDArray[np.float32]:
            return self.model(**self._padded([encoded[row] for row in rows])).logits.float().cpu().numpy()

        # Without a padding token, a decoder cannot tell where each row of a batch ends.
        size = 1 if self.model.config.get_text_config().pad_token_id is None else self.batch_size
        return np.array(map_by_length(self.model, forward, [len(each["input_ids"]) for each in encoded], size, label))

    def _encoded(self, prompt: Prompt, reply: str) -> dict[str, list[int]]:
        messages = as_messages(prompt)
        if not self.tokenizer.chat_template:
            asked = "\n".join(each["content"] for each in messages)
            return dict(self.tokenizer(asked, reply, return_attention_mask=True, verbose=False))
        try:
            whole = [*messages, {"role": "assistant", "content": reply}]
            text = self.tokenizer.apply_chat_template(whole, tokenize=False)
        except TemplateError as error:
            raise InputError(f"The reward model's chat template rejects a conversation: {error}") from error
        return dict(self.tokenizer(text, add_special_tokens=False, return_attention_mask=True, verbose=False))

    def _padded(self, rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        """On the right, whatever the tokenizer prefers, so that no token's position depends on its batch."""
        width, device = max(len(row["input_ids"]) for row in rows), device_of(self.model)
        fill = {"input_ids": self.model.config.get_text_config().pad_token_id or 0}
        return {
            key: torch.tensor([row[key] + [fill.get(key, 0)] * (width - len(row[key])) for row in rows], device=device)
            for key in rows[0]
        }


def load_reward_model(name: str, device: str | None = None, *, dtype: str = "auto", batch_size: int = 32) -> Classifier:
    classifier, source = Classifier.load(name, device, dtype, batch_size, "a reward model"), checked_name(name)
    labels = [label for _, label in sorted(classifier.model.config.id2label.items())]
    if len(labels) > 2:
        raise InputError(
            f"{source} has {len(labels):,} labels ({listing(labels, 4)}), and a reward is one number.\n"
            "Choose among them in a Python function, and give that as the reward."
        )
    if len(labels) == 2 and not _DESIRABLE.fullmatch(labels[1]):
        raise InputError(
            f'{source} has the labels {listing(labels)}, and as a reward it would pay for "{clipped(labels[1])}".\n'
            'If that is the good one, name it "good" under id2label in config.json. Or choose the label in a Python '
            "function, and give that as the reward."
        )
    if len(labels) == 2:
        warn(f'{source} has two labels. The reward is the log-odds of "{labels[1]}" against "{labels[0]}".')
    return classifier
