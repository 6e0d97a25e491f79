"""The three encodings: what goes in comes out, and nothing that comes in is taken on trust."""

import json
import pickle
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from oneiro.core.errors import OneiroError
from oneiro.wire import binary, openpi, tagged_json, values
from oneiro.wire.arrays import MessageError
from oneiro.wire.roles import camera_roles
from oneiro.wire.urls import split_url

ENCODINGS = pytest.mark.parametrize("encoding", [binary, tagged_json, openpi])
NUMBER_TYPES = (
    arrays.boolean_dtypes()
    | arrays.integer_dtypes()
    | arrays.unsigned_integer_dtypes()
    | arrays.floating_dtypes()
)
ARRAYS = arrays.arrays(NUMBER_TYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=4))
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text()


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner),
        max_leaves=6,
    )


@ENCODINGS
@given(nested(SCALARS | ARRAYS | ARRAYS.map(np.transpose)))
def test_a_message_survives(encoding, message):
    np.testing.assert_equal(encoding.decode(encoding.encode(message)), message)


@ENCODINGS
@given(ARRAYS)
def test_an_array_keeps_its_type_and_shape(encoding, array):
    back = encoding.decode(encoding.encode([array]))[0]
    assert (back.dtype.name, back.shape) == (array.dtype.name, array.shape)


@ENCODINGS
@given(st.data())
def test_a_damaged_message_is_read_or_refused_and_nothing_else(encoding, data):
    message = bytearray(encoding.encode({"a": [np.arange(6).reshape(2, 3), "text", 1.5]}))
    for _ in range(data.draw(st.integers(0, 3))):
        message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    with suppress(MessageError):
        encoding.decode(bytes(message[: data.draw(st.integers(0, len(message) + 40))]))


def described(encoding, dtype, shape):
    """A message of 8 bytes of data, which claims this type and shape."""
    if encoding is openpi:
        return msgpack.packb(
            {b"__ndarray__": 1, b"data": bytes(8), b"dtype": dtype, b"shape": shape}
        )
    if encoding is tagged_json:
        return json.dumps({"__ndarray__": "AAAAAAAAAAA=", "dtype": dtype, "shape": shape}).encode()
    text = json.dumps({"__array__": " ".join(map(str, [dtype, *shape]))}).encode()
    return b"ONR\x01" + len(text).to_bytes(4, "little") + text + bytes(8)


@ENCODINGS
def test_an_arrays_type_and_shape_are_checked(encoding):
    assert encoding.decode(described(encoding, "<f4", [2])).tolist() == [0, 0]
    for dtype in ("O", "object", "V8", "complex64", "S8", "M8[s]", "i4,i4", None, ["f8"]):
        with pytest.raises(MessageError, match="dtype"):
            encoding.decode(described(encoding, dtype, [1]))
    for shape in ([-1], [3], [2**40, 2**40], [0, 2**40], [1] * 9 + [2], [2.0], [True, 2], [None]):
        with pytest.raises(MessageError, match="shape"):
            encoding.decode(described(encoding, "<f4", shape))


@ENCODINGS
def test_objects_are_neither_sent_nor_unpickled(encoding):
    for unfit in (object(), np.array([{}]), np.zeros(1, complex)):
        with pytest.raises(MessageError):
            encoding.encode([unfit])
    with pytest.raises(MessageError):
        encoding.decode(pickle.dumps({"method": "healthz"}))


def test_deep_nesting_is_refused():
    for encoding, message in ((tagged_json, b"[" * 100_000), (openpi, b"\x91" * 100_000)):
        with pytest.raises(MessageError):
            encoding.decode(message)


def test_a_newer_binary_encoding_is_named():
    with pytest.raises(MessageError, match="version 2"):
        binary.decode(b"ONR\x02" + binary.encode(1)[4:])


def test_rpents_arrays_have_exactly_three_keys_and_its_nan_is_read():
    table = json.loads(tagged_json.encode(np.array([[1, 2]], np.uint8)))
    assert table == {"__ndarray__": "AQI=", "dtype": "uint8", "shape": [1, 2]}
    assert tagged_json.encode({1: (np.float32(2), np.True_)}) == b'{"1": [2.0, true]}'
    assert np.isnan(tagged_json.decode(b"[NaN]")[0])


def test_openpis_arrays_and_scalars_have_binary_keys():
    table = msgpack.unpackb(openpi.encode(np.float32([1])))
    assert table == {b"__ndarray__": True, b"data": b"\0\0\x80?", b"dtype": "<f4", b"shape": [1]}
    scalar = openpi.decode(msgpack.packb({b"__npgeneric__": True, b"data": 2, b"dtype": "<f4"}))
    assert (scalar, type(scalar)) == (2, np.float32)


@given(nested(SCALARS | ARRAYS | st.integers()))
def test_whatever_passes_for_an_action_is_one(value):
    with suppress(MessageError):
        action = values.numbers(value, "action", 2)
        assert action.shape == (2,)
        assert np.isfinite(action.astype(np.float32)).all()


def test_actions_are_not_rounded():
    assert values.numbers([0.1, 1], "action", 2).tolist() == [0.1, 1]
    assert values.numbers(np.float32([0.1]), "action", 1).dtype == np.float32


def test_cameras_get_roles_by_name_and_order():
    assert camera_roles(["wrist_image", "image"]) == {"main": "image", "wrist": "wrist_image"}
    assert camera_roles(["a", "b", "eye_in_hand"]) == {
        "main": "a",
        "extra": "b",
        "wrist": "eye_in_hand",
    }


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("socket://127.0.0.1:9", "pickle"),
        ("http://", "HOST:PORT"),
        ("http://127.0.0.1:port", "HOST:PORT"),
        ("http://me:secret@127.0.0.1:9", "ONEIRO_TOKEN"),
        ("http://:secret@127.0.0.1:9", "ONEIRO_TOKEN"),
    ],
)
def test_a_bad_url_is_explained(url, said):
    with pytest.raises(OneiroError, match=said):
        split_url(url, "http")
