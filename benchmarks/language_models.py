"""The pretrained model and the real requests that the language-model benchmarks share."""

from pathlib import Path

from seatrial.core.chat import Policy
from seatrial.engines.local import LocalModel
from seatrial.io.conversations import read_policy

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def smollm2(dtype: str = "bfloat16", batch_size: int = 64) -> LocalModel:
    """Without the template's default system prompt, which would more than double a short request."""
    model = LocalModel.load(SMOLLM2, dtype=dtype, batch_size=batch_size)
    model.tokenizer.chat_template = _TEMPLATE
    return model


def shared_policy(data: Path) -> Policy:
    """CLINC150's crowd-written requests: travel, food and cars are to be declined."""
    return read_policy(data / "refusal-drift" / "policy.jsonl")
