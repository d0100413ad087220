"""Finds a config file and runs it."""

import os
import pathlib
import sys
import traceback
import types
from typing import Any

from input_pipeline.config import training_yaml
from input_pipeline.config.common import Config
from input_pipeline.errors import ConfigError

_PACKAGE = pathlib.Path(__file__).parents[1]
_MODULE_NAME = "_input_pipeline_config"


def _bundled() -> dict[str, pathlib.Path]:
    # A wheel holds a copy of configs/; a checkout has it beside the package.
    installed = _PACKAGE / "configs"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.py"))}


def load_config(path: str | os.PathLike[str]) -> Any:
    """Returns the config in a file, or the bundled config of a recipe, such as "speech".

    A Python file defines `get_config()`. A YAML file is an OmegaConf training config, and gives a
    `SpeechTextConfig`. Each call gives a new config, which you may change.
    """
    file = pathlib.Path(path).expanduser()
    if not file.is_file():
        bundled = _bundled()
        if str(path) not in bundled:
            raise ConfigError(
                f"{path}: no such config file. Give a file, or one of: {', '.join(bundled)}."
            )
        file = bundled[str(path)]
    if file.suffix.lower() in (".yaml", ".yml"):
        return training_yaml.load(file)
    config = _run(file)
    if not isinstance(config, Config):
        raise ConfigError(
            f"{file}: get_config() returned {type(config).__name__}. "
            "Return a recipe's config, such as ip.SpeechConfig()."
        )
    return config


def _run(file: pathlib.Path) -> object:
    module = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(file)
    # Dataclasses look their module up while they are defined. Afterwards it is unlisted, so that
    # what the file defines is pickled by value and reaches worker processes.
    sys.modules[_MODULE_NAME] = module
    try:
        exec(compile(file.read_bytes(), str(file), "exec"), module.__dict__)
        if not hasattr(module, "get_config"):
            raise ConfigError("it has no get_config(). Define one that returns the config.")
        return module.get_config()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(file)]
        kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
        raise ConfigError(f"{file}{''.join(lines[-1:])}: {kind}{error}") from error
    finally:
        sys.modules.pop(_MODULE_NAME, None)
