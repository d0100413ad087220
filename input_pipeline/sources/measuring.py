"""Lengths that a dataset does not state, read from its files once and in parallel."""

import concurrent.futures
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from input_pipeline import progress
from input_pipeline.config.common import usable_cores
from input_pipeline.errors import DataError, StorageError, printable
from input_pipeline.records import Array
from input_pipeline.sources.index import Column
from input_pipeline.sources.source import Indexed
from input_pipeline.storage.arrays import Arrays, digest

_logger = logging.getLogger(__name__)

_ROWS_PER_TASK = 64
_RECHECKED = 64
_REMOTE_THREADS = 32


def measured(
    source: Indexed, what: str, stated: Array, measure: Callable[[int], float], key: Any = None
) -> Column:
    """Returns a length for each record: as `stated`, or where that is NaN, as measured.

    A record whose `measure` raises DataError has length 0, so that the plan leaves it out.

    Args:
        source: The result is kept until its index, or the JSON `key`, changes.
        what: Names the lengths in the cache and for people, as "durations" does.
    """

    def attempt(row: int) -> tuple[float, str]:
        try:
            return measure(row), ""
        except StorageError:
            raise
        except DataError as error:
            return 0.0, str(error)

    def build() -> Arrays:
        values, failed = np.array(stated, np.float64), np.zeros(len(stated), bool)
        unknown = np.flatnonzero(np.isnan(values))
        tasks = np.split(unknown, range(_ROWS_PER_TASK, len(unknown), _ROWS_PER_TASK))

        def read(rows: Array) -> None:
            for row in rows.tolist():
                values[row], cause = attempt(row)
                failed[row] = bool(cause)

        threads = _REMOTE_THREADS if source.uses_cache else 2 * usable_cores()
        pool = concurrent.futures.ThreadPoolExecutor(threads)
        try:
            for _ in progress.track(pool.map(read, tasks), f"Reading {what}", len(tasks)):
                pass
        finally:
            pool.shutdown(cancel_futures=True)
        arrays = {"values": values, "failed": np.flatnonzero(failed)}
        return Arrays(arrays, {"digest": digest(values)})

    keys = [source.index.arrays.path or source.identity, key]
    lengths = source.files.derive(what, keys, build)
    # A file that was unreadable may have been mended since.
    while any(attempt(row)[0] for row in lengths["failed"][:_RECHECKED].tolist()):
        keys.append(lengths.facts["digest"])
        lengths = source.files.derive(what, keys, build)
    if count := len(lengths["failed"]):
        cause = printable(attempt(int(lengths["failed"][0]))[1])
        _logger.warning("Left out %d unreadable files. The first: %s", count, cause)
    return Column.of(lengths)
