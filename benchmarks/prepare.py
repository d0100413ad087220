"""Preparing mels beside Lhotse's feature extraction, and training from prepared large images."""

import concurrent.futures
import functools
import json
import tempfile
import time

from benchmarks import audio, harness, images

_COPIES = 16  # Of the large images, so that a run lasts seconds.


def _rows(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def _real_time(folder, write):
    """Times a whole run, with the start of its workers, from audio files to stored features."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        started = time.perf_counter()
        write(f"{scratch}/out")
        seconds = time.perf_counter() - started
    return sum(row["duration"] for row in _rows(folder)) / seconds


def with_lhotse(folder, jobs, alike=True):
    """`compute_and_store_features`, with forked workers and no compression, which is its fastest.

    Args:
        alike: Resamples, and takes Vocos's frames and bins. Otherwise it is the default fbank.
    """
    import lhotse
    import torch

    def cut_of(row):
        name, seconds = row["audio_filepath"], row["duration"]
        source = lhotse.AudioSource("file", [0], name)
        samples = round(seconds * audio.RATE)
        return lhotse.Recording(
            name.rpartition("/")[2], [source], audio.RATE, samples, seconds
        ).to_cut()

    torch.set_num_threads(1)
    cuts, config = lhotse.CutSet.from_cuts(map(cut_of, _rows(folder))), lhotse.FbankConfig()
    if alike:
        cuts = cuts.resample(24_000)
        config = lhotse.FbankConfig(24_000, 1024 / 24_000, 256 / 24_000, num_filters=100)

    def write(out):
        with concurrent.futures.ProcessPoolExecutor(jobs) as pool:
            cuts.compute_and_store_features(
                lhotse.Fbank(config),
                out,
                num_jobs=jobs,
                executor=pool if jobs > 1 else None,
                storage_type=lhotse.NumpyFilesWriter,
                progress_bar=False,
            )

    return _real_time(folder, write)


def ours(folder, workers=0):
    """`prepare --to=mels`. As for Lhotse, this process's own imports are not timed."""
    import input_pipeline as ip

    prepare, _ = ip.prepare, ip.transforms
    data = folder / "manifest.jsonl"
    return _real_time(folder, lambda out: prepare(data, out, to="mels", num_workers=workers))


def from_prepared(folder, to):
    """The loader of the large-image workload, on what `prepare` made of its photographs."""
    import input_pipeline as ip

    rows = (folder / "files" / "metadata.jsonl").read_text().splitlines()
    paths = [{**row, "file_name": f"files/{row['file_name']}"} for row in map(json.loads, rows)]
    copies = folder / "copies.jsonl"
    copies.write_text("".join(f"{json.dumps(row)}\n" for row in paths * _COPIES))
    ip.prepare(copies, folder / to, to=to, config=ip.load_config("image_text"))
    return images.ours(folder, data=to)


_JOBS = [(count,) for (count,) in harness.worker_counts() if count >= harness.CORES]

MELS = harness.Workload(
    unit="x real time",
    make=audio.make_audio,
    contenders=[
        harness.Contender("Lhotse, 100 bins at 24 kHz", with_lhotse, _JOBS),
        harness.Contender("input_pipeline", ours, target=1.5),
        harness.Contender("input_pipeline, one worker", ours, [(1,)]),
        harness.Contender(
            "Lhotse, its default 80 bins, not resampled",
            functools.partial(with_lhotse, alike=False),
            _JOBS,
        ),
    ],
)
IMAGES = harness.Workload(
    unit="images/s",
    make=images.make_large_images,
    contenders=[
        images.LARGE.contenders[0],
        harness.Contender("input_pipeline, ArrayRecord", from_prepared, [("array_record",)], 25),
        harness.Contender("input_pipeline, MDS", from_prepared, [("mds",)], 25),
    ],
)
