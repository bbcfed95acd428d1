"""`mine/` in the working folder holds the user's own modules and config groups."""

import os
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

MINE = Path("mine")
PROVIDER = "user"


class OwnFolders(SearchPathPlugin):
    """Puts the user's folders on the config path, after Muster's own conf/."""

    folders: tuple[Path, ...] = ()  # Hydra builds a plugin with no arguments.

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # The user's other Hydra programs in this process are left alone.
        if any(place.path == "pkg://muster.conf" for place in search_path.get_path()):
            for folder in self.folders:
                search_path.append(PROVIDER, f"file://{folder}")


def use_own_folders(config_dir: str | None = None) -> tuple[Path, ...]:
    """Has Hydra look in the folder of --config-dir, and then in mine/. Returns those that exist."""
    named = [Path(config_dir), MINE] if config_dir else [MINE]
    existing = [Path(os.path.abspath(folder)) for folder in named if folder.is_dir()]
    OwnFolders.folders = tuple(dict.fromkeys(existing))
    Plugins.instance().register(OwnFolders)
    return OwnFolders.folders
