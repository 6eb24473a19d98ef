"""Shows a run as it happens, asks for decisions and answers on a terminal, and reports its end."""

import json
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import typer
from pydantic import BaseModel

from checkrein.cli.advice import Advice
from checkrein.cli.agents import build_agent, check_flags, import_deps
from checkrein.cli.console import note, say
from checkrein.cli.keyboard import prompt
from checkrein.cli.options import TaskFlags, local_user
from checkrein.errors import UsageError
from checkrein.events import CallEvent, Event, ResultEvent, StopEvent, TextEvent
from checkrein.graph.options import Task
from checkrein.redaction import Redactor
from checkrein.result import Result
from checkrein.state.actions import Action, Wait
from checkrein.trace.view import as_text

_LINE = 200
_CHOICES = {
    "yes": ("y", "yes", "是", "同意"),
    "no": ("n", "no", "否", "拒绝"),
    "edit": ("e", "edit", "修改"),
    "later": ("l", "later", "稍后"),
}


class Watcher:
    """Under --json it asks nothing, and keeps standard output empty."""

    def __init__(self, context: typer.Context, flags: TaskFlags, thread: str) -> None:
        self.thread, self._flags, self._principal = thread, flags, flags.principal
        self._agent = agent = build_agent(flags)
        self._advice = Advice(context, agent, thread)
        self._quiet = context.params.get("as_json", False)
        self._interactive = not self._quiet and sys.stdin is not None and sys.stdin.isatty()
        self._redact = Redactor(agent._config.toolbox.sensitive, agent._config.guard.redact)
        self._streamed = ""
        deps_for = import_deps(flags.deps)
        self._deps = deps_for and deps_for(self._principal or agent._config.guard.principal)

    def run(self, task: Task, instructions: str | None) -> Result[Any]:
        return self._follow(
            self._agent.stream(
                task,
                thread_id=self.thread,
                principal=self._principal,
                deps=self._deps,
                instructions=instructions,
            )
        )

    def resume(self, **decided: Any) -> Result[Any]:
        check_flags(self._agent, self.thread, self._flags)
        return self._follow(self._resumed(**decided))

    def _resumed(self, **decided: Any) -> Iterator[Event]:
        return self._agent.stream_resume(
            self.thread, principal=self._principal, deps=self._deps, **decided
        )

    def _follow(self, events: Iterator[Event]) -> Result[Any]:
        try:
            result = self._watch(events)
            while self._interactive and (decided := _ask(result)):
                try:
                    result = self._watch(self._resumed(**decided))
                except UsageError as error:
                    note(str(error), "red")
                    # Someone else may have decided in the meantime.
                    result = self._watch(self._resumed())
        except KeyboardInterrupt:
            note(f"\nInterrupted. Go on with: {self._advice.resume}", "red")
            raise
        self._report(result)
        return result

    def _watch(self, events: Any) -> Result[Any]:
        self._streamed = ""
        with closing(events):
            for event in events:
                if isinstance(event, StopEvent):
                    return event.result
                self._show(event)
        raise AssertionError("a stream ends with its stop")

    def _show(self, event: TextEvent | CallEvent | ResultEvent) -> None:
        if isinstance(event, TextEvent):
            # Streamed text may yet be withdrawn, so a pipe gets only the final answer.
            if event.retract and self._streamed:
                self._end_line()
                note("(That text is taken back.)", "yellow")
            elif sys.stdout.isatty() and not self._quiet:
                say(event.text, end="")
                self._streamed += event.text
            return
        self._end_line()
        if isinstance(event, CallEvent):
            note(f"step {event.step} → {event.tool} {self._brief(event.args)}", "cyan")
        else:
            body = json.loads(event.content)
            shown = body["error"]["message"] if event.error else body.get("data")
            label = f"{event.tool} [{body['source']}] {event.error or ''}".rstrip()
            note(
                f"step {event.step} ← {label} {self._brief(shown)}",
                "yellow" if event.error else None,
            )

    def _end_line(self) -> None:
        if self._streamed:
            say("")
            self._streamed = ""

    def _brief(self, value: Any) -> str:
        self._redact.learn(value)
        text = json.dumps(self._redact(value), ensure_ascii=False)
        return text if len(text) <= _LINE else f"{text[:_LINE]}…"

    def _report(self, result: Result[Any]) -> None:
        answer, shown = result.answer or result.summary, self._streamed.strip()
        self._end_line()
        if answer and not self._quiet and answer.strip() != shown:
            say(answer)
        if result.unverified:
            note("unverified: a tool failed before this answer was given", "yellow")
        for link in result.unknown_links:
            note(f"link with no origin: {self._redact(link)}", "yellow")
        for action in result.actions:
            if action.status == "shadowed":
                note(
                    f"not carried out (shadow): {action.tool} {self._brief(action.args)}", "yellow"
                )
        usage = result.usage
        counts = {"step": usage.steps, "call": usage.calls, "token": usage.tokens}
        spent = ", ".join(f"{n:,} {unit}{'s' * (n != 1)}" for unit, n in counts.items())
        note(f"{result.stop} ({spent}, {usage.seconds:.1f} s) in thread {result.thread_id}")
        if result.detail:
            note(self._redact(result.detail), "red")
        for each in list[Action | Wait]([*result.pending, *result.waiting]):
            _describe(each)
        for line in self._advice.after(result):
            note(line)


