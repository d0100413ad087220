import itertools
import json
import shutil

import grain
import numpy as np
import pytest

import input_pipeline as ip
from tests.stores import config_for, names_in, write_store

FRAMES = np.random.default_rng(0).integers(1, 50, 45).tolist()


class Noise(grain.transforms.RandomMap):
    def random_map(self, record, rng):
        return {**record, "mel": record["mel"] + rng.normal(size=100)}


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "store", FRAMES)


def build(*stores, **settings):
    settings = {"batch__frame_budget": 400, "num_epochs": 2, "loader__threads": 2, **settings}
    return ip.build(config_for(*stores, **settings), record_transforms=[Noise()])


def saved(batches):
    return json.loads(json.dumps(batches.get_state()))


def test_resuming_after_every_step_of_two_epochs_gives_the_unbroken_run(store):
    pipeline, other = build(store), build(store, loader__threads=0)
    with pipeline.to_numpy() as batches:
        states, unbroken = [saved(batches)], []
        for batch in batches:
            unbroken.append(batch)
            states.append(saved(batches))
    assert len(unbroken) == 2 * pipeline.steps_per_epoch > 6
    for stop, state in enumerate(states):
        with other.to_numpy() as resumed:
            resumed.set_state(state)
            np.testing.assert_equal(list(resumed), unbroken[stop:])


def test_a_chain_of_saves_and_restores_gives_the_unbroken_run(store):
    pipeline, pieces = build(store), []
    state = saved(pipeline.to_numpy())
    for steps in (2, 0, 3, 0, 0, 99):
        with pipeline.to_numpy(start_step=1) as batches:
            next(batches)  # What it has prefetched must be thrown away.
            batches.set_state(state)
            pieces += itertools.islice(batches, steps)
            state = saved(batches)
    np.testing.assert_equal(pieces, list(pipeline.dataset()))


@pytest.mark.parametrize("hosts", [1, 2, 3, 8])
def test_a_state_from_four_hosts_gives_the_same_rows_on_any_number(store, hosts):
    pipeline = build(store)
    states = [saved(pipeline.to_numpy(host, 4, start_step=3)) for host in range(4)]
    assert states == states[:1] * 4
    shards = []
    for host in range(hosts):
        with pipeline.to_numpy(host, hosts) as batches:
            batches.set_state(states[0])
            shards.append(next(batches))
    joined = {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
    valid = {name: value[joined["valid"]] for name, value in joined.items()}
    np.testing.assert_equal(valid, pipeline.dataset()[3])


def test_a_record_is_augmented_anew_at_each_visit(tmp_path):
    dataset = build(write_store(tmp_path, [4])).dataset()
    rows = np.concatenate([dataset[step]["mel"][:, 0, 1] for step in range(2)])
    assert len(set(rows)) == 16


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        ({"batch__frame_budget": 800}, "batch.frame_budget was 400 and is now 800"),
        ({"batch__remainder": "pad"}, "batch.remainder was 'fill' and is now 'pad'"),
        ({"max_frames": 40}, "max_frames was 1400 and is now 40"),
        ({"sources__s0__weight": 2}, r"weights was \[1.0\] and is now \[2.0\]"),
    ],
    ids=str,
)
def test_a_changed_setting_is_named(store, settings, difference):
    state = saved(build(store).to_numpy(start_step=3))
    with pytest.raises(ip.StateError, match=f"{difference}.*start_step=3"):
        build(store, **settings).to_numpy().set_state(state)


@pytest.mark.parametrize(
    ("frames", "difference"),
    [(FRAMES[1:], "had 45 records and now has 44"), (FRAMES[::-1], "has other ids or lengths")],
    ids=["fewer", "reordered"],
)
def test_changed_data_is_named(store, frames, difference):
    state = saved(build(store).to_numpy())
    write_store(store, frames)
    with pytest.raises(ip.StateError, match=f"the data changed .source s0 {difference}"):
        build(store).to_numpy().set_state(state)


def test_moved_data_a_longer_run_and_another_dtype_are_accepted(store, tmp_path):
    before = build(store)
    state, names = saved(before.to_numpy(start_step=4)), names_in(before, 4)
    after = build(shutil.move(store, tmp_path / "moved"), num_epochs=0, mel_dtype="float16")
    with after.to_numpy() as batches:
        batches.set_state(state)
        assert names_in(after, batches.get_state()["step"]) == names
