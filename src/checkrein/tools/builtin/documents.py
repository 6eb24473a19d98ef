"""Search over a folder of documents."""

import logging
from os import PathLike
from pathlib import Path
from typing import Any

from langchain_core.tools import StructuredTool

from checkrein.errors import ToolError, UsageError
from checkrein.redaction import printable
from checkrein.tools.builtin.index import Hit, Index, IndexReport, Progress
from checkrein.tools.declaration.declare import tool
from checkrein.tools.search.terms import terms

log = logging.getLogger("checkrein")

_WEAKEST = 0.4  # of the best passage's score: a small model is misled by what else it is shown


def document_search(folder: str | PathLike[str], *, passages: int = 3) -> StructuredTool:
    """The tool `search_documents`, which gives up to `passages` passages from `folder`.

    The folder is indexed now; only files that changed since the last time are read.
    """
    if passages < 1:
        raise UsageError(f"passages must be at least 1, not {passages}.")
    index = _indexed(folder, None)
    if index.report.skipped:
        log.info("%s: %s", index.folder, printable(str(index.report)))

    def search_documents(query: str) -> dict[str, Any]:
        """Search the user's documents by keywords. Returns passages with their source."""
        if not query.strip():
            raise ToolError("invalid_arguments", "query is empty. Give a few keywords.")
        try:
            hits = index.search(query)
        except OSError as error:
            raise ToolError("unavailable", "The folder of documents cannot be read.") from error
        result: dict[str, Any] = {"passages": _best(hits, passages)}
        wanted = set(terms(query))
        skipped = sorted(index.report.skipped.items(), key=lambda s: wanted.isdisjoint(terms(s[0])))
        # The answer may be in a file that could not be read, and the user should hear so.
        if missed := [s for s in skipped[:3] if not hits or not wanted.isdisjoint(terms(s[0]))]:
            result["skipped"] = dict(missed)
        if not hits:
            result["note"] = "Nothing matches. Try other words, in the documents' language."
        return result

    return tool(search_documents, effect="read", outside=True)


def index_documents(folder: str | PathLike[str], progress: Progress | None = None) -> IndexReport:
    """Bring the index of `folder` up to date. `progress` is given files done and files to do."""
    return _indexed(folder, progress).report


def _indexed(folder: str | PathLike[str], progress: Progress | None) -> Index:
    if not str(folder):
        raise UsageError("The folder of documents is an empty string. Give its path.")
    index = Index(Path(folder).expanduser().resolve())
    try:
        index.refresh(progress)
    except FileNotFoundError:
        raise UsageError(f"The folder {folder} does not exist. Check the path.") from None
    except NotADirectoryError:
        raise UsageError(f"{folder} is a file. Give the folder that holds it.") from None
    except OSError as error:
        raise UsageError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    return index


def _best(hits: list[Hit], limit: int) -> list[dict[str, str]]:
    chosen: dict[tuple[str, str], dict[str, str]] = {}
    for score, file, passage in hits:
        if len(chosen) == limit or score < _WEAKEST * hits[0].score:
            break
        section = {"section": passage.section} if passage.section else {}
        chosen.setdefault(passage, {"source": file, **section, "text": passage.text})
    return list(chosen.values())
