"""Keeps files that hold conversations from the other users of a machine."""

import logging
import os
import stat
from pathlib import Path

_SHARED = stat.S_IRWXG | stat.S_IRWXO

log = logging.getLogger("checkrein")


def make_private(path: Path) -> None:
    """Take away the access of all but the owner from a regular file, if there is one."""
    if os.name == "nt":  # there a file gets its folder's rights, and has no such mode
        return
    try:
        mode = path.stat().st_mode
        if stat.S_ISREG(mode) and mode & _SHARED:
            path.chmod(stat.S_IMODE(mode) & ~_SHARED)
    except FileNotFoundError:
        pass
    except OSError as error:
        said = "Other users may read %s, and it cannot be made private: %s. Run chmod 600 on it."
        log.warning(said, path, error.strerror)
