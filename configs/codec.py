"""Codec embeddings and text. Copy this file and name your own manifests."""

import input_pipeline as ip


def get_config() -> ip.CodecConfig:
    """Returns the defaults, which read the bundled synthetic sample."""
    config = ip.CodecConfig()
    # config.sources = {"train": ip.SourceConfig(path="data/manifest.json")}
    config.batch.size = 64  # Rows in one global batch.
    config.max_frames = 900  # 12 s of EnCodec. Longer records are left out and counted.
    return config
