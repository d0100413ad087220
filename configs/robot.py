"""Robot demonstrations in MDS shards. Copy this file and name your own dataset and columns."""

import input_pipeline as ip


def get_config() -> ip.RobotConfig:
    """Returns the defaults, which read the bundled synthetic sample."""
    config = ip.RobotConfig()
    # config.sources = {"demos": ip.SourceConfig(path="s3://bucket/demos")}
    config.batch.size = 256  # Rows in one global batch.
    config.action_column = "action_chunk"
    config.action_chunk_size = 16
    config.cameras = {"image": "external_cam", "wrist_image": "wrist_cam"}
    config.state = {"arm_jp": "arm_joint_pos", "gripper_jp": "gripper_pos"}
    config.cache.limit = "100gb"  # For shards that are downloaded or unpacked.
    # config.norm_stats = "norm_stats.json"  # The stats command writes it.
    return config
