"""Mixing, judged by the records that epochs hold. Only manifests exist, as plans read no more."""

import collections
import json
import pathlib

import numpy as np
import pytest

import input_pipeline as ip
from tests.commands import error_of, json_of, output_of
from tests.recipes.clips import write_lines
from tests.stores import config_for, epoch_of, names_in

GOLDEN = pathlib.Path(__file__).parents[1] / "golden" / "mixed_order_v1.json"


def write_listed(folder, seconds):
    rows = [
        {"audio_filepath": f"{i}.wav", "text": "x" * int(1 + 9 * own), "duration": own}
        for i, own in enumerate(seconds)
    ]
    return write_lines(folder / "manifest.jsonl", rows).parent


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """1,600 clips of 2 s with 30 too long to keep, and 100 of 20 s."""
    root = tmp_path_factory.mktemp("corpora")
    short = write_listed(root / "short", [2] * 1600 + [99] * 30)
    return short, write_listed(root / "long", [20] * 100)


def plan_of(corpora, *settings, recipe="speech_text"):
    data = [f"--data=s{i}={path}" for i, path in enumerate(corpora)]
    return ["plan", f"--config={recipe}", *data, *(f"--config.{own}" for own in settings)]


def mix(corpora, weights=(1, 1), **settings):
    own = {f"sources__s{i}__weight": weight for i, weight in enumerate(weights)}
    return ip.build(config_for(*corpora, recipe="speech_text", **own, **settings))


def amounts(records):
    """Returns the rows and the seconds of the two sources."""
    rows, seconds = np.zeros(2), np.zeros(2)
    for record in records:
        rows[int(record["source"][1])] += 1
        seconds[int(record["source"][1])] += record["seconds"] / record.get("speed", 1)
    return rows, seconds


@pytest.mark.parametrize(
    ("by", "temperature", "weights", "expected"),
    [
        ("repetition", 0, (0.5, 3), [800, 300]),
        ("records", 0, (1, 1), [850, 850]),
        ("records", 0, (30, 10), [1275, 425]),
        ("hours", 0, (1, 1), [1300, 130]),  # 2,600 s of each.
        ("hours", 0, (0.2, 0.8), [520, 208]),
        ("repetition", 1, (1, 1), [1600, 100]),
        ("records", 2, (1, 1), [1360, 340]),  # As 40 to 10.
        ("records", 2, (1, 4), [850, 850]),
        ("hours", 1, (1, 1), [1600, 100]),
        ("hours", 0.5, (1, 2.56), [1300, 130]),
    ],
)
def test_an_epoch_holds_what_was_asked_and_plan_says_so(
    corpora, by, temperature, weights, expected
):
    settings = {"mix__by": by, "mix__temperature": temperature, "batch__remainder": "pad"}
    rows, seconds = amounts(epoch_of(mix(corpora, weights, **settings), epoch=3))
    np.testing.assert_allclose(rows, expected, atol=1)

    flags = [f"{name.replace('__', '.')}={value}" for name, value in settings.items()]
    flags += [f"sources.s{i}.weight={weight}" for i, weight in enumerate(weights)]
    sources = json_of(*plan_of(corpora, *flags))["sources"]
    for name, found in {
        "share_of_records": rows / rows.sum(),
        "share_of_frames": seconds / seconds.sum(),
        "repeats_per_epoch": rows / [1600, 100],
    }.items():
        np.testing.assert_allclose([source[name] for source in sources], found, rtol=0.01)


def test_plan_reports_the_share_reached_with_the_duplicates_that_fill_batches(corpora):
    rows, seconds = amounts(epoch_of(mix(corpora, mix__by="hours")))
    share = seconds[1] / seconds.sum()
    assert share == pytest.approx(0.5, abs=0.02)
    lines = output_of(*plan_of(corpora, "mix.by=hours")).splitlines()
    repeats, of_records, of_frames = lines[2].split()[-3:]
    assert float(repeats) == pytest.approx(rows[1] / 100, abs=0.01)
    assert float(of_records[:-1]) == pytest.approx(100 * rows[1] / rows.sum(), abs=0.1)
    assert float(of_frames[:-1]) == pytest.approx(100 * share, abs=0.1)


