import grain
import jax
import numpy as np
import pytest

import input_pipeline as ip
from tests.stores import config_for, numbers_in, write_store


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    store = write_store(tmp_path_factory.mktemp("store"), [*range(9, 17)] * 4 + [*range(57, 65)])
    return config_for(store, batch__frame_budget=512, num_epochs=2)


def energy(record):
    return {**record, "energy": record["mel"][:, 1], "name": record["id"].upper(), "one": 1.0}


def halved(batch):
    return {**batch, "mel": batch["mel"][:, ::2], "steps": batch["mlens"].astype(np.int64)}


def test_what_a_record_transform_adds_is_batched_like_the_rest(config):
    for batch in ip.build(config, record_transforms=[energy]).dataset():
        np.testing.assert_array_equal(batch["energy"], batch["mel"][:, :, 1])
        assert batch["name"] == [f"U{number}" for number in numbers_in(batch)]
        assert batch["one"].dtype == np.float32


@pytest.mark.parametrize("own", [False, True], ids=["recipe", "with transforms"])
def test_a_jitted_step_traces_once_for_each_spec_over_two_epochs(config, own):
    pipeline = ip.build(config, record_transforms=[energy] * own, batch_transforms=[halved] * own)
    traces = []

    @jax.jit
    def step(batch):
        traces.append(batch["prior"].shape)
        return batch["valid"].sum()

    compiled = {s["prior"].shape: step.lower(s).compile() for s in pipeline.specs()}
    with pipeline.to_jax() as batches:
        totals = [(step(batch), compiled[batch["prior"].shape](batch)) for batch in batches]
    assert np.sum(totals, axis=0).tolist() == [80, 80]
    assert sorted(traces) == [(8, 64, 13), (32, 16, 8)]


def test_a_transform_may_shorten_a_record(config):
    pipeline = ip.build(config, record_transforms=[lambda r: {**r, "mel": r["mel"][:3]}])
    batch = pipeline.dataset()[0]
    assert set(batch["mlens"]) == {3}
    assert not batch["mel"][:, 3:].any()
    assert (batch["prior"][:, 3:] == -1e4).all()


class Choosy(grain.transforms.Filter):
    def filter(self, record):
        return True


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (Choosy(), "Choosy is a Filter"),
        (ip.transforms.LogMel, "is no transform"),
        (lambda record: None, "must return the record"),
        (lambda record: {**record, "mel": np.zeros((65, 100))}, "may not lengthen"),
    ],
    ids=["filter", "class", "returns nothing", "lengthens"],
)
def test_a_transform_that_would_break_the_plan_is_refused(config, transform, message):
    with pytest.raises(ip.ConfigError, match=message):
        ip.build(config, record_transforms=[transform]).dataset()[0]


def test_a_transform_gets_float32_from_a_float16_store(config):
    def total(record):
        return {**record, "total": (record["mel"][:, 0] + 1000).sum() * 100}

    batch = ip.build(config, record_transforms=[total]).dataset()[0]
    expected = (np.array(numbers_in(batch)) + 1000) * batch["mlens"] * 100
    np.testing.assert_allclose(batch["total"], expected, rtol=1e-6)
