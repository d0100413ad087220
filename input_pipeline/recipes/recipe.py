"""What a recipe gives to the pipeline, and how it opens a config's sources."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from input_pipeline.batching.fields import Fields
from input_pipeline.batching.parts import Bounds, Part
from input_pipeline.config.common import Config, SourceConfig
from input_pipeline.sources import layouts
from input_pipeline.sources.custom import Custom, Measures
from input_pipeline.sources.index import Column
from input_pipeline.sources.source import Source
from input_pipeline.storage.files import Files


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe with its data opened. Its batch transforms must accept a batch of no rows."""

    parts: Sequence[Part]
    bounds: Bounds
    record_transforms: Sequence[Any]
    fields: Fields
    batch_transforms: Sequence[Any] = ()
    info: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Opened:
    """A source as its layout reads it, before a recipe decodes it."""

    name: str
    config: SourceConfig
    source: Source

    def part(self, source: Source, frames: Column, tokens: Column) -> Part:
        """Returns this source's part of the mix."""
        return Part(self.name, source, self.config.split, self.config.weight, frames, tokens)


def open_sources(config: Config, measures: Measures) -> list[Opened]:
    """Opens every source, those of weight 0 too. A folder of datasets gives one for each."""
    files, opened = Files(config.cache), []
    for name, own in config.sources.items():
        own = dataclasses.replace(own, split=own.split or config.split)
        if own.source is not None:
            opened.append(Opened(name, own, Custom(name, own, measures, files)))
            continue
        inner = {f"{name}/{key}": value for key, value in layouts.datasets_in(own, files).items()}
        for full_name, dataset in (inner or {name: own}).items():
            opened.append(Opened(full_name, dataset, layouts.open_source(dataset, "", files)))
    return opened
