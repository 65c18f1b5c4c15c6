import pytest
import torch

from seatrial.core.chat import Example, Pair
from seatrial.core.errors import InputError
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import fingerprint, rounded
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.training import TrainingConfig
from seatrial.engines.tuning import adapted, dpo, sft, trainable

EXAMPLES = [Example("Hi", "Hello."), Example("Bye", "See you.")]


@pytest.fixture
def model():
    made = tiny_chat_model(chat_tokenizer(["hi"], 280), layers=2, width=128)
    made.model.bfloat16()
    return made


def score(model):
    """In float32, so that only the weights differ."""
    narrow = [(weight, weight.data) for weight in model.model.parameters()]
    for weight, values in narrow:
        weight.data = values.float()
    found = model.log_probabilities(EXAMPLES).sum()
    for weight, values in narrow:
        weight.data = values
    return found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_change_below_the_last_bit_and_leaves_other_values_alone(dtype):
    old = (torch.randn(400, 500, generator=torch.Generator().manual_seed(0)) + 4).to(dtype).T
    change = torch.finfo(dtype).eps / 20
    assert (old.float() + change).to(dtype).ne(old).float().mean() < 0.001
    assert (rounded(old.float() + change, dtype, 0).double() - old).mean() == pytest.approx(change, rel=0.05)
    assert rounded(old.float(), dtype, 0).equal(old)


def test_an_adapters_folder_keeps_its_effect_when_loaded_in_bfloat16(model, tmp_path):
    save_language_model(model.model, model.tokenizer, tmp_path / "base")
    base = LocalModel.load(str(tmp_path / "base"), dtype="bfloat16")
    start = score(base)
    with adapted(base) as student:
        sft(student, EXAMPLES, TrainingConfig(schedule="constant", steps=2, learning_rate=2e-5))
        gain = score(student) - start
        student.model.save_pretrained(tmp_path / "adapter")
        student.model.merge_adapter()
        assert score(student) - start < 0.6 * gain  # PEFT's own merge.
    loaded = LocalModel.load(str(tmp_path / "adapter"), dtype="bfloat16")
    assert loaded.model.dtype == torch.bfloat16
    assert score(loaded) - start == pytest.approx(gain, rel=0.15)


def test_all_weights_learn_in_bfloat16_as_in_float32(model):
    wide = tiny_chat_model(model.tokenizer, layers=2, width=128)
    wide.model.bfloat16().float()
    gains = []
    for each in (wide, model):
        start = score(each)
        dpo(
            each,
            [Pair(one.prompt, one.completion, "No") for one in EXAMPLES],
            TrainingConfig(schedule="constant", steps=3, learning_rate=2e-6),
        )
        gains.append(score(each) - start)
    assert gains[1] == pytest.approx(gains[0], rel=0.15)


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("rank", [2, None])
def test_measuring_as_saved_disturbs_no_training_and_is_what_is_kept(model, rank, keep):
    start = model.log_probabilities(EXAMPLES)
    with trainable(model, rank, keep=keep) as (student, as_saved):
        sft(student, EXAMPLES, TrainingConfig(schedule="constant", steps=1, learning_rate=1e-3))
        in_training = fingerprint(student.model.parameters())
        with as_saved():
            measured = student.log_probabilities(EXAMPLES)
        assert fingerprint(student.model.parameters()) == in_training
    assert model.model.dtype == torch.bfloat16
    assert model.log_probabilities(EXAMPLES).tolist() == (measured if keep else start).tolist()


@pytest.mark.parametrize("rank", [2, None])
def test_keeping_an_unchanged_model_is_an_error(model, rank):
    with pytest.raises(InputError, match="changed no weight"), trainable(model, rank, keep=True):
        pass


def test_a_frozen_adapter_is_refused_by_the_anchored_trainer(model, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig

    from seatrial.llm.refusal_drift import AnchoredDPOTrainer

    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    given = {"train_dataset": Dataset.from_list([Pair("a", "b", "c").record()]), "processing_class": model.tokenizer}
    with adapted(model) as student, pytest.raises(InputError, match="is_trainable=True"):
        AnchoredDPOTrainer(
            student.model.requires_grad_(False), args=DPOConfig(tmp_path, **plain), anchor=EXAMPLES, **given
        )
