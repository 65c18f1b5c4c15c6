"""SmolLM3-3B with 4-bit weights behind llama.cpp's server, on one thread. `llama-server` and `llama-quantize` must be
on the PATH. We used build 9222, with its CPU back end compiled for AVX2: conda-forge's is not, and is far slower."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

NAME = "HuggingFaceTB/SmolLM3-3B"
WEIGHTS = Path.home() / ".cache" / "seatrial" / "smollm3-3b-q4_0.gguf"
SLOTS = 16


def write_gguf(file: Path) -> None:
    """The hub's weights, unchanged, in llama.cpp's layout."""
    import gguf
    import torch
    from huggingface_hub import snapshot_download
    from safetensors import safe_open

    folder = Path(snapshot_download(NAME, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))
    config, tokenizer = (json.loads((folder / each).read_bytes()) for each in ("config.json", "tokenizer.json"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "smollm3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    words = {token: word for word, token in tokenizer["model"]["vocab"].items()}
    kinds = dict.fromkeys(words, gguf.TokenType.NORMAL)
    for each in tokenizer["added_tokens"]:
        words[each["id"]] = each["content"]
        kinds[each["id"]] = gguf.TokenType.CONTROL if each["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([words[token] for token in range(len(words))])
    writer.add_token_types([kinds[token] for token in range(len(words))])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template((folder / "chat_template.jinja").read_text(encoding="utf-8"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.SMOLLM3, config["num_hidden_layers"])
    for part in sorted(folder.glob("*.safetensors")):
        with safe_open(part, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118 - it is no dict
                weight, renamed = weights.get_tensor(name), names.get_name(name, [".weight"])
                if count := heads.get(name.split(".")[-2]):
                    # Transformers rotates the two halves of a head together, and llama.cpp neighbouring pairs.
                    weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
                if weight.ndim == 1:
                    writer.add_tensor(renamed, weight.float().numpy())
                else:
                    raw = weight.view(torch.uint8).numpy()
                    writer.add_tensor(renamed, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized() -> Path:
    """Q4_0, which llama.cpp multiplies fastest on a CPU. The tied embeddings keep 8 bits."""
    if not WEIGHTS.exists():
        WEIGHTS.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WEIGHTS.parent) as folder:
            write_gguf(whole := Path(folder) / "whole.gguf")
            command = ["llama-quantize", "--token-embedding-type", "q8_0", whole, whole.with_stem("small"), "q4_0", "1"]
            subprocess.run(command, check=True, capture_output=True)
            whole.with_stem("small").rename(WEIGHTS)
    return WEIGHTS


@contextmanager
def serving() -> Iterator[str]:
    """The address of a server with `SLOTS` conversations, which samples from the whole distribution."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, WEIGHTS.with_suffix(".log").open("w") as log:
        flags = f"--host 127.0.0.1 --port {port} --threads 1 --parallel {SLOTS} --ctx-size {SLOTS * 1024} --kv-unified "
        flags += "--cache-ram 0 --top-k 0 --min-p 0 --no-warmup --no-webui"
        command = ["llama-server", "--model", quantized(), "--slot-save-path", folder, *flags.split()]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                while not _is_ready(address := f"http://127.0.0.1:{port}"):
                    if server.poll() is not None:
                        raise RuntimeError(f"llama-server stopped: see {log.name}")
                    time.sleep(0.5)
                yield address
            finally:
                server.kill()


def _is_ready(address: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/health").is_success
    return False


def share_prefix(address: str, text: str, template_options: dict) -> None:
    """Read the start of the first message once, and give every slot a copy. Otherwise each would read it again."""
    with httpx.Client(base_url=address, timeout=600) as client:
        asked = {"messages": [{"role": "user", "content": text}], "chat_template_kwargs": template_options}
        client.post("/v1/chat/completions", json=asked | {"max_tokens": 1, "id_slot": 0}).raise_for_status()
        for slot in range(SLOTS):
            action = {"action": "restore" if slot else "save"}
            client.post(f"/slots/{slot}", params=action, json={"filename": "prefix"}).raise_for_status()
