"""From the sources of a mix to its plan, whose grouping is computed once and memory-mapped."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from input_pipeline.config.common import Config
from input_pipeline.errors import DataError
from input_pipeline.plan import buckets
from input_pipeline.plan.limits import Limits
from input_pipeline.plan.steps import Plan
from input_pipeline.sources.index import Column
from input_pipeline.sources.source import Source
from input_pipeline.storage.arrays import Arrays, digest
from input_pipeline.storage.files import Files

_logger = logging.getLogger(__name__)

_GROUPING_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Part:
    """One source of a mix, with the lengths that the plan goes by."""

    name: str
    source: Source
    split: str
    weight: float
    frames: Column
    tokens: Column

    @property
    def fingerprint(self) -> str:
        return digest(self.source.identity, self.frames.digest, self.tokens.digest)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bounds:
    """The lengths of the records that a recipe keeps."""

    max_frames: int
    max_tokens: int
    min_tokens: int = 0


def order_settings(parts: Sequence[Part], bounds: Bounds, config: Config) -> dict[str, Any]:
    """Returns the settings that decide which records go in which bucket, by their names."""
    batch = {
        **dataclasses.asdict(Limits.of(config.batch)),
        "max_shapes": config.batch.max_shapes,
        "token_cost": config.batch.token_cost,
        "frame_edges": _brief(config.batch.frame_edges),
        "token_edges": _brief(config.batch.token_edges),
    }
    return {
        **{f"batch.{name}": value for name, value in batch.items()},
        "max_frames": bounds.max_frames,
        "max_tokens": bounds.max_tokens,
        "weights": _brief([float(_exact(part.weight)) for part in parts]),
    }


def plan_parts(
    parts: Sequence[Part], bounds: Bounds, config: Config
) -> tuple[Plan, list[dict[str, int]]]:
    """Returns the plan, and for each part the count of its filtered records by reason."""
    weights = [_exact(part.weight) for part in parts]

    def build() -> Arrays:
        sources, filtered = [], []
        for part, weight in zip(parts, weights, strict=True):
            keep, reasons = _filter(part, bounds)
            sources.append(buckets.Lengths(part.frames.values, part.tokens.values, keep, weight))
            filtered.append(reasons)
        if not any(source.keep.any() for source in sources):
            causes = [_why_empty(*pair) for pair in zip(parts[:5], filtered, strict=False)]
            raise DataError(f"There are no records to use. {' '.join(causes)}")
        return Arrays(buckets.group(sources, config.batch), {"filtered": filtered})

    data = [part.fingerprint for part in parts]
    key = [_GROUPING_VERSION, data, bounds.min_tokens, order_settings(parts, bounds, config)]
    grouping = Files(config.cache).derive("buckets", key, build)
    filtered = grouping.facts["filtered"]
    for i in np.flatnonzero(grouping["counts"].sum(axis=0) == 0):
        _logger.warning("%s", _why_empty(parts[i], filtered[i]))
    plan = Plan(grouping, weights, config.batch, config.seed, config.shuffle, config.num_epochs)
    return plan, filtered


def _exact(weight: float) -> Fraction:
    # Nine digits are what the user meant, and hide any difference between hosts' arithmetic.
    return Fraction(f"{weight:.9g}")


def _brief(values: Sequence[float]) -> list[float] | str:
    return list(values) if len(values) <= 16 else digest(values)


def _filter(part: Part, bounds: Bounds) -> tuple[Any, dict[str, int]]:
    frames, tokens = part.frames.values, part.tokens.values
    keep = np.ones(len(frames), bool)
    reasons: collections.Counter[str] = collections.Counter()
    for reason, fails in [
        ("empty or unreadable", frames < 1),
        (f"over max_frames={bounds.max_frames}", frames > bounds.max_frames),
        (f"over max_tokens={bounds.max_tokens}", tokens > bounds.max_tokens),
        ("no tokens", tokens < bounds.min_tokens),
    ]:
        reasons[reason] = int(np.count_nonzero(fails & keep))
        keep &= ~fails
    return keep, dict(+reasons)


def _why_empty(part: Part, filtered: dict[str, int]) -> str:
    where, splits = f"Source {part.name} ({part.source.path})", part.source.index.facts["splits"]
    if filtered:
        reasons = ", ".join(f"{count} {reason}" for reason, count in filtered.items())
        return f"{where} has every record filtered out: {reasons}. Check those limits."
    if splits:
        return f'{where} has no split "{part.split}". Set split to one of: {", ".join(splits)}.'
    return f"{where} is empty. Check the path, or write the dataset again."
