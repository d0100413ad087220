import numpy as np
import pytest

import input_pipeline as ip
from tests.commands import json_of, output_of
from tests.pages import page_of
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


def test_the_page_draws_each_bucket_and_what_other_limits_would_pad(tmp_path):
    frames = np.random.default_rng(0).integers(5, 200, 300)
    write_store(tmp_path / "data" / "a", frames)
    write_store(tmp_path / "data" / "b", [*frames[:100], 1401])
    words = ["plan", f"--data={tmp_path}/data", "--config.batch.frame_budget=2000"]
    words += ["--config.sources.b.weight=3", "--config.batch.max_shapes=5"]
    page, plan = page_of(tmp_path, *words), json_of(*words)
    tips = [box.text.partition(":")[0] for box in page.find("rect", "edge")]
    assert tips == [
        "{rows} rows x {frames} frames x {tokens} tokens".format(**s) for s in plan["shapes"]
    ]
    bars = [bar.text.split() for bar in page.find("svg")[1].find("rect")]
    assert sum(int(bar[-2]) for bar in bars) == 600

    limits, mix, _ = (table.rows()[1:] for table in page.find("table"))
    assert [row[0] for row in limits] == ["1", "2", "4", "5 (as set)", "8", "16", "32", "64", "128"]
    other = json_of(*words, "--config.batch.max_shapes=2")
    for row, own in [(limits[1], other), (limits[3], plan)]:
        assert row[2:] == [f"{share:.1%}" for share in own["padding"].values()]
    assert [row[2:4] for row in mix] == [["", "300"], ["1 over max_frames=1400", "100"]]
    assert mix[1][5] == f"{100 * plan['sources'][1]['share_of_records']:.3g}%"


@pytest.mark.parametrize(
    ("flags", "charts"),
    [
        (["--config=speech", "--config.batch.max_cells=1200000"], 4),
        (["--config=codec"], 4),
        (["--config=speech_text", "--config.audio=paths", "--config.batch_size_s2t=8"], 2),
        (["--config=robot"], 0),
        (["--config=image_text"], 0),
    ],
)
def test_the_page_draws_the_lengths_that_a_recipe_has(tmp_path, flags, charts):
    page = page_of(tmp_path, "plan", *flags)
    assert len(page.find("svg")) == charts
    assert "sample (bundled, synthetic)" in page.text
