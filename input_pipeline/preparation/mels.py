"""Writes a mel store from an audio corpus."""

import collections
import concurrent.futures
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from typing import Any

import filelock

from input_pipeline import progress
from input_pipeline.batching.bad_records import FAULTS
from input_pipeline.config.common import SourceConfig, usable_cores
from input_pipeline.errors import ConfigError, DataError, printable
from input_pipeline.records import Record
from input_pipeline.sources import columns, embedded, layouts, mel_store
from input_pipeline.sources.audio import AudioCorpus
from input_pipeline.storage import local
from input_pipeline.storage.files import Files, absolute
from input_pipeline.transforms.log_mel import PRESETS, LogMel

_logger = logging.getLogger(__name__)

VERSION = 1
MANIFEST = "prepared.json"


def prepare_mels(data: SourceConfig, out: str, validation_fraction: float = 0.0) -> dict[str, Any]:
    """Writes Vocos mels of every split of `data` to the new folder `out`, atomically.

    Returns:
        The store's manifest: record counts by split, frames, and the bad records left out.
    """
    if not 0 <= validation_fraction <= 1:
        raise ConfigError(f"validation_fraction={validation_fraction} must be from 0 to 1.")
    out, source = absolute(out), layouts.open_source(data, "", Files())
    if isinstance(source, mel_store.MelStore):
        raise DataError(f"{source.path} is a mel store already. Train from it with --data.")
    corpus = AudioCorpus(
        embedded.files_of(source, columns.AUDIO, "audio"), PRESETS["vocos"].sample_rate
    )
    partial = os.path.join(os.path.dirname(out), f".{os.path.basename(out)}.partial")
    with local.writing(out):
        if os.path.lexists(out) and (not os.path.isdir(out) or os.listdir(out)):
            raise ConfigError(f"{out} exists, and is never overwritten. Choose another --out.")
        os.makedirs(partial, exist_ok=True)
        try:
            with filelock.FileLock(os.path.join(partial, ".lock"), timeout=0):
                try:
                    manifest = _write(corpus, partial, os.path.basename(out), validation_fraction)
                    os.unlink(os.path.join(partial, ".lock"))
                    os.replace(partial, out)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except filelock.Timeout:
            raise ConfigError(f"Another process is writing {out}. Wait for it to end.") from None
    return manifest


def split_of(record_id: str, validation_fraction: float) -> str:
    """Picks a record's split from its id alone, so that it stays as the corpus grows."""
    draw = int.from_bytes(hashlib.sha256(record_id.encode()).digest()[:6], "big") / 2**48
    return "validation" if draw < validation_fraction else "train"


def _write(corpus: AudioCorpus, folder: str, name: str, fraction: float) -> dict[str, Any]:
    splits: collections.Counter[str] = collections.Counter()
    frames, bad = 0, []
    with (
        open(os.path.join(folder, mel_store.MELS), "wb") as mels,
        open(os.path.join(folder, mel_store.META), "w", encoding="utf-8") as meta,
    ):
        for row, record in enumerate(progress.track(_mels(corpus), "Writing mels", len(corpus))):
            known = corpus.describe(row)
            if isinstance(record, DataError):
                bad.append({"id": known["id"], "cause": str(record)})
                _logger.warning("Left out %s", printable(f'record "{known["id"]}": {record}'))
                continue
            split = known["split"] or "train"
            split = split_of(known["id"], fraction) if split == "train" else split
            line = {"id": known["id"], "ds": name, "split": split, "off": frames}
            line |= {"nf": len(record["mel"]), **{k: known[k] for k in ("text", "lang", "spk")}}
            mels.write(record["mel"].data)
            meta.write(json.dumps(line, ensure_ascii=False) + "\n")
            frames += len(record["mel"])
            splits[split] += 1
        for file in (mels, meta):
            file.flush()
            os.fsync(file.fileno())
    if not splits:
        cause = printable(bad[0]["cause"]) if bad else "It lists none."
        raise DataError(f"{corpus.path}: no record could be read. {cause}")
    manifest = {
        "version": VERSION,
        "format": "mels",
        "splits": splits,
        "frames": frames,
        "bad": bad,
    }
    local.write_text(os.path.join(folder, MANIFEST), json.dumps(manifest, indent=1) + "\n")
    return manifest


def _mels(corpus: AudioCorpus) -> Iterator[Record | DataError]:
    def compute(row: int) -> Record | DataError:
        try:
            return {"mel": LogMel().map(corpus.read(row))["mel"].astype(mel_store.DTYPE)}
        except FAULTS:
            raise
        except DataError as error:
            return error

    workers = usable_cores()
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        pending: collections.deque[Any] = collections.deque()
        for row in range(len(corpus)):
            pending.append(pool.submit(compute, row))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
