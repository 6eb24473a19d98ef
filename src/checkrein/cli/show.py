"""The command that shows what happened in a thread."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from checkrein.cli import options as flag
from checkrein.cli.console import note, say, say_json
from checkrein.errors import UsageError

if TYPE_CHECKING:
    from checkrein.state.tasks import TaskInfo


def show(
    thread: flag.Thread,
    storage: flag.Location = None,
    task: Annotated[
        str | None, typer.Option(metavar="N|ID|last", help="Only this task, counted from 1.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page.")] = None,
    jsonl: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write JSON Lines; - for standard output.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Cut nothing from the timeline.")] = False,
    as_json: flag.AsJson = False,
) -> None:
    """Show a thread's trace, redacted: as a timeline, a page or JSON Lines."""
    from checkrein.trace.export import write_private
    from checkrein.trace.page import page
    from checkrein.trace.records import load_trace

    with flag.open_storage(storage) as opened:
        chosen = chosen_tasks(opened.tasks(thread), task)
        traces = [load_trace(opened._database, each.id) for each in chosen]
    if html:
        write_private(html, page(traces, standalone=True))
        note(f"Wrote {html}.")
    if jsonl and str(jsonl) != "-":
        write_private(jsonl, "".join(trace.to_jsonl() for trace in traces))
        note(f"Wrote {jsonl}.")
    if as_json:
        ending = chosen[-1]
        stops = [record.data for record in traces[-1].of("stop")]
        answer = stops[-1].get("answer") if stops and ending.stop else None
        records = [vars(record) for trace in traces for record in trace]
        say_json({"stop": ending.stop, "answer": answer, "records": records})
    elif str(jsonl) == "-":
        typer.echo("".join(trace.to_jsonl() for trace in traces).encode(), nl=False)
    elif not html and not jsonl:
        say(f"\n\n{'-' * 72}\n\n".join(trace.to_text(full=full) for trace in traces))


def chosen_tasks(tasks: "list[TaskInfo]", wanted: str | None) -> "list[TaskInfo]":
    if wanted is None:
        return tasks
    for number, task in enumerate(tasks, 1):
        if wanted in (str(number), task.id) or (wanted == "last" and task is tasks[-1]):
            return [task]
    raise UsageError(
        f"This thread has no task {wanted!r}. Give a number from 1 to {len(tasks)}, "
        "a task's id, or last."
    )
