"""Settings from flags, a config file or keywords, all checked by one set of rules."""

from kvrelay.config.addresses import join_host
from kvrelay.config.files import read_config, write_config
from kvrelay.config.flags import add_all_flags, add_flags, from_file_and_flags, given_flags
from kvrelay.config.rules import (
    check_model_count,
    make_all_settings,
    make_model_settings,
    make_settings,
)
from kvrelay.config.values import API_KEY, API_KEY_VARIABLE, convert, flag, from_environment
from kvrelay.config.vllm_aliases import overlay

__all__ = [
    "API_KEY",
    "API_KEY_VARIABLE",
    "add_all_flags",
    "add_flags",
    "check_model_count",
    "convert",
    "flag",
    "from_environment",
    "from_file_and_flags",
    "given_flags",
    "join_host",
    "make_all_settings",
    "make_model_settings",
    "make_settings",
    "overlay",
    "read_config",
    "write_config",
]
