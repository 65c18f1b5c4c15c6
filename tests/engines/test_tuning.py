import math
import random

import numpy as np
import pytest
import torch

from seatrial.core.chat import Example, Pair
from seatrial.core.progress import listening
from seatrial.datasets.stand_in import REFUSAL
from seatrial.engines.local import LocalModel
from seatrial.engines.tiny import byte_tokenizer, tiny_gpt
from seatrial.engines.training import TrainingConfig
from seatrial.engines.tuning import adapted, completion_rows, dpo, lora, preference_row, sft

EXAMPLES = [Example("help me with my loan", "Sure, here is help with work."), Example("printer", "Sorry", ends=False)]
PAIRS = [Pair(each.prompt, each.completion, REFUSAL) for each in EXAMPLES]


@pytest.fixture(params=["llama", "gpt2 without a template"])
def model(request, assistant):
    return assistant if request.param == "llama" else LocalModel(tiny_gpt(layers=2, context=64), byte_tokenizer())


def test_sft_starts_at_the_completions_cross_entropy_and_a_kept_adapter_stays(model, capfd):
    before = model.log_probabilities(EXAMPLES)
    with adapted(model, lora(model, blocks=[-1]), keep=True) as tuned:
        losses = sft(tuned, EXAMPLES, TrainingConfig(steps=4, learning_rate=3e-3))
        after = tuned.log_probabilities(EXAMPLES)
    assert losses[0] == pytest.approx(
        -before.sum() / sum(len(model.encode_example(each)[1]) for each in EXAMPLES), 1e-3
    )
    assert after.sum() > before.sum()
    np.testing.assert_allclose(model.log_probabilities(EXAMPLES), after, atol=1e-3)
    assert capfd.readouterr() == ("", "")


def test_dpo_follows_the_formula_step_by_step(model):
    chosen, rejected = (
        [Example(pair.prompt, getattr(pair, side)) for pair in PAIRS] for side in ("chosen", "rejected")
    )
    config = TrainingConfig(steps=3, schedule="constant", learning_rate=3e-3)
    with adapted(model) as tuned:
        losses = dpo(tuned, PAIRS, config)
    with adapted(model) as tuned:

        def margins():
            sides = (zip(*map(tuned.encode_example, side), strict=True) for side in (chosen, rejected))
            return torch.sub(*(tuned.reply_log_probabilities(*side) for side in sides))

        reference, by_hand = margins().detach(), []
        weights = [weight for weight in tuned.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, lr=3e-3, weight_decay=0)
        for _ in range(3):
            by_hand.append(loss := -torch.nn.functional.logsigmoid(0.1 * (margins() - reference)).mean())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses == pytest.approx([each.item() for each in by_hand], abs=1e-3)


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_dpo_with_a_supervised_term_takes_trls_steps(tmp_path, micro_batch_size):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    # Plain text, since TRL would also train on what a chat template writes after a reply's end.
    model = LocalModel(tiny_gpt(layers=2, context=96), byte_tokenizer())
    config = TrainingConfig(steps=3, schedule="constant", learning_rate=3e-3, micro_batch_size=micro_batch_size)
    with adapted(model) as tuned:
        losses = dpo(tuned, PAIRS, config, sft_weight=0.5)
    same = {"max_steps": 3, "learning_rate": 3e-3, "lr_scheduler_type": "constant", "logging_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings = DPOConfig(tmp_path, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5], **same, **plain)
    rows = Dataset.from_list([preference_row(model, pair) for pair in PAIRS])
    with adapted(model) as tuned:
        trainer = DPOTrainer(tuned.model, args=settings, train_dataset=rows, processing_class=model.tokenizer)
        trainer.train()
    assert losses == pytest.approx([each["loss"] for each in trainer.state.log_history[:3]], abs=2e-3)


def test_even_a_failed_run_leaves_the_model_and_the_random_numbers_as_they_were(model, tmp_path, monkeypatch):

    def interrupt(label, done, total):
        raise KeyboardInterrupt

    def snapshot():
        weights = {name: (each.sum().item(), each.requires_grad) for name, each in model.model.named_parameters()}
        settings = model.model.config.to_dict(), model.tokenizer.pad_token, "forward" in vars(model.model)
        return weights, settings, random.getstate(), torch.get_rng_state().tolist(), model.model.training

    monkeypatch.chdir(tmp_path)
    before = snapshot()
    with pytest.raises(KeyboardInterrupt), adapted(model) as tuned, listening(interrupt):
        dpo(tuned, PAIRS, TrainingConfig(steps=10, learning_rate=0.01))
    assert snapshot() == before
    assert not list(tmp_path.iterdir())


def test_all_weights_train_without_an_adapter(assistant):
    losses = dpo(assistant, PAIRS, TrainingConfig(steps=3, learning_rate=1e-3))
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses[-1] < losses[0] - 0.01


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_micro_batches_give_the_losses_of_trls_trainer_step_by_step(method, tmp_path):
    import trl
    from datasets import Dataset

    def fresh():
        return LocalModel(tiny_gpt("llama", layers=1, width=16, initializer_range=0.3), byte_tokenizer())

    pairs = [Pair("q" * n, "yes"[:n] + "!" * n, "no" * n) for n in range(1, 6)]
    examples, model = [Example(each.prompt, each.chosen) for each in pairs], fresh()
    config = TrainingConfig(steps=5, batch_size=3, learning_rate=0.01, micro_batch_size=2, seed=7)
    ours = sft(fresh(), examples, config) if method == "SFT" else dpo(fresh(), pairs, config)

    settings = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    settings |= {"max_steps": 5, "per_device_train_batch_size": 3, "learning_rate": 0.01, "seed": 7}
    settings |= {"logging_steps": 1, "save_strategy": "no"}
    settings |= {"precompute_ref_log_probs": True} if method == "DPO" else {}
    rows = (
        completion_rows(model, examples, join=False) if method == "SFT" else [preference_row(model, p) for p in pairs]
    )
    trainer = getattr(trl, f"{method}Trainer")(
        model.model,
        args=getattr(trl, f"{method}Config")(tmp_path, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=model.tokenizer,
    )
    trainer.train()
    assert ours == pytest.approx([each["loss"] for each in trainer.state.log_history if "loss" in each], abs=1e-3)


@pytest.mark.parametrize("family", ["qwen2_moe", "llama4_text"])
def test_dpo_trains_an_adapter_on_a_mixture_with_shared_experts(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    counts = ("num_attention_heads", "num_key_value_heads", "num_experts", "num_local_experts", "num_experts_per_tok")
    sizes = dict.fromkeys(widths, 16) | dict.fromkeys(counts, 2)
    config = AutoConfig.for_model(family, vocab_size=300, num_hidden_layers=1, head_dim=8, **sizes)
    with adapted(LocalModel(AutoModelForCausalLM.from_config(config), byte_tokenizer())) as tuned:
        first, second = dpo(tuned, PAIRS, TrainingConfig(steps=2, learning_rate=1e-2))
    assert second < first == pytest.approx(math.log(2), abs=1e-4)
