"""Grain data sources and their indexes, with one file for each layout on disk."""

import os

from input_pipeline.config.common import CacheConfig, SourceConfig
from input_pipeline.sources.audio import AudioCorpus
from input_pipeline.sources.layouts import open_source
from input_pipeline.sources.source import Source
from input_pipeline.storage.files import Files

__all__ = ["read_audio", "read_mels"]

_Path = str | os.PathLike[str]


def read_mels(path: _Path, *, split: str = "train", cache: CacheConfig | None = None) -> Source:
    """Opens a mel store as a Grain source of `id`, `mel`, `text`, `lang` and `spk`."""
    return open_source(SourceConfig(path=os.fspath(path), format="mels"), split, Files(cache))


def read_audio(
    path: _Path,
    *,
    sample_rate: int,
    split: str = "train",
    format: str = "auto",
    cache: CacheConfig | None = None,
) -> Source:
    """Opens a corpus as a Grain source of `id`, `waveform`, `audio_path`, `text`, `lang`, `spk`."""
    config = SourceConfig(path=os.fspath(path), format=format)
    return AudioCorpus(open_source(config, split, Files(cache)), sample_rate)
