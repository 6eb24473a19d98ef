"""The attachments that come with a task, checked before anything is stored."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from checkrein.errors import UsageError
from checkrein.models.fallbacks import FallbackChain
from checkrein.runtime.media import (
    MAX_COUNT,
    MAX_TOTAL,
    Bodies,
    filename_of,
    is_media,
    read_block,
)
from checkrein.state.history import attached, is_request


def detach_uploads(
    messages: Sequence[BaseMessage], lineup: FallbackChain, *, links: bool = False
) -> tuple[list[BaseMessage], Bodies]:
    """Check the files of the messages. Return the messages with references, and the bodies.

    The last message is the task. With `links`, a block that holds only a URL or a provider's id is
    left as it is.
    """
    bodies = Bodies()
    stored = [
        message.model_copy(update={"content": [_stored(b, bodies, links) for b in message.content]})
        if isinstance(message.content, list) and message.type != "ai"
        else message
        for message in messages
    ]
    files = attached(stored[-1])
    if len(files) > MAX_COUNT or sum(each.size for each in files) > MAX_TOTAL:
        raise UsageError(
            f"A task takes at most {MAX_COUNT} attachments and {MAX_TOTAL // 10**6} MB in all. "
            f"This one has {len(files)}, with {sum(each.size for each in files):,} bytes."
        )
    lineup.check_reads([each for each in files if each.id in bodies])  # replay asks no model
    return stored, bodies


def check_input(messages: Sequence[BaseMessage], lineup: FallbackChain) -> None:
    """Check the newest request's files. They stay in it, where chat clients look for them."""
    if requests := [*filter(is_request, messages)]:
        detach_uploads(requests[-1:], lineup, links=True)


def _stored(block: Any, bodies: Bodies, links: bool) -> Any:
    if not is_media(block):
        return block
    name = filename_of(block) or "an attachment"
    try:
        found = read_block(block, bodies)
    except ValueError as error:
        raise UsageError(f"Cannot take {name}: {error}.") from None
    if not found and not links:
        raise UsageError(
            f"Cannot take {name}: it holds no data, and a link is never fetched. Write "
            '{"type": "image", "base64": "...", "mime_type": "image/png"}.'
        )
    return found.dump() if found else block
