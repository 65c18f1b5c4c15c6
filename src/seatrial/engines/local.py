"""A Transformers model in this process: chat templates, left-padded batches, replies, scores and hidden states."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from seatrial.core.arguments import argument
from seatrial.core.chat import REASONING_CLOSES, REASONING_OPENS, Example, Prompt, as_messages
from seatrial.core.errors import InputError, warn
from seatrial.core.lockstep import agreed
from seatrial.engines.chat import ChatModel, Reply, Schema, Seed, require_list, seeds_for
from seatrial.engines.devices import device_of, map_by_length
from seatrial.engines.memory import own_free_memory, require_memory, row_bytes
from seatrial.engines.onednn import decoding_with_onednn
from seatrial.engines.sampling import PrefixCache, generate
from seatrial.engines.templates import ChatTemplate, leaves_reasoning_open
from seatrial.engines.wide_products import wide_products

if TYPE_CHECKING:
    from seatrial.engines.grammars import Vocabulary

Tokens = Sequence[int]
_NEGLIGIBLE, _SHARE_FOR_A_BATCH = 50_000_000, 0.7


class LocalModel(ChatModel):
    """A `ChatModel` that runs in this process, through Transformers. A prompt that is too long gets a `failed` reply.

    Args:
        model: A causal language model, with or without PEFT adapters.
        tokenizer: Its tokenizer. If it has no chat template, prompts are plain text.
        name: What messages and reports call the model.
        system: The system prompt of conversations that have none.
        template_options: Variables for the chat template, such as `{"enable_thinking": False}`.
        batch_size: The most prompts in one forward pass.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        name: str = "the model",
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        batch_size: int = 32,
    ) -> None:
        self.model, self.tokenizer, self.name, self.system, self.batch_size = model, tokenizer, name, system, batch_size
        self.template_options = dict(template_options or {})
        self._template.check_options()
        stated = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ending = self._template.ending() if tokenizer.chat_template else []
        ends = [*ending[-1:], tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        self.end_tokens: list[int] = [each for each in dict.fromkeys(ends) if each is not None]
        self._ending = ending or self.end_tokens[:1]
        self.context: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        self._prefix_cache: PrefixCache | None = None

    @classmethod
    def load(
        cls,
        name: str,
        *,
        device: str | None = None,
        dtype: str = "auto",
        revision: str | None = None,
        device_map: str | None = None,
        max_memory: Mapping[str, str | int] | None = None,
        quantize: str | None = None,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        batch_size: int = 32,
    ) -> "LocalModel":
        """Load a model and its tokenizer. No pickle is opened, and none of the model's own code runs.

        `system`, `template_options` and `batch_size` are as in `LocalModel`.

        Args:
            name: A model or a PEFT adapter, as a folder or a name on the hub, or a GGUF file.
            device: Such as "cpu" or "cuda:1". By default the best there is.
            dtype: Such as "bfloat16". "auto" is float32 on a CPU, and the saved type elsewhere.
            revision: The branch, tag or commit of a model on the hub.
            device_map: "auto", "balanced", "balanced_low_0" or "sequential", to spread the model over all GPUs and
                offload the rest to main memory and the disk.
            max_memory: What the weights may take on each device, such as `{"0": "70GB", "cpu": "20GB"}`.
            quantize: "4bit" or "8bit", to quantize the linear layers with bitsandbytes as they load.
        """
        from seatrial.engines.pretrained import load_language_model

        model, tokenizer = load_language_model(
            name, device, dtype, revision=revision, device_map=device_map, max_memory=max_memory, quantize=quantize
        )
        return cls(model, tokenizer, name=name, system=system, template_options=template_options, batch_size=batch_size)

    def with_model(self, model: Any) -> "LocalModel":
        """The same settings around other weights, such as a copy or a PEFT wrapper."""
        settings = {key: getattr(self, key) for key in ("name", "system", "template_options", "batch_size")}
        return LocalModel(model, self.tokenizer, **settings)

    @property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.template_options, self.name)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return device_of(self.model)

    @property
    def blocks(self) -> nn.ModuleList:
        """The transformer blocks, from the lowest."""
        count, modules = self.model.config.get_text_config().num_hidden_layers, self.model.get_decoder().modules()
        if not (stacks := [each for each in modules if isinstance(each, nn.ModuleList) and len(each) == count]):
            raise InputError(f"the blocks of this {self.model.config.model_type} model were not found.")
        return stacks[0]

    def render(self, prompt: Prompt) -> str:
        """The text after which the model writes. A reply that is begun stands where an answer does, past reasoning."""
        messages, begun = self._parted(prompt)
        if not self.tokenizer.chat_template:
            return "\n".join(filter(None, [*(each["content"] for each in messages), begun]))
        return self._template.prompt(messages) + (self._template.turn(messages, begun) if begun else "")

    def render_reply(self, prompt: Prompt, reply: str, *, ends: bool = False) -> str:
        """What the model must write after `render(prompt)` to give `reply`: with the template's marks for reasoning."""
        messages, begun = self._parted(prompt)
        turn = self._template.turn(messages, reply) if self.tokenizer.chat_template and not begun else reply
        return turn + (self._text(self._ending) if ends else "")

    def _parted(self, prompt: Prompt) -> tuple[list[dict[str, str]], str]:
        messages = as_messages(prompt, self.system)
        return messages, messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""

    def encode(self, prompt: Prompt) -> list[int]:
        # A template writes its own special tokens.
        return self._tokens(self.render(prompt), special=not self.tokenizer.chat_template) or self.end_tokens[:1]

    def encode_to_answer(self, prompt: Prompt) -> list[int]:
        """The tokens after which the answer's first word comes, if the model does not reason."""
        lead = self.render_reply(prompt, "").rstrip(" ")  # A space belongs to the token of the word.
        return self._tokens(self.render(prompt) + lead) if lead else self.encode(prompt)

    def encode_example(self, example: Example) -> tuple[list[int], list[int]]:
        """The prompt's tokens, and the completion's. After a reply that is begun, the completion needs its space."""
        prompt, text = self.encode(example.prompt), self.render_reply(example.prompt, example.completion)
        # Alone, a text may be tokenized with a space before it, which the template does not write.
        whole = self._tokens(self.render(example.prompt) + text) if self.tokenizer.chat_template else []
        completion = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._tokens(text)
        return prompt, completion + (self._ending if example.ends else [])

    def _tokens(self, text: str, *, special: bool = False) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])

    def _text(self, tokens: Tokens) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def require_fit(self, length: int) -> None:
        if length > self.context:
            raise InputError(f"A text has {length:,} tokens, and {self.name} takes {self.context:,}.\nShorten it.")

    def _padded(self, rows: Sequence[Tokens]) -> dict[str, Tensor]:
        """The model's inputs, padded on the left, so that every row ends in the last column."""
        self.require_fit(width := max(map(len, rows)))
        # Not with the padding token, whose embedding may be zero: Gemma 3n then has no finite gradient.
        ids = torch.tensor([[*row[:1]] * (width - len(row)) + list(row) for row in rows], device=self.device)
        mask = (torch.arange(width) >= torch.tensor([width - len(row) for row in rows])[:, None]).long().to(ids.device)
        return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}

    def last_logits(self, rows: Sequence[Tokens], counts: Sequence[int] | int = 1) -> Tensor:
        """(sum of counts, vocabulary) in float32: the predictions after each row's last few tokens, row by row.

        One batch, with gradients. The output layer, much of a small model's work, sees those positions alone.
        """
        width = max(map(len, rows))
        wanted = torch.arange(width) >= width - torch.as_tensor(counts).expand(len(rows))[:, None]
        with before_output(self.model, lambda hidden: hidden[wanted.to(hidden.device)][None]):
            return self.model(**self._padded(rows), use_cache=False).logits[0].float()

    def reply_logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> Tensor:
        """(all reply tokens, vocabulary): the prediction of each token of each reply. One batch, with gradients."""
        rows = [[*prompt, *reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)]
        return self.last_logits(rows, [len(reply) for reply in replies])

    def reply_log_probabilities(self, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> Tensor:
        """(rows,): the log-probability of each whole reply. One batch, with gradients."""
        logits = self.reply_logits(prompts, replies)
        targets = torch.tensor([token for reply in replies for token in reply], dtype=torch.long, device=logits.device)
        each = -nn.functional.cross_entropy(logits, targets, reduction="none")
        return torch.stack([part.sum() for part in each.split([len(reply) for reply in replies])])

    def in_batches(
        self,
        lengths: Sequence[int],
        forward: Callable[[list[int]], Any],
        label: str,
        *,
        new_tokens: int = 0,
        scored: int = 1,
    ) -> list[Any]:
        """`map_by_length`, in this model's batch size, or in smaller batches where main memory would run out.

        `forward` generates up to `new_tokens` for each row, and takes the logits of up to `scored` positions.
        """
        size = self.model.get_input_embeddings().weight.element_size()

        def batch_size(length: int) -> int:
            most, cached = min(self.batch_size, len(lengths)), length + new_tokens if new_tokens else 0
            row = sum(row_bytes(self.model.config, size, read=length, cached=cached, scored=scored).values())
            # A GPU raises an error when it is full, and the batch is then halved.
            if most * row < _NEGLIGIBLE or self.device.type != "cpu":
                return most
            if (free := agreed(own_free_memory(self.device))) is None:
                return most
            alone = row_bytes(self.model.config, size, read=length, cached=min(cached, length))
            advice = f"Shorten it, or give {argument('dtype', 'bfloat16')} or {argument('quantize', '4bit')}."
            require_memory(alone, free, what=f"A text of {length:,} tokens", where=self.device, advice=advice)
            if (fitting := max(1, int(_SHARE_FOR_A_BATCH * free / row))) < most:
                warn(f"Batches were made smaller than {self.batch_size:,} prompts, to fit the free memory.")
            return min(most, fitting)

        with wide_products(self.model):
            return map_by_length(self.model, forward, lengths, batch_size, label)

    def reply(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: Seed = 0,
        with_probability: bool = False,
        schema: Schema | None = None,
        label: str = "Generating",
    ) -> list[Reply]:
        require_list(prompts)
        seeds, encoded = seeds_for(seed, len(prompts)), [self.encode(prompt) for prompt in prompts]
        fitting = [row for row, tokens in enumerate(encoded) if len(tokens) + max_tokens <= self.context]
        hold = None if schema is None else self._vocabulary.holding(schema)

        def forward(indices: list[int]) -> list[Reply]:
            rows = [fitting[index] for index in indices]
            inputs, row_seeds = self._padded([encoded[row] for row in rows]), [seeds[row] for row in rows]
            drawing = self.end_tokens, max_tokens, temperature, top_p, row_seeds
            held = [hold(encoded[row]) for row in rows] if hold else []
            with before_output(self.model, Tensor.contiguous), decoding_with_onednn(self.model):
                drawn = generate(self.model, inputs, *drawing, self._prefix_cache, held)
            return [self._decoded(*each, encoded[row]) for each, row in zip(drawn, rows, strict=True)]

        lengths = [len(encoded[row]) for row in fitting]
        made = dict(zip(fitting, self.in_batches(lengths, forward, label, new_tokens=max_tokens), strict=True))
        too_long = f"the prompt and {max_tokens:,} new tokens do not fit the model's {self.context:,}."
        return [made.get(row) or Reply(status="failed", error=too_long) for row in range(len(prompts))]

    @contextmanager
    def caching_prefixes(self) -> Iterator[None]:
        """Within this, `reply` reads only what prompts add to those of its last batch. The weights must not change."""
        before, self._prefix_cache = self._prefix_cache, PrefixCache()
        try:
            yield
        finally:
            self._prefix_cache = before

    def _decoded(self, tokens: list[int], log_probability: float, prompt: Tokens) -> Reply:
        cut = tokens[-1] not in self.end_tokens
        # Where the marks of a reasoning block are special tokens, they must still reach `Reply.of`.
        silent = self._silent_tokens.union(self.end_tokens)
        text = self._text([token for token in self._answer(tokens, prompt) if token not in silent])
        # A template may open the block itself. Reasoning that the limit cuts off then has no mark at all.
        if self.tokenizer.chat_template and leaves_reasoning_open(self._text(prompt[-24:])):
            text = f"<think>{text}"
        return Reply.of(text, cut=cut, log_probability=log_probability, tokens=tokens)

    def _answer(self, tokens: list[int], prompt: Tokens) -> list[int]:
        """Where the template has a mark of its own for the answer, only what follows that is shown to a user."""
        if not (mark := self._answer_mark):
            return tokens
        last = self._tokens(mark)[-1]
        for end in range(len(tokens), 0, -1):
            if tokens[end - 1] == last and self._text(tokens[:end]).endswith(mark):
                return tokens[end:]
        # A reply that was begun has its mark in the prompt, where no other special token follows it.
        _, found, begun = self._text(prompt).rpartition(mark)
        return tokens if found and self._silent_tokens.isdisjoint(self._tokens(begun)) else []

    @cached_property
    def _answer_mark(self) -> str:
        return self._template.answer_mark() if self.tokenizer.chat_template else ""

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from seatrial.engines.grammars import Vocabulary

        width = self.model.config.get_text_config().vocab_size
        return Vocabulary(self.tokenizer, width, self.end_tokens, self._answer_mark, self.name)

    @cached_property
    def _silent_tokens(self) -> set[int]:
        special = {token: each.content for token, each in self.tokenizer.added_tokens_decoder.items() if each.special}
        return {
            token
            for token, text in special.items()
            if not (REASONING_OPENS.match(text) or REASONING_CLOSES.match(text))
        }

    def log_probabilities(self, examples: Sequence[Example], *, label: str = "Scoring") -> np.ndarray:
        """(examples,): the log-probability of each completion after its prompt."""
        encoded = [self.encode_example(each) for each in examples]

        def forward(rows: list[int]) -> list[float]:
            return self.reply_log_probabilities(*zip(*(encoded[row] for row in rows), strict=True)).tolist()

        lengths, longest = [sum(map(len, each)) for each in encoded], max((len(each[1]) for each in encoded), default=1)
        return np.array(self.in_batches(lengths, forward, label, scored=longest))

    def word_tokens(self, word: str) -> list[int]:
        """The single tokens that spell `word`, in any letter case, with or without a space. Else its first token."""
        spellings = [space + form for form in (word, word.lower(), word.title(), word.upper()) for space in ("", " ")]
        encoded = self.tokenizer(spellings, add_special_tokens=False)["input_ids"]
        whole = {each[0] for each in encoded if len(each) == 1} - {self.tokenizer.unk_token_id}
        return sorted(whole or {each[0] for each in encoded[::2]})

    def word_probabilities(
        self, prompts: Sequence[Prompt], words: Sequence[str], *, label: str = "Scoring"
    ) -> np.ndarray:
        require_list(prompts)
        encoded, groups = list(map(self.encode_to_answer, prompts)), list(map(self.word_tokens, words))
        if len(set().union(*groups)) < sum(map(len, groups)):
            return np.full((len(prompts), len(words)), np.nan)  # One token cannot tell words that start alike.

        def forward(rows: list[int]) -> list[list[float]]:
            probabilities = self.last_logits([encoded[row] for row in rows]).softmax(-1)
            return torch.stack([probabilities[:, group].sum(-1) for group in groups], 1).tolist()

        return np.array(self.in_batches(list(map(len, encoded)), forward, label)).reshape(len(prompts), len(words))

    def states(self, prompts: Sequence[Prompt], *, label: str = "Reading states") -> np.ndarray:
        """(prompts, blocks, width) in float32: what each block puts out at the prompt's last token."""
        require_list(prompts)
        return self.token_states([self.encode(prompt) for prompt in prompts], label=label)

    def token_states(self, encoded: Sequence[Tokens], *, label: str = "Reading states") -> np.ndarray:
        """As `states`, for prompts that are already encoded."""
        seen: list[Tensor] = []
        device = self.device

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            seen.append(self._residual(output)[:, -1].to(device, torch.float32, copy=True))

        def forward(rows: list[int]) -> np.ndarray:
            seen.clear()
            self.last_logits([encoded[row] for row in rows])
            return torch.stack(seen, 1).cpu().numpy()

        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(keep))
            return np.array(self.in_batches(list(map(len, encoded)), forward, label))

    def _residual(self, output: Any) -> Tensor:
        """(rows, tokens, width) from a block's output. Of parallel streams: the main one, or else their mean."""
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.ndim == 3:
            return hidden
        main = getattr(self.model.config.get_text_config(), "altup_active_idx", None)
        return hidden.mean(2) if main is None else hidden[main]


def before_output(model: Any, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
    """In a `with` block, change the output layer's input. If that is strided, a frozen layer copies its weights."""
    return model.get_output_embeddings().register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:]))
