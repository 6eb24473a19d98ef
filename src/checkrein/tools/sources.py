"""A source of tools whose list can change while an agent lives, such as an MCP server."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from checkrein.tools.declaration.contract import Contract


class ToolSource(Protocol):
    @property
    def revision(self) -> int:
        """A number that is 0 at first, and grows whenever the list changes."""

    async def refresh(self, *, if_expired: bool) -> None:
        """Read the list again if a change was announced. It waits briefly, and never fails.

        With `if_expired`, also read a list that may have changed without notice.
        """

    def current(self, given: Sequence["Contract"]) -> Sequence["Contract"]:
        """Return what an agent may offer now, if it was `given` these tools of the source."""
