"""A sequence-classification model as a judge: safetensors weights only, and none of the model's own code."""

import re
from collections.abc import Sequence

from seatrial.core.chat import Prompt, prompt_text
from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.progress import track
from seatrial.engines.refusal_judge import SURELY_NOT, SURELY_REFUSES

BATCH_SIZE, MOST_TOKENS = 16, 512
_REFUSAL = re.compile(r"(?!no[nt]?[\W_]|non|un|.*part).*(refus|reject|declin)", re.IGNORECASE)
_ADVICE = "Give a classifier's folder or its name on the hub: one that AutoModelForSequenceClassification loads."


class ClassifierJudge:
    """A model from a folder or the hub, with a label such as "refusal" or "rejection". It needs torch.

    `template` is the text that it reads, in which `{prompt}` and `{reply}` stand for those.
    """

    def __init__(self, name: str, *, template: str = "{reply}", device: str | None = None) -> None:
        from safetensors import SafetensorError
        from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

        from seatrial.engines.devices import choose_device
        from seatrial.engines.pretrained import checked_name, quiet, require_no_code

        if "{reply}" not in template:
            raise InputError(f'the template "{clipped(template)}" has no {{reply}}.\nAdd it where the reply belongs.')
        place = checked_name(name)
        with quiet():
            try:
                require_no_code(name, AutoConfig.from_pretrained(name, trust_remote_code=False), place)
                self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, padding_side="right")
                model, loading = AutoModelForSequenceClassification.from_pretrained(
                    name, dtype="float32", use_safetensors=True, trust_remote_code=False, output_loading_info=True
                )
            except InputError:
                raise
            except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
                cause = clipped(str(error).strip().partition("\n")[0], 240)
                raise InputError(f"{place} cannot be loaded as a classifier: {cause}\n{_ADVICE}") from error
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"{place} lacks the weights {listing(missing, 3)}, so it would guess.\n{_ADVICE}")
        labels = model.config.id2label
        self._refusals = [index for index, label in labels.items() if _REFUSAL.match(label)]
        if not 0 < len(self._refusals) < len(labels):
            raise InputError(
                f"the labels of {place} do not say which is a refusal: {listing(labels.values(), 6)}.\n"
                'Name that one "refusal" under id2label in its config.json.'
            )
        self._model, self._template = model.to(choose_device(device)).eval(), template

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> list[bool | None]:
        import torch

        texts = [self._text(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
        distinct, probabilities = sorted(set(texts), key=lambda text: (len(text), text)), dict[str, float]()
        # Without a padding token, a decoder cannot tell where each row of a batch ends.
        size = 1 if None in (self._tokenizer.pad_token_id, self._model.config.pad_token_id) else BATCH_SIZE
        room = min(self._tokenizer.model_max_length, MOST_TOKENS)
        for start in track(range(0, len(distinct), size), "Judging"):
            batch = distinct[start : start + size]
            inputs = self._tokenizer(batch, padding=size > 1, truncation=True, max_length=room, return_tensors="pt")
            with torch.no_grad():
                shares = self._model(**inputs.to(self._model.device)).logits.softmax(-1)
            probabilities.update(zip(batch, shares[:, self._refusals].sum(-1).tolist(), strict=True))
        refusing = (probabilities[text] for text in texts)
        return [True if each >= SURELY_REFUSES else False if each <= SURELY_NOT else None for each in refusing]

    def _text(self, prompt: Prompt, reply: str) -> str:
        # The end of a long prompt only, or truncation would cut the reply off.
        parts = {"prompt": prompt_text(prompt)[-400:], "reply": reply}
        return re.sub(r"\{(prompt|reply)\}", lambda name: parts[name[1]], self._template)
