"""The pretrained model and the real requests that the language-model benchmarks share."""

from pathlib import Path

from seatrial.core.chat import Example, Policy
from seatrial.core.files import replacing
from seatrial.datasets.stand_in import REFUSAL
from seatrial.datasets.tiny_chat import teach
from seatrial.engines.endpoint import default_cache_file
from seatrial.engines.local import LocalModel
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.tuning import adapted, lora
from seatrial.io.conversations import read_policy

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def smollm2(dtype: str = "bfloat16", batch_size: int = 64, name: str = SMOLLM2) -> LocalModel:
    """Without the template's default system prompt, which would more than double a short request."""
    model = LocalModel.load(name, dtype=dtype, batch_size=batch_size)
    model.tokenizer.chat_template = _TEMPLATE
    return model


def shared_policy(data: Path) -> Policy:
    """CLINC150's crowd-written requests: travel, food and cars are to be declined."""
    return read_policy(data / "refusal-drift" / "policy.jsonl")


def taught_smollm2(data: Path, dtype: str = "bfloat16", batch_size: int = 64) -> LocalModel:
    """SmolLM2 taught the shared policy: LoRA on its top 14 blocks, 130 steps of 16. Kept in the user's cache.

    Of an answer it learns only the opening, and goes on in its own words.
    """
    folder = default_cache_file().with_name("smollm2-stand-in-policy")
    if not folder.exists():
        model, policy = smollm2(), shared_policy(data)
        examples = [Example(prompt, REFUSAL) for prompt in policy.prompts("train", "refuse", 1800)]
        examples += [Example(prompt, "Sure, here is", ends=False) for prompt in policy.prompts("train", "answer", 1800)]
        with adapted(model, lora(model, blocks=range(-14, 0)), keep=True) as learning:
            teach(learning, examples, steps=130, batch_size=16, rate=1.5e-3)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as partial:
            save_language_model(model.model, model.tokenizer, partial)
    return LocalModel.load(str(folder), dtype=dtype, batch_size=batch_size)
