"""How many rows a batch of a given shape may have."""

import dataclasses
import math
from typing import Self

import numpy as np

from input_pipeline.config.common import BatchConfig
from input_pipeline.errors import ConfigError
from input_pipeline.records import Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits on one global batch, with `replicas` applied. 0 is no limit."""

    frame_budget: int
    size: int
    row_multiple: int
    max_rows: int
    max_cells: int

    @classmethod
    def of(cls, batch: BatchConfig) -> Self:
        size = batch.size * batch.replicas
        return cls(
            frame_budget=batch.frame_budget * batch.replicas,
            size=size,
            row_multiple=size or math.lcm(batch.row_multiple, batch.replicas),
            max_rows=batch.max_rows * batch.replicas,
            max_cells=batch.max_cells * batch.replicas,
        )

    def capacity(self, frames: Array, tokens: Array) -> Array:
        """Returns the most rows for each shape: a multiple of `row_multiple`, perhaps 0."""
        frames, tokens = np.broadcast_arrays(np.maximum(frames, 1), np.maximum(tokens, 1))
        rows = np.full(frames.shape, self.size) if self.size else self.frame_budget // frames
        if self.max_rows:
            rows = np.minimum(rows, self.max_rows)
        if self.max_cells:
            rows = np.minimum(rows, self.max_cells // (frames * tokens))
        return np.asarray(rows - rows % self.row_multiple)


def check_fit(batch: BatchConfig, frames: Array, tokens: Array) -> None:
    """Raises ConfigError unless the fewest rows allowed fit in a batch of each shape."""
    rows = Limits.of(batch).row_multiple
    fewer = "batch.size" if batch.size else "batch.row_multiple"
    longest, largest = int(frames.max()), int((frames * tokens).argmax())
    t, n = int(frames[largest]), int(tokens[largest])
    for name, need, what, lower in [
        ("frame_budget", rows * longest, f" of {longest} frames", f"{fewer} or max_frames"),
        ("max_rows", rows, "", fewer),
        ("max_cells", rows * t * n, f" of {t} frames x {n} tokens", f"{fewer} or max_frames"),
    ]:
        value = getattr(batch, name)
        if 0 < value * batch.replicas < need:
            raise ConfigError(
                f"config.batch.{name}={value} cannot hold {rows} rows{what}. "
                f"Raise it to {-(-need // batch.replicas)}, or lower {lower}."
            )
