"""What a person types or pastes."""

import contextlib
import select
import sys

from checkrein.cli.console import note

_PASTE_GAP = 0.02  # seconds; nobody types the next line as quickly as that


def prompt(question: str, at_end: str) -> str:
    """A line from the person, or `at_end` when there are no more."""
    line = _line(question)
    return at_end if line is None else line.strip()


def message(question: str, at_end: str) -> str:
    """As `prompt`, but all the lines of a text that is pasted at the prompt.

    Lines that come through a pipe, or were typed while the agent worked, stay separate messages.
    """
    may_be_pasted = sys.stdin.isatty() and not _has_input(0)
    if (text := _line(question)) is None:
        return at_end
    while may_be_pasted and _has_input(_PASTE_GAP) and (line := _line("")) is not None:
        text += f"\n{line}"
    return text.strip()


def _line(question: str) -> str | None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        note(question, "green", end="")
        return line.removesuffix("\n") if (line := sys.stdin.readline()) else None
    with contextlib.suppress(ImportError):
        import readline  # gives `input` editing, history and lines of any length

        # Most terminals can mark a paste. It then stays in the editor until Enter is pressed.
        readline.parse_and_bind("set enable-bracketed-paste on")
    try:
        return input(question)
    except EOFError:
        note("")
        return None


def _has_input(seconds: float) -> bool:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], seconds)[0])
