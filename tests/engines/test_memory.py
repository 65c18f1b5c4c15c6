import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.core.lockstep import Processes, stepping
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines import local
from seatrial.engines.activations import recomputing
from seatrial.engines.memory import cgroup_headrooms, explaining_full_memory, free_memory, row_bytes
from seatrial.engines.training_memory import pass_bytes
from seatrial.engines.tuning import adapted

PROMPTS = [f"hello {'there ' * number}" for number in range(8)]


@pytest.fixture
def model():
    return tiny_chat_model(chat_tokenizer(["hello there"], 270), layers=1, width=16)


def batches_of(model, most=None):
    """The list of the batch sizes that the model reads. A larger one than `most` fails as it does on a GPU."""
    sizes = []

    def note(_, given):
        if most is not None and len(given[0]) > most:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        sizes.append(len(given[0]))

    model.model.get_input_embeddings().register_forward_pre_hook(note)
    return sizes


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_limit_on_a_cgroup_or_above_it_counts_without_the_page_cache(tmp_path):
    files = {"memory.max": "1000\n", "memory.current": "700\n", "memory.stat": "anon 500\ninactive_file 200\n"}
    write(tmp_path, {"proc/self/cgroup": "0::/job/step\n"})
    write(tmp_path / "sys/fs/cgroup/job", files)
    write(tmp_path / "sys/fs/cgroup/job/step", files | {"memory.max": "max\n"})
    assert list(cgroup_headrooms(tmp_path)) == [500]


def test_a_container_on_cgroups_v1_sees_its_own_group_as_the_root(tmp_path):
    write(tmp_path, {"proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n"})
    files = {"memory.limit_in_bytes": "900", "memory.usage_in_bytes": "600", "memory.stat": "total_active_file 50\n"}
    write(tmp_path / "sys/fs/cgroup/memory", files)
    assert list(cgroup_headrooms(tmp_path)) == [350]
    assert list(cgroup_headrooms(tmp_path / "elsewhere")) == []


def test_free_memory_is_the_tightest_limit(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("seatrial.engines.memory.cgroup_headrooms", lambda: [1 << 62, 1234])
    assert free_memory(torch.device("cpu")) == 1234


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_the_estimate_of_the_cache_is_its_real_size_and_one_layer_more(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 9}
    config = AutoConfig.for_model(family, **sizes)
    if family != "gpt2":
        config.num_key_value_heads, config.head_dim, config.intermediate_size = 2, 8, 8
    cache = AutoModelForCausalLM.from_config(config)(torch.zeros(1, 20, dtype=torch.long)).cache
    real = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert row_bytes(config, 4, read=20, cached=20)["the key-value cache"] == real * 4 // 3


def test_a_batch_that_runs_out_of_memory_is_halved_and_gives_the_same_replies(model):
    expected = [reply.tokens for reply in model.reply(PROMPTS, max_tokens=3, temperature=1.0)]
    sizes = batches_of(model, most=3)
    with pytest.warns(SeatrialWarning, match="lowered to 2"):
        assert [reply.tokens for reply in model.reply(PROMPTS, max_tokens=3, temperature=1.0)] == expected
    assert max(sizes) == 2


def test_batches_shrink_before_main_memory_runs_out_and_one_text_too_many_is_refused(model, monkeypatch):
    row = sum(row_bytes(model.model.config, 4, read=len(model.encode(PROMPTS[-1]))).values())
    sizes = batches_of(model)
    monkeypatch.setattr(local, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(local, "own_free_memory", lambda _: 3 * row)
    with pytest.warns(SeatrialWarning, match="to fit the free memory"):
        model.states(PROMPTS)
    assert (sizes[0], sum(sizes)) == (2, len(PROMPTS))
    monkeypatch.setattr(local, "own_free_memory", lambda _: row // 2)
    with pytest.raises(InputError, match=r"A text of \d+ tokens needs about"):
        model.states(PROMPTS)


def test_in_lockstep_every_process_takes_the_first_ones_batches(model, monkeypatch):
    row = sum(row_bytes(model.model.config, 4, read=len(model.encode(PROMPTS[-1]))).values())
    sizes = batches_of(model, most=2)
    monkeypatch.setattr(local, "_NEGLIGIBLE", 0)
    with stepping(Processes(1, 2, broadcast=lambda _: 3 * row)), pytest.warns(SeatrialWarning, match="free memory"):
        model.states(PROMPTS[-4:])
    assert sizes == [2, 2]
    with stepping(Processes(1, 2)), pytest.raises(torch.OutOfMemoryError):
        model.states(PROMPTS)  # Halving its own batch would leave the others waiting.


@pytest.mark.parametrize(("dtype", "is_checkpointed"), [("float32", False), ("bfloat16", False), ("float32", True)])
def test_the_estimate_of_a_training_pass_is_near_what_autograd_keeps(dtype, is_checkpointed):
    model = tiny_chat_model(chat_tokenizer(["hello there"], 270), layers=6, width=64)
    model.model.to(getattr(torch, dtype))
    with adapted(model) as tuned, recomputing(tuned.model, enabled=is_checkpointed):
        weights, kept = {each.data_ptr() for each in tuned.model.parameters()}, {}

        def note(values):
            kept[values.untyped_storage().data_ptr()] = values.untyped_storage().nbytes()
            return values

        with torch.autograd.graph.saved_tensors_hooks(note, lambda values: values):
            loss = tuned.last_logits([[5] * 40] * 2)
        estimate = pass_bytes(tuned.model, tokens=80, scored=2, activation_checkpointing=is_checkpointed)
    real = sum(size for address, size in kept.items() if address not in weights)
    assert loss.requires_grad
    # It adds one block for the backward pass, and with checkpointing another that is computed again.
    assert 1 <= estimate["activations"] / real <= (6 if is_checkpointed else 1.4)


def test_only_an_allocators_error_is_explained():
    with pytest.raises(InputError, match=r"(?s)memory ran out.*Use less"), explaining_full_memory(lambda: "Use less."):
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), explaining_full_memory(str):
        torch.ones(2) + torch.ones(3)
