"""YAML with positions, to typed and checked settings."""

from trainctl.config.dumping import dump_config
from trainctl.config.loading import LoadedConfig, load_config
from trainctl.config.schema import Config

__all__ = ["Config", "LoadedConfig", "dump_config", "load_config"]
