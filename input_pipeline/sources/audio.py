"""Waveforms from the files of a speech corpus."""

import concurrent.futures
import logging
import math
from typing import Any

import numpy as np

from input_pipeline import activity, progress
from input_pipeline.config.common import usable_cores
from input_pipeline.errors import DataError, StorageError, printable
from input_pipeline.formats import audio
from input_pipeline.records import Array, Record
from input_pipeline.sources.index import Column
from input_pipeline.sources.source import Source
from input_pipeline.storage.arrays import Arrays, digest

_logger = logging.getLogger(__name__)

TOLERANCE_SECONDS = 0.25
"""Declared durations are rounded, and MP3 headers are approximate. Further off is a bad record."""

_HEADERS_PER_TASK = 64
_RECHECKED = 64


class AudioCorpus(Source):
    """Records of `id`, `text`, `lang`, `spk`, `audio_path`, and a mono float32 `waveform`."""

    def __init__(self, listing: Source, sample_rate: int) -> None:
        super().__init__(listing.path, listing.index, listing.files)
        self.sample_rate = sample_rate
        self._durations: Arrays | None = None

    def read(self, row: int) -> Record:
        entry = self.index.row(row)
        path, start, seconds = entry["path"], entry["start"], entry["seconds"]
        activity.current.board[activity.STAGE] = activity.DECODE
        whole = math.isnan(start)
        waveform = audio.decode(
            path,
            path,
            sample_rate=self.sample_rate,
            start=0.0 if whole else start,
            duration=None if whole or math.isnan(seconds) else seconds,
        )
        planned = seconds if self._durations is None else self._durations["seconds"][row]
        if abs(len(waveform) / self.sample_rate - planned) > TOLERANCE_SECONDS:
            raise DataError(
                f"it decodes to {len(waveform) / self.sample_rate:.2f} s, but is listed with "
                f"{planned:.2f} s. Replace the file, or correct and save the manifest."
            )
        labels = {name: entry[name] for name in ("id", "text", "lang", "spk")}
        return {**labels, "audio_path": path, "waveform": waveform}

    def describe(self, row: int) -> dict[str, Any]:
        known = super().describe(row)
        if self._durations is not None:
            known["seconds"] = float(self._durations["seconds"][row])
        return {name: value for name, value in known.items() if value == value}  # NaN is unknown.

    def seconds(self) -> Column:
        """Returns each record's duration, 0 if its header is unreadable. Headers are read once."""
        key: list[Any] = [self.index.column(name).digest for name in ("path", "start", "seconds")]
        key.append(self.index.arrays.path)  # Saving the manifest anew reads the headers anew.
        durations = self.files.derive("durations", key, self._read_headers)
        # A file that was unreadable may have been mended since.
        while any(
            self._header_seconds(row)[0] for row in durations["failed"][:_RECHECKED].tolist()
        ):
            key.append(durations.facts["digest"])
            durations = self.files.derive("durations", key, self._read_headers)
        if len(durations["failed"]):
            cause = self._header_seconds(int(durations["failed"][0]))[1]
            count = len(durations["failed"])
            _logger.warning("Left out %d unreadable files. The first: %s", count, printable(cause))
        self._durations = durations
        return Column(durations["seconds"], durations.facts["digest"])

    def _read_headers(self) -> Arrays:
        seconds = self.index.column("seconds").values.copy()
        unknown = np.flatnonzero(np.isnan(seconds))
        tasks = np.split(unknown, range(_HEADERS_PER_TASK, len(unknown), _HEADERS_PER_TASK))

        def read(rows: Array) -> None:
            seconds[rows] = [self._header_seconds(row)[0] for row in rows.tolist()]

        pool = concurrent.futures.ThreadPoolExecutor(2 * usable_cores())
        try:
            for _ in progress.track(pool.map(read, tasks), "Reading audio headers", len(tasks)):
                pass
        finally:
            pool.shutdown(cancel_futures=True)
        failed = unknown[seconds[unknown] == 0]
        return Arrays({"seconds": seconds, "failed": failed}, {"digest": digest(seconds)})

    def _header_seconds(self, row: int) -> tuple[float, str]:
        path, start = self.index.cells["path"][row], self.index.cells["start"][row]
        try:
            header = audio.read_header(path, path)
        except StorageError:
            raise
        except DataError as error:
            return 0.0, str(error)
        seconds = header.samples / header.sample_rate - (0 if math.isnan(start) else start)
        return max(seconds, 0.0), f"{path}: it holds no audio."
