"""MDS datasets as Grain sources. The bytes of the format are tested in tests/formats."""

import io
import pickle
import subprocess
import sys

import grain
import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from tests import demos
from tests.commands import MAIN
from tests.formats.test_mds import assert_same, every_encoding

streaming = pytest.importorskip("streaming")


class Jpeg95(streaming.base.format.mds.encodings.Encoding):
    """The home-made encoding that robot datasets often have."""

    def encode(self, image):
        image.save(file := io.BytesIO(), "JPEG", quality=95)
        return file.getvalue()

    def decode(self, data):
        return Image.open(io.BytesIO(data))


@pytest.fixture
def jpeg95(monkeypatch):
    monkeypatch.setitem(streaming.base.format.mds.encodings._encodings, "jpeg95", Jpeg95)


def read_by_the_library(folder, scratch):
    """Its own shard readers, which unlike `StreamingDataset` keep nothing in shared memory."""
    stream = streaming.Stream(remote=str(folder), local=str(scratch))
    unset = dict.fromkeys(["split", "validate_hash", "keep_zip"])
    stream.apply_default({**unset, "download_retry": 1, "download_timeout": 60})
    for shard in stream.get_shards(streaming.base.world.World.detect(), allow_unsafe_types=True):
        stream.prepare_shard(shard)
        yield from (shard[i] for i in range(shard.samples))


@pytest.mark.parametrize("compression", [None, "br:2", "bz2", "gz", "snappy", "zstd"])
def test_every_value_equals_what_the_library_reads(tmp_path, jpeg95, compression):
    def pairs(i):
        return [*every_encoding(i), ("jpeg95", Image.open(io.BytesIO(demos.jpeg(i))))]

    columns = {f"c{n}": encoding for n, (encoding, _) in enumerate(pairs(0))}
    samples = [{f"c{n}": value for n, (_, value) in enumerate(pairs(i))} for i in range(4)]
    options = {"compression": compression, "hashes": ["sha256", "xxh32"]}
    folder = demos.write_mds(tmp_path / "data", columns, samples, per_shard=3, **options)
    written = sorted(folder.iterdir())
    source = pickle.loads(pickle.dumps(ip.sources.read_mds(folder, allow_pickle=True)))
    expected = read_by_the_library(folder, tmp_path / "scratch")
    for ours, theirs in zip(grain.MapDataset.source(source), expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_same(ours[name], theirs[name])
    assert sorted(folder.iterdir()) == written


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_the_recipe_gives_what_the_library_reads(tmp_path, jpeg95, compression):
    columns = {**demos.NUMBERS, "external_cam": "jpeg95", "wrist_cam": "png", "prompt": "bytes"}
    images = [Image.open(io.BytesIO(demos.jpeg(i))) for i in range(9)]
    samples = [
        demos.numbered(i)
        | {"external_cam": images[i], "wrist_cam": images[i + 1], "prompt": f"öffne {i}".encode()}
        for i in range(8)
    ]
    folder = demos.write_mds(tmp_path / "data", columns, samples, 3, compression=compression)
    cameras = ip.RobotConfig().cameras
    pipeline = demos.build_numbered(folder, cameras=cameras, shuffle=False, action_chunk_size=2)
    batch = pipeline.dataset()[0]
    theirs = list(read_by_the_library(folder, tmp_path / "scratch"))
    for key, column in {**cameras, **ip.RobotConfig().state}.items():
        expected = np.stack([np.atleast_1d(sample[column]) for sample in theirs])
        np.testing.assert_allclose(batch["observation"][key], expected.astype(float), atol=1e-9)
    np.testing.assert_array_equal(batch["actions"], [sample["action_chunk"] for sample in theirs])
    assert batch["prompt"] == [sample["prompt"].decode() for sample in theirs]


def test_a_merged_index_with_empty_shards_and_mixed_compressions(tmp_path):
    demos.write_numbered(tmp_path / "a", 2, 3, compression="gz")
    demos.write_mds(tmp_path / "b", demos.NUMBERS, map(demos.numbered, [6, 7]), size_limit=10)
    streaming.base.util.merge_index([str(tmp_path / n / "index.json") for n in "ab"], str(tmp_path))
    assert '"samples": 0' in (tmp_path / "index.json").read_text()
    source = ip.sources.read_mds(tmp_path, columns=["arm_joint_pos"])
    assert [record["arm_joint_pos"][0] for record in source] == list(range(8))


def test_only_the_columns_asked_for_are_decoded(tmp_path):
    columns = {"n": "int", "object": "pkl", "broken": "jpeg"}
    demos.write_mds(tmp_path, columns, [{"n": 7, "object": {1}, "broken": b"no image"}])
    assert ip.sources.read_mds(tmp_path, columns=["n"])[0] == {"n": 7}
    with pytest.raises(ip.ConfigError, match=r"shard.00000.mds: .* 'object' holds pickles"):
        ip.sources.read_mds(tmp_path)[0]
    with pytest.raises(ip.DataError, match=r"shard.00000.mds, sample 0: column 'broken'"):
        ip.sources.read_mds(tmp_path, columns=["broken"])[0]
    with pytest.raises(ip.ConfigError, match=r'no column "m".*: broken, n, object'):
        ip.sources.read_mds(tmp_path, columns=["m"])


def test_a_users_decoder_serves_its_encoding(tmp_path):
    demos.write_mds(tmp_path, {"word": "bytes"}, [{"word": b"olleh"}])
    demos.edit_index(tmp_path, lambda shards: shards[0].update(column_encodings=["backwards"]))
    source = ip.sources.read_mds(tmp_path, decoders={"backwards": lambda data: data[::-1]})
    assert source[0] == {"word": b"hello"}
    with pytest.raises(ip.DataError, match=r"decoders=\{'backwards': function\}"):
        ip.sources.read_mds(tmp_path)[0]


def test_5000_shards_under_a_limit_of_256_open_files(tmp_path):
    demos.write_numbered(tmp_path / "data/plain", 4600, 1)
    demos.write_numbered(tmp_path / "data/packed", 400, 1, compression="zstd")
    flags = ["--config=robot", f"--data={tmp_path}/data", "--config.cameras.image=", "--steps=0"]
    flags += ["--config.num_epochs=1", "--config.batch.remainder=pad", "--config.loader.threads=8"]
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable, MAIN]
    done = subprocess.run([*limited, *flags, "--json"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert '"records":5000,' in done.stdout
    assert '"bad_records":0,' in done.stdout


def test_a_source_config_serves_as_well_as_a_path():
    data = ip.load_config("robot").sources["sample"]
    data.split = "validation"
    expected = ip.sources.read_mds(data.path, split="validation")
    assert repr(ip.sources.read_mds(data, allow_pickle=True)) == repr(expected)
    assert not data.allow_pickle
