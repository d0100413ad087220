import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

import input_pipeline as ip
from input_pipeline.formats import tf_example
from tests.sources import tables, test_array_records


def pack(root, pictures):
    """Writes (file, caption) pairs as one shard of each layout, and returns their paths."""
    with open(root / "a.tar", "wb") as file, webdataset.TarWriter(file) as writer:
        for n, (data, text) in enumerate(pictures):
            writer.write(
                {"__key__": str(n), "png" if b"PNG" in data[:4] else "jpg": data, "txt": text}
            )
    rows = [{"image": {"bytes": data, "path": None}, "text": text} for data, text in pictures]
    found = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    found.to_parquet(root / "a.parquet", batch_size=3)
    found.save_to_disk(root / "saved")
    examples = [tf_example.serialize({"image": [d], "text": [t.encode()]}) for d, t in pictures]
    test_array_records.write(root / "a.array_record", examples)
    return [root / name for name in ("a.tar", "a.parquet", "saved", "a.array_record")]


def shuffled(paths, processes=0):
    config = tables.config_of("image_text", "")
    config.sources = {str(n): ip.SourceConfig(path=str(path)) for n, path in enumerate(paths)}
    config.shuffle, config.image_size, config.loader.processes = True, 32, processes
    return tables.rows_of(config)


def test_real_photographs_give_the_same_batches(real_data, tmp_path):
    photos = sorted((real_data / "photos").glob("*.*"))
    first, *others = pack(tmp_path, [(path.read_bytes(), path.stem) for path in photos])
    expected = shuffled([first])
    assert len(expected) == len(photos)
    for path in others:
        np.testing.assert_equal(shuffled([path]), expected)


def test_a_worker_process_gives_the_same_batches(tmp_path):
    paths = pack(tmp_path, [(tables.png(n), tables.caption(n)) for n in range(6)])
    np.testing.assert_equal(shuffled(paths, processes=1), shuffled(paths))


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.list_(pa.float32())), pa.large_list(pa.list_(pa.float64(), 2))]
)
def test_the_robot_recipe_reads_parquet(tmp_path, kind):
    actions = np.arange(4 * 16 * 2).reshape(4, 16, 2)
    columns = {"action_chunk": pa.array(actions.tolist(), kind), "gripper_pos": [0.5] * 4}
    columns |= {"external_cam": list(map(tables.png, range(4))), "arm_joint_pos": [[1.0, 2.0]] * 4}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with ip.build(tables.config_of("robot", tmp_path)).to_numpy() as batches:
        (batch,) = batches
    np.testing.assert_array_equal(batch["actions"], actions)
    np.testing.assert_array_equal(batch["observation"]["image"][3], tables.pixels(3))
