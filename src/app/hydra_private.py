"""Every private name of Hydra's that Muster uses. tests/app/test_private.py tries each."""

from argparse import ArgumentParser, Namespace

from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import get_args_parser
from hydra.plugins.config_source import ConfigSource


def allow_lazy_help() -> None:
    """Turns off a check that argparse has since Python 3.14. Hydra's parser does not pass it.

    The check expands each option's help as it is added, and one of Hydra's is not a string.
    """
    ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]


def parse_command_line() -> Namespace:
    """`sys.argv` as `hydra.main` will read it."""
    allow_lazy_help()
    return get_args_parser().parse_args()


def config_source(schema: str, provider: str, path: str) -> ConfigSource:
    """The reader of one entry of `hydra.runtime.config_sources`."""
    return SourcesRegistry.instance().resolve(schema)(provider, f"{schema}://{path}")
