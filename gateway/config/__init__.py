"""Settings: their schema, presets, and loading with line numbers."""

from gateway.config.loading import ConfigError, load
from gateway.config.route import Route
from gateway.config.schema import Config

__all__ = ["Config", "ConfigError", "Route", "load"]
