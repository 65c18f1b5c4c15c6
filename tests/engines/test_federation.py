import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from seatrial.core.errors import SeatrialWarning
from seatrial.engines.federation import Client, FederationError, InProcess
from seatrial.engines.federation.transport import decode, encode

ARRAYS = arrays.arrays(
    st.sampled_from(["?", "u1", ">i4", "i8", "f2", "f8"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4) | ARRAYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(VALUES)
def test_a_message_arrives_as_it_was_sent(value):
    np.testing.assert_equal(decode(encode({"value": value})), {"value": value})


@pytest.mark.parametrize("value", [np.array(["text"]), np.array([{}]), {1: 2}, {3}, b"bytes", print])
def test_anything_but_numbers_and_plain_values_is_refused(value):
    with pytest.raises(TypeError, match="plain values"):
        encode({"value": value})


def test_damaged_bytes_are_refused():
    packed = encode({"sums": np.arange(4.0)})
    for damaged in [*(packed[:end] for end in range(len(packed))), packed + b"x", packed.replace(b"<f8", b"|O8")]:
        with pytest.raises(ValueError, match="not a seatrial message"):
            decode(damaged)


def doubler(name):
    def double(message):
        message["values"] *= 2
        return message

    return Client(name, {"double": double})


def dead(name):
    def die(_):
        raise ConnectionError("no route")

    return Client(name, {"double": die})


def test_rounds_share_no_memory_and_count_what_travelled():
    transport, values = InProcess([doubler("b"), doubler("a")], record=True), np.ones(1000)
    replies = transport.broadcast("double", {"values": values})
    assert list(replies) == ["a", "b"]
    assert (values == 1).all()
    assert (replies["b"]["values"] == 2).all()
    assert transport.traffic.bytes_up == sum(len(each.reply) for each in transport.exchanges)
    assert 2 * values.nbytes < transport.traffic.bytes_down < 2 * values.nbytes + 200


def test_a_lost_client_is_named_once_and_left_out():
    with pytest.raises(FederationError, match=r'(?s)"b" was lost.*allow_lost_parties=True'):
        InProcess([doubler("a"), dead("b")]).broadcast("double", {"values": np.ones(1)})
    transport = InProcess([doubler("a"), dead("b")], allow_lost=True)
    with pytest.warns(SeatrialWarning, match='"b" was lost.*no route'):
        assert list(transport.broadcast("double", {"values": 1})) == ["a"]
    assert list(transport.broadcast("double", {"values": 1}, to="ab")) == ["a"]
    assert (transport.clients, transport.failures) == (["a"], {"b": "no route"})


def test_losing_every_client_is_an_error():
    with pytest.raises(FederationError, match="Every party was lost"):
        InProcess([dead("a")]).broadcast("double", {})


def test_clients_need_names_of_their_own():
    with pytest.raises(FederationError, match='called "a"'):
        InProcess([doubler("a"), doubler("a")])
