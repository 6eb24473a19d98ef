"""Python for the model, in the Monty interpreter: a process with no files and no network."""

import ast
from typing import Any

from langchain_core.tools import StructuredTool

from checkrein.errors import ToolError, UsageError, missing_extra
from checkrein.tools.declaration.declare import tool, with_contract

MAX_CODE = 50_000
MAX_OUTPUT = 100_000

_START_SECONDS = 5
_DESCRIPTION = (
    "Run a short Python program; returns what it prints and the value of its last line. "
    "Nothing is kept between calls. It has math, json, re and datetime, "
    "but no files, network or third-party packages."
)


def python_sandbox(*, seconds: float = 5, memory_mb: int = 128) -> StructuredTool:
    """Make the tool `run_python`, which runs the model's Python with no files and no network.

    Each call gets a new process with these limits. It needs the `sandbox` extra.

    The code may have 50,000 characters, and its output 100 KB.
    """
    try:
        import pydantic_monty as monty
    except ImportError:
        raise missing_extra("sandbox", "The Python sandbox") from None
    if not (seconds > 0 and memory_mb > 0):
        raise UsageError("The sandbox's seconds and memory_mb must be above 0.")
    limits = monty.ResourceLimits(
        max_feed_duration_secs=seconds, max_total_sleep_secs=seconds, max_memory=memory_mb * 2**20
    )
    exceeded = (
        f"The program was stopped. Its limits are {seconds:g} s, {memory_mb} MB "
        f"and {MAX_OUTPUT:,} bytes of output."
    )

    def run_python(code: str) -> dict[str, Any]:
        program = _program(code)
        printed = monty.CollectString(MAX_OUTPUT)
        try:
            with (
                monty.Monty(min_processes=0, max_processes=1, request_timeout=seconds + 2) as pool,
                pool.checkout(limits=limits) as session,
            ):
                value = session.feed_run(program, print_callback=printed)
        except monty.MontyCrashedError as error:
            raise ToolError("too_large", exceeded) from error
        except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
            cause = error.display("type-msg")[:500]
            if isinstance(error.exception(), TimeoutError | MemoryError):
                # Not `timeout`, which would tell the model that the same program is worth a retry.
                raise ToolError("too_large", f"{exceeded} {cause}") from None
            line = f"Line {frames[-1].line}: " if (frames := error.traceback()) else ""
            before = f"\nPrinted before: {printed.output[-300:]}" if printed.output else ""
            raise ToolError("invalid_arguments", line + cause + before) from None
        if value is not None and len(value) > MAX_OUTPUT:
            raise ToolError("too_large", exceeded)
        return {"output": printed.output, **({} if value is None else {"value": value})}

    timeout = 2 * seconds + _START_SECONDS  # running and sleeping have separate limits
    limited: Any = {"attempts": 1, "timeout": timeout}
    made = tool(run_python, effect="read", outside=False, description=_DESCRIPTION, **limited)
    return with_contract(made, echoes=True)


def _program(code: str) -> str:
    """`code`, with its last expression turned into text inside the sandbox, under its limits."""
    if len(code) > MAX_CODE:
        raise ToolError("too_large", f"The program is over {MAX_CODE:,} characters.")
    if code.lstrip().startswith("```"):
        code = code.strip().partition("\n")[2].removesuffix("```")
    try:
        body = ast.parse(code).body
    except SyntaxError as error:
        message = f"Line {error.lineno}: SyntaxError: {error.msg}"
        raise ToolError("invalid_arguments", message) from None
    except (ValueError, RecursionError, MemoryError):
        raise ToolError("invalid_arguments", "The program cannot be parsed.") from None
    if not body or not isinstance(last := body[-1], ast.Expr):
        return code
    lines = code.encode().splitlines(keepends=True)
    start = sum(map(len, lines[: last.lineno - 1])) + last.col_offset
    before, expression = (part.decode() for part in (code.encode()[:start], code.encode()[start:]))
    return f"{before}_ = {expression}\nNone if _ is None else f'{{_!r}}'[:{MAX_OUTPUT + 1}]"
