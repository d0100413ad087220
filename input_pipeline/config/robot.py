"""The settings of the `robot` recipe."""

import dataclasses
import enum

from input_pipeline.config.common import BatchConfig, Config, SourceConfig, sample
from input_pipeline.config.section import within
from input_pipeline.errors import ConfigError

DEFAULT_WRIST_CAMERA = "wrist_cam"


class Normalization(enum.StrEnum):
    """How actions and state are scaled, given `norm_stats`."""

    MEAN_STD = "mean_std"
    QUANTILES = "quantiles"


@dataclasses.dataclass(kw_only=True, slots=True)
class RobotConfig(Config):
    """Demonstrations. `cameras` and `state` map the keys of `observation` to columns."""

    sources: dict[str, SourceConfig] = dataclasses.field(default_factory=lambda: sample("robot"))
    batch: BatchConfig = dataclasses.field(default_factory=lambda: BatchConfig(size=256))
    cameras: dict[str, str] = dataclasses.field(
        default_factory=lambda: {"image": "external_cam", "wrist_image": DEFAULT_WRIST_CAMERA}
    )
    state: dict[str, str] = dataclasses.field(
        default_factory=lambda: {"arm_jp": "arm_joint_pos", "gripper_jp": "gripper_pos"}
    )
    action_column: str = "action_chunk"
    action_chunk_size: int = within(16, 1, 2**16)
    prompt_column: str = "prompt"
    default_prompt: str = ""
    max_tokens: int = within(256, 1, 2**16)
    image_size: tuple[int, ...] = within((), 1, 2**14)
    norm_stats: str = ""
    normalization: Normalization = Normalization.MEAN_STD

    def check(self, where: str) -> None:
        Config.check(self, where)
        if len(self.image_size) not in (0, 2):
            raise ConfigError(f"{where}.image_size={self.image_size} must be (height, width).")
        for name in self.cameras.keys() & self.state.keys():
            raise ConfigError(f"{where}.cameras and {where}.state both have {name!r}. Rename one.")
