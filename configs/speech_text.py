"""Mixed corpora of audio and transcripts. Copy this file and name your own."""

import input_pipeline as ip


def get_config() -> ip.SpeechTextConfig:
    """Returns the defaults, which read the bundled synthetic sample."""
    config = ip.SpeechTextConfig()
    # config.sources = {
    #     "books": ip.SourceConfig(path="data/LibriSpeech", split="train-clean-100"),
    #     "voices": ip.SourceConfig(path="data/cv-corpus/en", weight=0.5),
    # }
    config.audio = "waveform"  # Or "log_mel", "tokens" or "paths".
    config.sample_rate = 16_000
    config.batch.frame_budget = 40_000  # Frames of 10 ms in one global batch, padding included.
    config.max_frames = 3000  # Longer records are left out and counted.
    # config.augment.speeds = (0.9, 1.0, 1.1)
    return config