def _describe(wait: Action | Wait) -> None:
    """Whole and unredacted: nobody can approve what they cannot see."""
    note(f"{wait.id}  {wait.tool} {json.dumps(wait.args, ensure_ascii=False)}", "magenta")
    if (why := wait.reason if isinstance(wait, Action) else wait.note) is not None:
        note(f"  {as_text(why)}")


def _ask(result: Result[Any]) -> dict[str, Any] | None:
    """The keywords for `resume`, or None when the person leaves everything for later.

    What lasts past a new message is not this person's to give: a second person's decision, or
    the result of a job.
    """
    decided = _decide([action for action in result.pending if not action.approvers])
    return decided or _answer([wait for wait in result.waiting if not wait.is_job])


def _answer(questions: Sequence[Wait]) -> dict[str, Any] | None:
    answers = {}
    for question in questions:
        note(as_text(question.note), "magenta")
        if reply := prompt("Your answer (empty for later): ", ""):
            answers[question.id] = reply
    return {"results": answers} if answers else None


def _decide(pending: Sequence[Action]) -> dict[str, Any] | None:
    decided: dict[str, Any] = {"approve": [], "reject": {}, "edit": {}}
    for action in pending:
        _describe(action)
        reply = _choice()
        if reply == "yes":
            decided["approve"].append(action.id)
        elif reply == "no":
            decided["reject"][action.id] = prompt("Reason: ", "")
        elif reply == "edit":
            decided["edit"][action.id] = _json_or_text(prompt("New arguments, as JSON: ", ""))
    return {**decided, "approver": local_user()} if any(decided.values()) else None


def _choice() -> str:
    while True:
        typed = prompt("Approve? [y]es, [n]o, [e]dit, [l]ater: ", "l")
        word = unicodedata.normalize("NFKC", typed).lower()  # full-width letters count too
        if chosen := next((name for name, words in _CHOICES.items() if word in words), None):
            return chosen


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text  # `resume` refuses it, and says why


def as_json(result: Result[Any]) -> dict[str, Any]:
    def brief(action: Action) -> dict[str, Any]:
        names = ("id", "tool", "args", "status", "reason")
        return {name: getattr(action, name) for name in names}

    output = result.output
    return {
        "stop": result.stop.value,
        "answer": result.answer,
        "output": output.model_dump(mode="json") if isinstance(output, BaseModel) else output,
        "detail": result.detail,
        "summary": result.summary,
        "unverified": result.unverified,
        "sources": [{"id": source.id, "tool": source.tool} for source in result.sources],
        "unknown_links": [*result.unknown_links],
        "pending": [*map(brief, result.pending)],
        "waiting": [
            {name: getattr(wait, name) for name in ("id", "tool", "args", "note")}
            for wait in result.waiting
        ],
        "actions": [*map(brief, result.actions)],
        "usage": vars(result.usage),
        "thread_id": result.thread_id,
        "task_id": result.task_id,
    }
