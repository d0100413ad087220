import json
import pathlib

import numpy as np
import pytest

import input_pipeline as ip
from tests import demos
from tests.commands import error_of, json_of, output_of

GOLDEN = pathlib.Path(__file__).parents[1] / "golden/norm_stats_v1.json"
COUNT, CHUNK = 300, 4


def sample(i):
    """Its images cannot be decoded. Its chunk has from 1 to 6 actions."""
    return {
        "action_chunk": np.sin(np.arange(i, i + 2 * (1 + i % 6))).reshape(-1, 2).astype("f4"),
        "arm_joint_pos": np.array([i, 1000 + i % 7 / 8], np.float32),
        "gripper_pos": i % 2,
        "external_cam": b"no image",
    }


def write(folder, samples):
    return demos.write_mds(folder, {**demos.NUMBERS, "external_cam": "jpeg"}, samples, 70)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), map(sample, range(COUNT)))


def expected(numbers):
    samples = [sample(i) for i in numbers]
    actions = np.concatenate([own["action_chunk"][:CHUNK] for own in samples]).astype(float)
    state = np.array([[*own["arm_joint_pos"], own["gripper_pos"]] for own in samples], float)
    return {
        field: {"mean": x.mean(0), "std": x.std(0)}
        | {"q01": np.quantile(x, 0.01, 0), "q99": np.quantile(x, 0.99, 0)}
        for field, x in {"state": state, "actions": actions}.items()
    }


def assert_close(found, wanted):
    assert {k: set(v) for k, v in found.items()} == {k: set(v) for k, v in wanted.items()}
    for field, own in wanted.items():
        for name, values in own.items():
            np.testing.assert_allclose(found[field][name], values, atol=1e-6)


def normalized(data, file, **settings):
    settings = {"shuffle": False, "batch__size": COUNT, "action_chunk_size": CHUNK, **settings}
    return demos.build_numbered(data, norm_stats=file, **settings).dataset()[0]


def test_each_record_counts_once_whatever_the_config_says_of_training(data, tmp_path):
    out = tmp_path / "norm_stats.json"
    flags = [f"--config.norm_stats={out}", "--config.sources.a.weight=2.5", "--config.batch.size=7"]
    text = output_of(
        "stats", f"--data=a={data}", f"--out={tmp_path}", "--config.action_chunk_size=4", *flags
    )
    assert f"Wrote {out}: 300 records" in text
    written, golden = json.loads(out.read_text()), json.loads(GOLDEN.read_text())
    assert_close(written["norm_stats"], expected(range(COUNT)))
    assert_close(written.pop("norm_stats"), golden.pop("norm_stats"))
    assert written == golden


def test_bad_records_are_left_out(tmp_path):
    broken = {**sample(9), "gripper_pos": np.nan}
    folder = write(tmp_path / "data", [*map(sample, range(9)), broken])
    flags = [f"--data={folder}", f"--out={tmp_path}/s.json", "--config.action_chunk_size=4"]
    result = json_of("stats", *flags)
    assert (result["records"], result["bad_records"]) == (9, 1)
    assert_close(result["norm_stats"], expected(range(9)))


def test_the_recipe_normalises_by_a_saved_file(data):
    batch = normalized(data, GOLDEN)
    for values in (batch["actions"][~batch["actions_is_pad"]], *batch["observation"].values()):
        np.testing.assert_allclose(values.mean(axis=0), 0, atol=1e-4)
        np.testing.assert_allclose(values.std(axis=0), 1, atol=1e-4)
    batch = normalized(data, GOLDEN, normalization="quantiles")
    ends = np.quantile(batch["observation"]["arm_jp"], [0.01, 0.99], axis=0)
    np.testing.assert_allclose(ends, [[-1, -1], [1, 1]], atol=1e-4)


def test_state_is_matched_by_name(data):
    whole = normalized(data, GOLDEN)["observation"]
    part = normalized(data, GOLDEN, state={"gripper_jp": "gripper_pos"})["observation"]
    np.testing.assert_equal(part["gripper_jp"], whole["gripper_jp"])
    with pytest.raises(ip.DataError, match="has no state 'base' of 1 values"):
        normalized(data, GOLDEN, state={"base": "gripper_pos"})


def test_a_file_of_openpi_is_read_from_its_folder_despite_its_padding(data, tmp_path):
    stats = {"mean": [1, 2, 3, *[0] * 29], "std": [2, 4, 8, *[0] * 29], "q01": None, "q99": None}
    content = {"norm_stats": {"state": stats, "actions": stats}}
    (tmp_path / "norm_stats.json").write_text(json.dumps(content), encoding="utf-8-sig")
    observation = normalized(data, tmp_path)["observation"]
    np.testing.assert_allclose(observation["gripper_jp"][:2, 0], [-3 / 8, -2 / 8], atol=1e-5)
    with pytest.raises(ip.DataError, match=r"norm_stats.state.q01 must be a list of 3 numbers"):
        normalized(data, tmp_path, normalization="quantiles")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2, and this release reads version 1"),
        ({"state_keys": 5}, "its state_keys are damaged"),
        ({"norm_stats": []}, "must be a list of 3 numbers"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(data, tmp_path, change, message):
    (tmp_path / "s.json").write_text(json.dumps(json.loads(GOLDEN.read_text()) | change))
    with pytest.raises(ip.DataError, match=message):
        normalized(data, tmp_path / "s.json")


def test_mistakes_get_one_line(tmp_path):
    assert "Give a robot config" in error_of("stats", "--config=speech")
    assert "is no local path" in error_of("stats", "--out=s3://bucket/stats.json")
    absent = f"--config.norm_stats={tmp_path}/absent.json"
    assert "The stats command writes it" in error_of("plan", "--config=robot", absent)
