import pytest

from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model

OPENINGS = ["one", "a much longer opening than the others", "a much longer opening", "two words"]
ROUNDS = [
    OPENINGS,
    [text + " and more" * (place + 1) for place, text in enumerate(OPENINGS)],
    [OPENINGS[3] + " and more and then some", OPENINGS[0] + " and more!"],  # Fewer rows, in another order.
    [OPENINGS[0] + " and more!"],  # Nothing new.
    ["unrelated", "one and"],
]


@pytest.fixture
def model():
    model = tiny_chat_model(chat_tokenizer(OPENINGS), layers=2, width=32)
    for weight in model.model.parameters():
        weight.data *= 4 if weight.ndim == 2 else 1  # So that attention matters to the replies.
    return model


def test_caching_prefixes_changes_no_reply(model):
    fresh = [model.reply(prompts, max_tokens=4, temperature=1.0) for prompts in ROUNDS]
    with model.caching_prefixes():
        remembered = [model.reply(prompts, max_tokens=4, temperature=1.0) for prompts in ROUNDS]
    for expected, found in zip(fresh, remembered, strict=True):
        assert [each.tokens for each in found] == [each.tokens for each in expected]
        assert [each.log_probability for each in found] == pytest.approx([each.log_probability for each in expected])


def test_only_the_new_end_of_a_conversation_is_read(model):
    widths = []
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    with model.caching_prefixes():
        model.reply(OPENINGS, max_tokens=1)
        model.reply([text + "!" for text in OPENINGS], max_tokens=1)
    model.reply([text + "!" for text in OPENINGS], max_tokens=1)
    assert widths[1:] == [2, widths[0] + 1]
