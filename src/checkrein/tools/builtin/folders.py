"""Which files of a folder are documents, and why the others are not."""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from checkrein.errors import CheckreinError
from checkrein.runtime.textfiles import MAX_BYTES
from checkrein.tools.builtin.formats import READERS
from checkrein.tools.builtin.passages import Passage, Unread

MAX_FILES = 200_000
IN_PART = "it was read without"

_IGNORED = (".", "~$", "node_modules", "__pycache__", "__MACOSX", "Thumbs.db")
_SAVE_AS = {
    **dict.fromkeys([".rtf", ".odt", ".wps", ".pages", ".docm"], ".docx"),
    **dict.fromkeys([".ods", ".et", ".numbers", ".xlsb"], ".xlsx"),
    **dict.fromkeys([".odp", ".dps", ".pptm", ".ppsx"], ".pptx"),
}


class File(NamedTuple):
    path: str
    stamp: str  # changes whenever the file does


def scan(folder: Path) -> tuple[dict[str, File], dict[str, str]]:
    """Documents and skipped files, both by their name within `folder`."""
    files: dict[str, File] = {}
    skipped: dict[str, str] = {}
    pending = [(str(folder), "")]
    while pending:
        directory, prefix = pending.pop()
        try:
            entries = [e for e in os.scandir(directory) if not e.name.startswith(_IGNORED)]
        except OSError as error:
            if not prefix:
                raise
            skipped[prefix] = _reason(error)
            continue
        for entry in entries:
            name = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
            try:
                if entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, name + "/"))
                else:
                    files[name] = _file(entry, folder)
            except (OSError, ValueError) as error:
                skipped[name] = _reason(error)
        if len(files) + len(skipped) > MAX_FILES:
            raise CheckreinError(f"{folder} has over {MAX_FILES:,} files. Choose a smaller folder.")
    return files, skipped


def read(file: File) -> tuple[list[Passage], str, bool]:
    """Passages, what was skipped and why, and whether that holds until the file changes."""
    path = Path(file.path)
    try:
        found = list(READERS[path.suffix.lower()](path.read_bytes()))
    except (OSError, CheckreinError) as error:
        return [], _reason(error), False
    except Exception as error:  # parsers raise anything on a damaged file
        return [], _reason(error), True
    passages = [part for part in found if isinstance(part, Passage)]
    unread = "; ".join(part.what for part in found if isinstance(part, Unread))
    if passages:
        return passages, unread and f"{IN_PART} {unread}", True
    return [], f"it has no text except in {unread}" if unread else "it is empty", True


def _file(entry: os.DirEntry[str], folder: Path) -> File:
    status = entry.stat()
    if entry.is_symlink() and not Path(entry.path).resolve().is_relative_to(folder):
        raise ValueError("it is a link that leads outside the folder")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if (suffix := Path(entry.name).suffix.lower()) not in READERS:
        advice = f"; save it as {_SAVE_AS[suffix]}" if suffix in _SAVE_AS else ""
        raise ValueError(f"{suffix} files are not read{advice}")
    if status.st_size > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 10**6} MB")
    return File(entry.path, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def _reason(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"it cannot be opened ({error.strerror})"
    if isinstance(error, CheckreinError) or type(error) is ValueError:
        return str(error)
    return f"it is damaged ({type(error).__name__})"
