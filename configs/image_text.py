"""Pictures and captions, such as CC12M. Copy this file and name your own dataset."""

import input_pipeline as ip


def get_config() -> ip.ImageTextConfig:
    """Returns the defaults, which read the bundled synthetic sample."""
    config = ip.ImageTextConfig()
    # config.sources = {"cc12m": ip.SourceConfig(path="hf://datasets/pixparse/cc12m-wds")}
    config.batch.size = 256  # Rows in one global batch.
    config.image_size = 224
    config.crop = "squash"  # Or "center" or "random".
    config.max_tokens = 512  # Longer captions are cut and counted.
    config.max_samples = 0  # Keeps only the first records. 0 keeps all.
    return config
