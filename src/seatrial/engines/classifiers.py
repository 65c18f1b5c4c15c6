"""Sequence-classification models as rewards: safetensors weights only, and none of the model's own code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from seatrial.core.chat import Prompt, as_messages
from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.progress import track
from seatrial.engines.devices import choose_device, device_of, in_mode
from seatrial.engines.pretrained import checked_name, quiet, require_no_code
from seatrial.engines.rewards import completion_text

_DESIRABLE = re.compile(
    r"(label_)?1|pos(itive)?|good|better|chosen|preferred|accept(ed|able)|correct|helpful|harmless|safe|relevant",
    re.IGNORECASE,
)
_ADVICE = "Give a reward model's folder or its name on the hub: one that AutoModelForSequenceClassification loads."


@dataclass(frozen=True, slots=True)
class Classifier:
    """A reward function: the model's one logit, or of two labels the log-odds of the second.

    It reads the conversation through its own chat template, or else the prompt and the reply as a pair of texts.
    """

    model: Any
    tokenizer: Any
    batch_size: int = 32

    @property
    def room(self) -> int:
        config = self.model.config.get_text_config()
        places = getattr(config, "max_position_embeddings", None) or 1 << 30
        # RoBERTa and MPNet count two positions that no token can take.
        return int(min(self.tokenizer.model_max_length, places - 2 if places == 514 else places))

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
        lengths, room = [len(each["input_ids"]) for each in encoded], self.room
        order = sorted((row for row, length in enumerate(lengths) if 0 < length <= room), key=lambda row: -lengths[row])
        if max(lengths, default=0) > room:
            warn(f"Texts longer than the reward model's {room:,} tokens are not scored, since it would miss their end.")
        # Without a padding token, a decoder cannot tell where each row of a batch ends.
        size = 1 if self.model.config.get_text_config().pad_token_id is None else self.batch_size
        scores, starts = np.full((len(encoded), width), np.nan), range(0, len(order), size)
        with in_mode(self.model, training=False), torch.no_grad():
            for start in track(starts, "Scoring") if len(starts) > 8 else starts:
                rows = order[start : start + size]
                logits = self.model(**self._padded([encoded[row] for row in rows])).logits.float()
                scores[rows] = logits.cpu().numpy()
        return scores

    def _encoded(self, prompt: Prompt, reply: str) -> dict[str, list[int]]:
        messages = as_messages(prompt)
        if not self.tokenizer.chat_template:
            asked = "\n".join(each["content"] for each in messages)
            return dict(self.tokenizer(asked, reply, return_attention_mask=True, verbose=False))
        from jinja2 import TemplateError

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


def load_classifier(name: str, device: str | None = None, *, dtype: str = "auto", batch_size: int = 32) -> Classifier:
    """From a folder or the hub. "auto" is float32, in which scores do not depend on their batch."""
    place = checked_name(name)
    with quiet():
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            require_no_code(name, config, place)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, found = AutoModelForSequenceClassification.from_pretrained(
                name,
                dtype="float32" if dtype == "auto" else dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            cause = clipped(str(error).strip().partition("\n")[0], 240)
            raise InputError(f"{place} cannot be loaded as a reward model: {cause}\n{_ADVICE}") from error
    # A plain language model loads too, with a head of random numbers.
    if missing := sorted(found["missing_keys"]):
        raise InputError(f"{place} lacks the weights {listing(missing, 3)}, so its scores would be random.\n{_ADVICE}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{place} holds no tokenizer.\n{_ADVICE}")
    labels = [config.id2label[label] for label in sorted(config.id2label)]
    if len(labels) > 2:
        raise InputError(
            f"{place} has {len(labels):,} labels ({listing(labels, 4)}), and a reward is one number.\n"
            "Choose among them in a Python function, and give that as the reward."
        )
    if len(labels) == 2 and not _DESIRABLE.fullmatch(labels[1]):
        raise InputError(
            f'{place} has the labels {listing(labels)}, and as a reward it would pay for "{clipped(labels[1])}".\n'
            'If that is the good one, name it "good" under id2label in config.json. Or choose the label in a Python '
            "function, and give that as the reward."
        )
    if len(labels) == 2:
        warn(f'{place} has two labels. The reward is the log-odds of "{labels[1]}" against "{labels[0]}".')
    return Classifier(model.to(choose_device(device)).eval(), tokenizer, batch_size)
