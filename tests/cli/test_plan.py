import numpy as np
import pytest

import input_pipeline as ip
from tests.commands import json_of, output_of
from tests.stores import config_for, write_store


@pytest.mark.parametrize("remainder", ["fill", "pad"])
def test_the_summary_is_what_an_epoch_then_holds(tmp_path, remainder):
    frames = np.random.default_rng(0).integers(1, 90, 70)
    store = write_store(tmp_path, [*frames, 0, 1401, 1401])
    overrides = ["--config.batch.frame_budget=900", f"--config.batch.remainder={remainder}"]
    plan = json_of("plan", f"--data={store}", *overrides)
    config = config_for(store, batch__frame_budget=900, batch__remainder=remainder, num_epochs=1)
    batches = list(ip.build(config).dataset())
    shapes = np.array([batch["prior"].shape for batch in batches])
    assert plan["steps_per_epoch"] == len(batches)
    assert plan["duplicates" if remainder == "fill" else "filler"] == shapes[:, 0].sum() - 70
    padding = 1 - frames.sum() / (shapes[:, 0] @ shapes[:, 1])
    assert plan["padding"]["frames"] == pytest.approx(padding)
    sizes = {sum(value.nbytes for value in batch.values()) for batch in batches}
    assert {shape["bytes"] for shape in plan["shapes"]} == sizes
    assert plan["sources"][0]["filtered"] == {"empty or unreadable": 1, "over max_frames=1400": 2}


def test_the_share_reached_is_reported_for_weights_that_even_out_the_hours(tmp_path):
    for name, frames in [("long", [80] * 40), ("rare", [80] * 40), ("short", [8] * 40)]:
        write_store(tmp_path / name, frames)
    words = ["plan", f"--data={tmp_path}", "--config.batch.remainder=pad"]
    words += ["--config.sources.short.weight=10", "--config.sources.rare.weight=1e-6"]
    shares = [source["share_of_frames"] for source in json_of(*words)["sources"]]
    np.testing.assert_allclose(shares, [0.5, 0.5e-6, 0.5], rtol=1e-5)
    assert output_of(*words).count(" 50%") == 2