def test_each_tenth_of_an_epoch_has_about_the_hours_asked_for(corpora):
    pipeline = mix(corpora, mix__by="hours", batch__frame_budget=2000, batch__row_multiple=1)
    for steps in np.array_split(np.arange(pipeline.steps_per_epoch), 10):
        seconds = amounts(r for step in steps.tolist() for r in pipeline.records(step))[1]
        assert seconds[0] / seconds.sum() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("by", ["repetition", "records", "hours"])
def test_a_weight_of_a_millionth_gives_about_that_share(corpora, by):
    weights, flags = (1, 1e-6), ["sources.s1.weight=1e-6", f"mix.by={by}"]
    pipeline = mix(corpora, weights, mix__by=by)
    assert sum(amounts(epoch_of(pipeline, epoch))[0][1] for epoch in range(5)) <= 1
    assert 0 < json_of(*plan_of(corpora, *flags))["sources"][1]["share_of_records"] < 2e-6


def test_a_source_drawn_every_other_epoch_is_not_repeated_to_fill_its_batch(corpora):
    pipeline = mix(corpora, (1, 0.005))
    assert [amounts(epoch_of(pipeline, epoch))[0][1] for epoch in range(10)].count(1) == 5
    source = json_of(*plan_of(corpora, "sources.s1.weight=0.005"))["sources"][1]
    assert source["repeats_per_epoch"] == pytest.approx(0.005)


def test_hours_are_counted_at_their_speeds(corpora):
    settings = {"mix__by": "hours", "augment__speeds": (0.5, 1.0), "batch__remainder": "pad"}
    # At half speed the long clips are past max_frames, and the share makes up for them.
    seconds = amounts(epoch_of(mix(corpora, **settings)))[1]
    assert seconds[0] == pytest.approx(seconds[1], rel=0.01)


def test_empty_and_unweighted_sources_take_no_share(corpora, tmp_path):
    paths = [*corpora, write_listed(tmp_path, [99]), corpora[0]]
    pipeline = mix(paths, (1, 1, 1, 0), mix__by="records", batch__remainder="pad")
    assert collections.Counter(r["source"] for r in epoch_of(pipeline)) == {"s0": 850, "s1": 850}


@pytest.mark.parametrize("recipe", ["speech", "speech_text", "codec", "robot", "image_text"])
def test_every_recipe_mixes_by_share(recipe):
    path = ip.load_config(recipe).sources["sample"].path
    config = config_for(path, path, recipe=recipe, mix__by="records", sources__s1__weight=3)
    config.batch.remainder = "pad"
    pipeline = ip.build(config)
    sources = [record["source"] for epoch in range(20) for record in epoch_of(pipeline, epoch)]
    assert sources.count("s1") / len(sources) == pytest.approx(0.75, abs=0.01)


def test_hours_need_durations(corpora):
    flags = ["mix.by=hours", "audio=paths", "batch_size_s2t=8"]
    assert "no durations. Use records." in error_of(*plan_of(corpora, *flags))


def test_another_mix_refuses_a_state(corpora):
    state = mix(corpora, mix__by="hours").to_numpy().get_state()
    with pytest.raises(ip.StateError, match="weights"):
        mix(corpora, mix__by="records").to_numpy().set_state(state)


def golden_run(root):
    books = write_listed(root / "books", [1 + i * 37 % 60 / 10 for i in range(40)])
    calls = write_listed(root / "calls", [0.5 + i * 11 % 7 / 4 for i in range(14)])
    settings = {"mix__by": "hours", "mix__temperature": 3, "augment__speeds": (0.9, 1.0, 1.1)}
    limits = {"batch__frame_budget": 3000, "batch__row_multiple": 2, "batch__max_shapes": 4}
    return mix([books, calls], (1, 1.5), seed=7, **settings, **limits)


def test_a_saved_state_of_a_mixed_run_at_three_speeds_goes_on_as_it_did(tmp_path):
    saved, pipeline = json.loads(GOLDEN.read_text()), golden_run(tmp_path)
    pipeline.to_numpy().set_state(saved["state"])
    steps = range(saved["state"]["step"], saved["state"]["step"] + 2 * pipeline.steps_per_epoch)
    assert [" ".join(names_in(pipeline, step)) for step in steps] == saved["next_batches"]
