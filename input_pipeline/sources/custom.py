"""A user's own Grain source, given an index."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from input_pipeline import progress
from input_pipeline.config.common import SourceConfig
from input_pipeline.errors import ConfigError
from input_pipeline.records import Record
from input_pipeline.sources.index import Index, Kind, build_index
from input_pipeline.sources.source import Indexed, Source
from input_pipeline.storage.arrays import digest
from input_pipeline.storage.files import Files

_logger = logging.getLogger(__name__)

Measures = Mapping[str, Callable[[Record], float]]
"""The numbers that a recipe's plan needs of each record, and how to take them from one."""

_LABELS = {"text": Kind.TEXT, "lang": Kind.NAME, "spk": Kind.NAME}


class Unindexed(Source):
    """The source's records as they are, for a plan that needs only their number."""

    def __init__(self, name: str, config: SourceConfig, files: Files) -> None:
        super().__init__(f"config.sources.{name}", files)
        self._source = config.source
        if not (hasattr(self._source, "__len__") and hasattr(self._source, "__getitem__")):
            raise ConfigError(f"{self.path}.source needs __len__ and __getitem__, as in Grain.")
        self._size = len(self._source)

    def __len__(self) -> int:
        return self._size

    def read(self, row: int) -> Record:
        return dict(self._source[row])

    @property
    def identity(self) -> str:
        return digest(self._size)

    def describe(self, row: int) -> dict[str, Any]:
        return {"id": str(row), "path": self.path}


class Custom(Indexed):
    """The source's records, with `id`, `text`, `lang` and `spk` as the index has them."""

    def __init__(self, name: str, config: SourceConfig, measures: Measures, files: Files) -> None:
        checked = Unindexed(name, config, files)
        self._source, where, size = config.source, checked.path, len(checked)
        kinds = {"id": Kind.TEXT, **_LABELS, **dict.fromkeys(measures, Kind.FLOAT)}
        for column, values in config.index.items():
            if column not in kinds:
                raise ConfigError(f"{where}.index has {column!r}. Use any of: {', '.join(kinds)}.")
            if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
                raise ConfigError(f"{where}.index[{column!r}] must be a list, a value a record.")
            if len(values) != size:
                raise ConfigError(
                    f"{where}.index[{column!r}] has {len(values)} values for {size} records."
                )
        arrays = build_index(kinds, _rows(where, config, measures))
        super().__init__(where, Index(arrays), files)

    def read(self, row: int) -> Record:
        labels = {name: self.index.cells[name][row] for name in ("id", *_LABELS)}
        return {**self._source[row], **labels}


def _rows(where: str, config: SourceConfig, measures: Measures) -> Iterator[tuple[Any, ...]]:
    source, size = config.source, len(config.source)
    # As lists, because a column of a filtered table would be indexed by its old row numbers.
    known = {name: list(column) for name, column in config.index.items()}
    known.update({name: [v] * size for name in ("lang", "spk") if (v := getattr(config, name))})
    first = source[0] if size else {}
    if not isinstance(first, Mapping):
        raise ConfigError(f"{where}: record 0 is a {type(first).__name__}. Map records to dicts.")
    missing = [name for name in (*measures, *(_LABELS.keys() & first)) if name not in known]
    if missing:
        _logger.info("%s.index lacks %s, so every record is read once now.", where, sorted(missing))
        missing += {"id"} & first.keys() - known.keys()  # Ids alone are not worth that pass.
    for row in progress.track(range(size), f"Indexing {where}", size):
        record = source[row] if missing else {}
        values = {"id": row, "text": "", "lang": "und", "spk": "unknown"}
        values.update({name: column[row] for name, column in known.items()})
        try:
            values.update({n: measures[n](record) if n in measures else record[n] for n in missing})
            labels = [values[name] for name in ("id", *_LABELS)]
            texts = [v.decode() if isinstance(v, bytes) else str(v) for v in labels]
            lengths = [_length(name, values[name]) for name in measures]
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{where}: this recipe cannot use record {row} ({error!r}). "
                "See docs/recipes.md for the keys that it needs."
            ) from error
        yield "", *texts, *lengths


def _length(name: str, value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is {value}")
    return float(value)
