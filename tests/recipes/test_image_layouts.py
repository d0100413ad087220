"""Real photographs give the same batches from every layout, and those of torchvision."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

import input_pipeline as ip
from tests.recipes.pictures import captions, encode, in_order, write_files

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def web_dataset(folder, files, texts):
    library = pytest.importorskip("webdataset")
    with library.ShardWriter(f"{folder}/%05d.tar", maxcount=5, verbose=0) as writer:
        for i, (data, text) in enumerate(zip(files, texts, strict=True)):
            writer.write({"__key__": f"{i:09}", extension(data): data, "txt": text, "json": {}})
    return folder


def brace_pattern(folder, files, texts):
    return f"{web_dataset(folder, files, texts)}/{{00000..00002}}.tar"


def extension(data):
    return "png" if data.startswith(b"\x89PNG") else "jpg"


def crawled(folder, texts, **more):
    """Writes what img2dataset leaves for one shard, in which the first download failed."""
    table = {
        "url": ["http://127.0.0.1:1/never-fetched"] * (1 + len(texts)),
        "caption": ["failed", *texts],
        "key": [f"{i:09}" for i in range(1 + len(texts))],
        "status": ["failed_to_download", *["success"] * len(texts)],
        "error_message": ["timed out", *[None] * len(texts)],
    }
    pyarrow.parquet.write_table(pyarrow.table(table | more), folder / "00000.parquet")
    counts = {"count": 1 + len(texts), "successes": len(texts), "failed_to_download": 1}
    (folder / "00000_stats.json").write_text(json.dumps(counts))
    return folder


def img2dataset_files(folder, files, texts):
    (shard := folder / "00000").mkdir()
    for i, (data, text) in enumerate(zip(files, texts, strict=True), 1):
        (shard / f"{i:09}.{extension(data)}").write_bytes(data)
        (shard / f"{i:09}.txt").write_text(text, encoding="utf-8")
        (shard / f"{i:09}.json").write_text(json.dumps({"caption": text}))
    return crawled(folder, texts)


def img2dataset_parquet(folder, files, texts):
    return crawled(folder, texts, jpg=[None, *files])


def hugging_face(files, texts):
    datasets = pytest.importorskip("datasets")
    table = {"image": [{"bytes": data, "path": None} for data in files], "text": texts}
    return datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())


def hub_parquet(folder, files, texts):
    (folder / "data").mkdir()
    hugging_face(files, texts).to_parquet(folder / "data" / "train-00000-of-00001.parquet")
    return folder


def arrow(folder, files, texts):
    hugging_face(files, texts).save_to_disk(folder, num_shards=2)
    return folder


def mds(folder, files, texts):
    streaming = pytest.importorskip("streaming")
    columns = {"image": "jpeg", "caption": "str"}
    with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=1 << 20) as writer:
        for data, text in zip(files, texts, strict=True):
            writer.write({"image": data, "caption": text})
    return folder


def tfds_features():
    kinds = pytest.importorskip("tensorflow_datasets").features
    return kinds.FeaturesDict({"image": kinds.Image(), "text": kinds.Text()})


def array_record(folder, files, texts):
    features = tfds_features()
    writer = ArrayRecordWriter(f"{folder}/photos.array_record", "group_size:1")
    for data, text in zip(files, texts, strict=True):
        writer.write(features.serialize_example({"image": io.BytesIO(data), "text": text}))
    writer.close()
    return folder


def tfds(folder, files, texts):
    library = pytest.importorskip("tensorflow_datasets")
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # Or a new builder looks itself up in a public bucket.

    class Photos(library.core.GeneratorBasedBuilder):
        VERSION = library.core.Version("1.0.0")
        pkg_dir_path = library.core.Path(folder)
        code_path = None  # Looking for it needs a package that TFDS does not declare.

        def _info(self):
            features = tfds_features()
            return library.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for i, (data, text) in enumerate(zip(files, texts, strict=True)):
                yield i, {"image": io.BytesIO(data), "text": text}

    builder = Photos(data_dir=folder, file_format="array_record")
    builder.download_and_prepare(
        download_config=library.download.DownloadConfig(try_download_gcs=False)
    )
    return builder.data_dir


@pytest.fixture(scope="module")
def photos(real_data):
    """The files and their captions. The last is large, so that it is decoded at a reduced scale."""
    paths = sorted(path for path in (real_data / "photos").iterdir() if path.suffix)
    large = np.tile(Image.open(real_data / "photos" / "china.jpg"), (4, 3, 1))
    files = [
        *(path.read_bytes() for path in paths),
        encode(Image.fromarray(large), "JPEG", quality=88),
    ]
    return files, [f'"{path.stem}", café' for path in paths] + ["NA"]


def batches_of(path, **settings):
    config = in_order(path, size=7, errors__policy="raise", **settings)
    return list(ip.build(config).dataset())


@pytest.fixture(scope="module")
def folder(photos, tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("photos"), *photos)


@pytest.fixture(scope="module")
def expected(folder):
    return batches_of(folder)


@pytest.mark.parametrize(
    "pack",
    [
        *(web_dataset, brace_pattern, img2dataset_files, img2dataset_parquet),
        *(hub_parquet, arrow, mds, array_record, tfds),
    ],
)
def test_every_layout_gives_the_batches_of_a_folder(tmp_path, photos, expected, pack):
    np.testing.assert_equal(batches_of(pack(tmp_path, *photos)), expected)


def test_batches_match_torchvision(photos, folder, expected):
    kinds = pytest.importorskip("torchvision.transforms")
    usual = kinds.Compose([kinds.Resize((224, 224)), kinds.ToTensor(), kinds.Normalize(MEAN, STD)])
    theirs = np.stack([usual(Image.open(io.BytesIO(data)).convert("RGB")) for data in photos[0]])

    def levels_off(batches):
        ours = np.concatenate([batch["image"] for batch in batches])
        return np.abs(ours - theirs) * np.reshape(STD, (3, 1, 1)) * 255

    assert levels_off(batches_of(folder, exact=True)).max() < 1.001
    errors = (levels_off(expected) ** 2).mean(axis=(1, 2, 3))
    assert 10 * np.log10(255**2 / errors.max()) >= 38
    assert [text for batch in expected for text in captions(batch)] == photos[1]
