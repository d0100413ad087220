"""Counts bad records, and stops a run that has too many."""

import logging
import threading
from typing import Any

from input_pipeline.activity import BadRecord, Report
from input_pipeline.errors import ConfigError, DataError, StorageError

_logger = logging.getLogger(__name__)

FAULTS = (StorageError, ConfigError, MemoryError, ImportError)
"""Errors that are not the record's doing, so they stop the run."""

_ALWAYS_TOLERATED = 16


class Ledger:
    """Logs each bad record once. Thread-safe; a copy in another process starts empty."""

    def __init__(self, max_rate: float) -> None:
        self._max_rate = max_rate
        self._lock = threading.Lock()
        self._reads = self._bad_reads = 0
        self.bad: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self._max_rate,)

    def enter(self, report: Report) -> None:
        """Counts a step's reads. Raises DataError if the share of bad ones is now too high."""
        with self._lock:
            self._reads += report.reads
            self._bad_reads += len(report.bad)
            for record in report.bad:
                if record.number not in self.bad:
                    self.bad.add(record.number)
                    _logger.warning("Bad %s", describe(record))
            rate = self._bad_reads / max(self._reads, 1)
            if report.bad and len(self.bad) > _ALWAYS_TOLERATED and rate > self._max_rate:
                raise DataError(
                    f"{rate:.1%} of the {self._reads:,} records read were bad, over "
                    f"config.errors.max_rate={self._max_rate}. Mend the data, or raise that. "
                    f"The latest was {describe(report.bad[-1])}"
                )


def describe(record: BadRecord) -> str:
    """Names a bad record and its cause."""
    return f"{record.name}: {record.cause}"
