"""Mels for text-to-speech. Copy this file and name your own mel stores or audio corpora."""

import input_pipeline as ip


def get_config() -> ip.SpeechConfig:
    """Returns the defaults, which read the bundled synthetic sample."""
    config = ip.SpeechConfig()
    # config.sources = {
    #     "studio": ip.SourceConfig(path="data/studio", weight=2.5),
    #     "books": ip.SourceConfig(path="data/books"),
    # }
    config.batch.frame_budget = 40_000  # Frames in one global batch, padding included.
    config.batch.max_shapes = 32  # A jitted step compiles at most this many times.
    config.max_frames = 1400  # 14.9 s. Longer records are left out and counted.
    config.max_tokens = 420
    config.prior.enabled = True  # Or compute it in your step with ip.alignment_prior.
    return config
