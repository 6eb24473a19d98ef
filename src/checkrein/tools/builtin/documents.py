"""Search over a folder of documents."""

import logging
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langchain_core.embeddings import Embeddings
from langchain_core.tools import StructuredTool

from checkrein.errors import CheckreinError, ToolError, UsageError, missing_extra
from checkrein.redaction import printable, redact_text
from checkrein.tools.builtin.index import Index, IndexReport, ProgressCallback
from checkrein.tools.builtin.passages import Hit
from checkrein.tools.declaration.declare import tool
from checkrein.tools.search.terms import terms

if TYPE_CHECKING:
    from checkrein.tools.builtin.vectors import Vectors

log = logging.getLogger("checkrein")

_WEAKEST = 0.4  # of the best passage's score: a small model is misled by what else it is shown


def document_search(
    folder: str | PathLike[str], *, passages: int = 3, embeddings: str | Embeddings | None = None
) -> StructuredTool:
    """The tool `search_documents`, which gives up to `passages` passages from `folder`.

    The folder is indexed now, and only files that changed since the last time are read. A search
    matches words. With `embeddings` it also matches meanings: give `"local"` for a model that
    is downloaded once, `"local:NAME_OR_FOLDER"`, `"PROVIDER:NAME"` or LangChain's `Embeddings`.

    Another local model must be a ModernBERT with CLS pooling. Processes can share the index, and
    interrupted indexing goes on where it stopped. Edits appear in the next search, or a moment
    later in a folder of over 500 files.
    """
    if passages < 1:
        raise UsageError(f"passages must be at least 1, not {passages}.")
    index = _indexed(folder, None, embeddings)
    if index.report.skipped:
        log.info("%s: %s", index.folder, printable(str(index.report)))

    def search_documents(query: str) -> dict[str, Any]:
        """Search the user's documents by keywords. Returns passages with their source."""
        if not query.strip():
            raise ToolError("invalid_arguments", "query is empty. Give a few keywords.")
        try:
            hits = index.search(query[:2_000])
        except OSError as error:
            raise ToolError("unavailable", "The folder of documents cannot be read.") from error
        except CheckreinError as error:
            raise ToolError("unavailable", str(error)) from error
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


def index_documents(
    folder: str | PathLike[str],
    progress: ProgressCallback | None = None,
    *,
    embeddings: str | Embeddings | None = None,
) -> IndexReport:
    """Bring the index of `folder` up to date. `progress` is given files done and files to do.

    With `embeddings`, as for `document_search`, `progress` then counts passages in the same way.

    The report's `skipped` has a reason for each file that was skipped or read only in part. It
    names scanned pages, large pictures, equations, hidden cells, locked files, links that leave the
    folder, and clause numbers or right-to-left text that may be wrong. Hidden files, hidden text,
    small pictures and `node_modules` are left out without a report.

    A file may have 50 MB, and an Office file may unpack to 100 MB. A folder may hold 200,000 files,
    or 200,000 passages with embeddings.
    """
    return _indexed(folder, progress, embeddings).report


def _indexed(
    folder: str | PathLike[str],
    progress: ProgressCallback | None,
    embeddings: str | Embeddings | None,
) -> Index:
    if not str(folder):
        raise UsageError("The folder of documents is an empty string. Give its path.")
    path = Path(folder).expanduser().resolve()
    # A mistyped folder is reported below, before any model is downloaded.
    index = Index(path, _vectors(embeddings) if embeddings is not None and path.is_dir() else None)
    try:
        index.refresh(progress)
    except FileNotFoundError:
        raise UsageError(f"The folder {folder} does not exist. Check the path.") from None
    except NotADirectoryError:
        raise UsageError(f"{folder} is a file. Give the folder that holds it.") from None
    except OSError as error:
        raise UsageError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    return index


def _vectors(embeddings: str | Embeddings) -> "Vectors":
    try:
        from checkrein.tools.builtin.vectors import Vectors

        if isinstance(embeddings, str) and embeddings.partition(":")[0] == "local":
            from checkrein.tools.builtin.encoder import DEFAULT, load_encoder

            return Vectors(load_encoder(embeddings.partition(":")[2] or DEFAULT))
    except ImportError:
        raise missing_extra("embeddings", "Searching by meaning") from None
    return Vectors(_hosted(embeddings) if isinstance(embeddings, str) else embeddings)


def _hosted(name: str) -> Embeddings:
    from langchain.embeddings import init_embeddings

    # By default OpenAI's client sends token ids, which compatible servers refuse.
    options: dict[str, Any] = (
        {"check_embedding_ctx_length": False} if name.startswith("openai:") else {}
    )
    try:
        return init_embeddings(name, **options)
    except Exception as error:  # an unknown provider, or its missing package or key
        raise UsageError(
            f"The embedding model {name!r} cannot be used. Give local or PROVIDER:NAME, with that "
            f"provider's package and key. {redact_text(str(error))[:300]}"
        ) from error


def _best(hits: list[Hit], limit: int) -> list[dict[str, str]]:
    chosen: dict[tuple[str, str], dict[str, str]] = {}
    for score, file, passage in hits:
        if len(chosen) == limit or score < _WEAKEST * hits[0].score:
            break
        section = {"section": passage.section} if passage.section else {}
        chosen.setdefault(passage, {"source": file, **section, "text": passage.text})
    return list(chosen.values())
