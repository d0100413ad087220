import contextlib

import hypothesis
import numpy as np
import pytest

from input_pipeline.errors import DataError
from input_pipeline.formats import tf_example
from tests.formats.damage import damaged

PCM = np.random.default_rng(0).integers(-(2**15), 2**15, 16_000)
EXAMPLE = {
    "audio": PCM,
    "extremes": np.array([-(2**63), 2**63 - 1]),
    "grid": np.array([[0.5, -1e30], [np.inf, 3]], np.float32),
    "flag": True,
    "nothing": np.zeros(0, np.int64),
    "speaker": {"name": "Zoë"},
    "words": ["a", "", "c"],
}
FLAT = {
    "audio": PCM,
    "extremes": EXAMPLE["extremes"],
    "grid": EXAMPLE["grid"].ravel(),
    "flag": np.array([1]),
    "nothing": np.zeros(0, np.int64),
    "speaker/name": ["Zoë".encode()],
    "words": [b"a", b"", b"c"],
}


@pytest.fixture(scope="module")
def features():
    """TFDS's own encoder and decoder of records, which touch neither disk nor network."""
    kinds = pytest.importorskip("tensorflow_datasets").features
    return kinds.FeaturesDict(
        {
            "audio": kinds.Tensor(shape=(None,), dtype=np.int64),
            "extremes": kinds.Tensor(shape=(2,), dtype=np.int64),
            "grid": kinds.Tensor(shape=(2, 2), dtype=np.float32),
            "flag": np.bool_,
            "nothing": kinds.Tensor(shape=(None,), dtype=np.int64),
            "speaker": {"name": kinds.Text()},
            "words": kinds.Sequence(kinds.Text()),
        }
    )


def test_parses_what_tfds_writes(features):
    parsed = tf_example.parse(memoryview(features.serialize_example(EXAMPLE)), None, "r")
    assert parsed.keys() == FLAT.keys()
    for key, expected in FLAT.items():
        assert type(parsed[key]) is type(expected)
        np.testing.assert_array_equal(parsed[key], expected, strict=True)


def test_tfds_reads_ours_as_it_reads_its_own(features):
    ours = tf_example.serialize({**FLAT, "grid": EXAMPLE["grid"], "flag": np.array(True)})
    np.testing.assert_equal(
        features.deserialize_example_np(ours),
        features.deserialize_example_np(features.serialize_example(EXAMPLE)),
    )


def test_order_of_features_does_not_change_the_bytes():
    assert tf_example.serialize(dict(reversed(FLAT.items()))) == tf_example.serialize(FLAT)


def test_unwanted_features_are_not_even_parsed():
    data = tf_example.serialize({"bad": np.array([1]), "good": [b"x"]})
    data = data.replace(b"\x0a\x01\x01", b"\x0a\x01\x80")  # A varint that never ends.
    assert tf_example.parse(data, {"good", "absent"}, "r") == {"good": [b"x"]}
    with pytest.raises(DataError, match=r"^r: feature 'bad': not a valid"):
        tf_example.parse(data, None, "r")


def test_empty_records_and_features():
    assert tf_example.parse(b"", None, "r") == {}
    assert tf_example.parse(tf_example.serialize({}), None, "r") == {}
    assert tf_example.parse(tf_example.serialize({"x": []}), None, "r") == {"x": []}


@pytest.mark.parametrize("data", [b"\x10\x01", b"\xff\xd8\xff\xe0", b"\x0a\x7f\x0a"])
def test_other_bytes_are_an_error(data):
    with pytest.raises(DataError, match=r"^r: not a valid tf.train.Example"):
        tf_example.parse(data, None, "r")


@pytest.mark.parametrize("value", [b"bare", ["text"], [1], np.array(["text"]), 1])
def test_values_of_other_types_are_refused(value):
    with pytest.raises(DataError, match="feature 'x'"):
        tf_example.serialize({"x": value})


@hypothesis.settings(max_examples=200)
@hypothesis.given(damaged(tf_example.serialize({**FLAT, "audio": PCM[:5]})))
def test_damaged_records_raise_only_data_error(data):
    with contextlib.suppress(DataError):
        assert all(type(key) is str for key in tf_example.parse(data, None, "r"))
