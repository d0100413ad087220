import json

import numpy as np
import pytest

import input_pipeline as ip
from tests.stores import config_for, names_in, numbers_in, write_store

FRAMES = [8] * 32 + [64] * 16


def spoil(store, numbers, value=np.nan):
    """Puts `value` in the last cell of some records."""
    mels = np.memmap(store / "mels.f16", "<f2", "r+").reshape(-1, 100)
    mels[np.cumsum(FRAMES)[list(numbers)] - 1, -1] = value
    mels.flush()
    return store


def build(store, transforms=(), **settings):
    config = config_for(store, batch__frame_budget=512, num_epochs=2, **settings)
    return ip.build(config, record_transforms=transforms)


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "store", FRAMES)


@pytest.mark.parametrize(
    ("policy", "remainder", "stays_valid"),
    [("replace", "fill", True), ("mask", "fill", False), ("replace", "pad", False)],
)
@pytest.mark.parametrize("bad", [[3, 40], range(32, 47)], ids=["two rows", "a whole batch"])
def test_bad_rows_change_no_shape_step_or_other_row(store, policy, remainder, stays_valid, bad):
    settings = {"errors__policy": policy, "batch__remainder": remainder}
    clean = list(build(store, **settings).dataset())
    pipeline = build(spoil(store, bad), **settings)
    with pipeline.to_numpy() as batches:
        for before, after in zip(clean, batches, strict=True):
            hit = np.isin(numbers_in(before), bad)
            for name, value in before.items():
                assert after[name].shape == value.shape
                np.testing.assert_array_equal(after[name][~hit], value[~hit])
            assert np.isfinite(after["mel"]).all()
            assert (after["valid"][hit] == stays_valid).all()
            np.testing.assert_array_equal(after["mlens"], before["mlens"])
        assert batches.stats()["bad_records"] == len(bad)


@pytest.mark.parametrize("bad", [[3, 40], range(32, 47), range(32, 48)], ids=str)
def test_hosts_and_resumed_runs_pick_the_same_stand_ins(store, bad):
    pipeline = build(spoil(store, bad))
    whole = list(pipeline.dataset())
    for step, batch in enumerate(whole):
        shards = [pipeline.dataset(host, 4)[step] for host in range(4)]
        np.testing.assert_equal({k: np.concatenate([s[k] for s in shards]) for k in batch}, batch)
    with pipeline.to_numpy() as resumed:
        resumed.set_state(json.loads(json.dumps(pipeline.to_numpy(start_step=2).get_state())))
        np.testing.assert_equal(list(resumed), whole[2:])


def test_a_bucket_with_no_good_record_gives_masked_rows_of_its_shape(store):
    batches = list(build(spoil(store, range(32)), errors__max_rate=1).dataset())
    short = [batch for batch in batches if batch["mel"].shape[1] == 8]
    assert len(short) == 2
    for batch in short:
        assert not batch["valid"].any()
        assert batch["mlens"].tolist() == [8] * 32
        assert np.isfinite(batch["mel"]).all()


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_bad_record_is_logged_once_with_its_id_path_and_cause(store, caplog, value, dtype):
    pipeline = build(spoil(store, [5], value), mel_dtype=dtype)
    list(pipeline.to_numpy())
    (message,) = caplog.messages
    assert f'record "u5" of s0 ({store / "mels.f16"}): its mel holds NaN or infinity' in message
    assert any("s0/u5" in names_in(pipeline, step) for step in range(pipeline.steps_per_epoch))


def test_raise_names_the_record_and_leaves_the_step_where_it_was(store):
    pipeline = build(spoil(store, [40]), errors__policy="raise")
    step = next(step for step in range(9) if "s0/u40" in names_in(pipeline, step))
    with pipeline.to_numpy(start_step=step) as batches:
        for _ in range(2):
            with pytest.raises(ip.DataError, match='record "u40"'):
                next(batches)
            assert batches.get_state()["step"] == step


def test_the_run_stops_at_the_17th_bad_record_if_the_rate_is_too_high(store):
    assert list(build(spoil(store, range(16))).to_numpy())
    with pytest.raises(ip.DataError, match=r"errors\.max_rate=0\.02"):
        list(build(spoil(store, [16])).to_numpy())
    assert list(build(store, errors__max_rate=0.6).to_numpy())


def test_data_with_no_good_record_is_an_error(store):
    with pytest.raises(ip.DataError, match="were bad"):
        build(spoil(store, range(48))).dataset()[0]


def test_an_exception_in_a_transform_makes_a_bad_record(store, caplog):
    def fussy(record):
        return {**record, "share": 1 / (record["id"] != "u7")}

    assert not any(7 in numbers_in(batch) for batch in build(store, [fussy]).dataset())
    assert "ZeroDivisionError" in caplog.text
