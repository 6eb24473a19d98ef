"""Runs today's graph on a scratch storage, with a recording in place of the model and the tools."""

import secrets
import threading
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import HumanMessage, messages_from_dict

from checkrein.evals.playback import inferring
from checkrein.evals.playback.backend import PastTheEnd, RecordedBackend
from checkrein.evals.playback.moving import (
    AS_RECORDED,
    THREAD,
    make_move,
    row_of,
)
from checkrein.evals.playback.reading import load_played
from checkrein.evals.playback.recording import Decision, Leg, Task
from checkrein.graph.config import AgentConfig
from checkrein.graph.options import NewMessage
from checkrein.graph.runner import GraphRunner
from checkrein.guard import action_commands, direct
from checkrein.guard.context import stored_task
from checkrein.guard.decisions import Decisions, read_decisions
from checkrein.guard.origins import USER
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.guard.waiting import deliver, match_results
from checkrein.runtime.concurrency import run_sync
from checkrein.state import calls, journal, moves, tasks
from checkrein.state.budget import Stop
from checkrein.state.calls import UNDO
from checkrein.state.history import GIVEN
from checkrein.state.journal import Record
from checkrein.state.origins import OriginIndex
from checkrein.state.principal import Principal
from checkrein.state.records import CANCELLED
from checkrein.state.store import end_task
from checkrein.state.threads import check_owner, note_outside
from checkrein.storage import Storage


class Player:
    """Plays a thread's legs in order, in its own copy of the agent's settings."""

    def __init__(self, today: AgentConfig, scratch: Storage, deps: Any) -> None:
        self._deps, self.database = deps, scratch._database
        self._backend = RecordedBackend(today, scratch)
        self._tasks: dict[int, str] = {}  # the scratch task for each recorded one
        self._old: set[str] = set()  # those whose recording has no moves
        self._breaks: list[int] = []  # the journal's number for the end of each leg
        own, outermost = today.check_answer, today.guard.check_question
        check = self._backend.informed(own)
        config = today.with_guard(
            check_question=check if outermost == own else self._backend.informed(outermost),
            budget=replace(today.guard.budget, seconds=1e9),
            open_database=lambda: self.database,
            caps=self._backend.caps,
            backend=self._backend,
            on_pending=(),
            is_temporary=False,
            listener=self._heard,  # these records must not pass for real work in logs and spans
        )
        config = replace(
            config,
            backend=self._backend,
            instructions=today.fixed_instructions,
            check_answer=check,
            loaded=threading.Event(),
        )
        config.loaded.set()
        self._graph = GraphRunner(config)

    def play(self, number: int, task: Task, leg: Leg) -> Task:
        """Play one leg of the thread's task `number`, and return that task as it has now run.

        Raises `UsageError` if today's code refuses the request or a person's decision.
        """
        self._leg = leg
        self._awaited: Counter[str] | None = Counter(
            ["model"] * len(leg.turns)
            + ["feedback" for turn in leg.turns if turn.corrected]
            + ["approval"] * len(leg.decisions)
            + [call.source for call in leg.calls]
        )
        budget = task.budget and replace(task.budget, seconds=1e9)
        request = RunRequest(Principal(**vars(task.principal)), THREAD, self._deps, budget=budget)
        self._handle, self._task = RunHandle(), self._tasks.get(number)
        self._backend.load(
            task, leg, self._handle, [t for n, t in self._tasks.items() if n != number]
        )
        with suppress(PastTheEnd):
            if not self._task:
                run_sync(self._open(task, request))
            elif leg.has_run:
                run_sync(self._go_on(self._task, request))
        self._awaited, config = None, self._graph.runner.config
        played = self._task or tasks.of_thread(self.database, THREAD)[-1].id
        self._tasks[number] = played
        self._old |= {played} if task.is_old else set()
        self._backend.take_back_lent()
        for move in leg.moves:
            make_move(config, played, move)
        if leg.then and not (now := stored_task(config, played)).is_finished:
            if leg.then == "cancelled":
                end_task(self.database, now, Stop.cancelled, CANCELLED, self._heard)
            else:
                tasks.reopen(self.database, played)
        found = load_played(self.database, stored_task(config, played), self._breaks)
        self._breaks.append(journal.read(self.database, played)[-1].number)
        return found

    def _heard(self, record: Record) -> None:
        """End the run once it has stored all that the leg holds, if it would go on from there."""
        if record.kind == "call":
            self._backend.note_results(record.step)
        is_earlier_tasks = record.kind == "stop" and record.data["stop"] == Stop.superseded
        if self._awaited is None or record.kind == "resume" or is_earlier_tasks:
            return
        if record.kind == "stop" and any(r.is_owed for r in calls.open_in(self.database, THREAD)):
            raise PastTheEnd  # the calls that are owed have legs of their own
        self._awaited[record.data["source"] if record.kind == "call" else record.kind] -= 1
        if self._leg.is_cut and not +self._awaited and not self._backend.begun:
            raise PastTheEnd

    def _open(self, task: Task, request: RunRequest) -> Coroutine[Any, Any, object]:
        inferring.before_task(self.database, task, self._old)
        if task.outside:
            check_owner(self.database, THREAD, request.principal, create=True)
            note_outside(self.database, THREAD, task.outside)
        self._recall_origins(task)
        name = secrets.token_hex(12)
        if task.call:
            name = UNDO + name if "calls" in task.call else name
            return self._graph.runner.call(request, self._handle, task.call, name)
        if task.history or task.is_afresh:  # the host keeps the conversation, and sends all of it
            self._graph.catch_up(THREAD, None)
            self.database.saver.delete_thread(THREAD)
        blocks: Any = [task.request, *(each.dump() for each in task.attachments)]
        given: Any = {GIVEN: {}} if task.tool else {}
        message = HumanMessage(
            blocks if task.attachments else task.request, id=name, additional_kwargs=given
        )
        history = messages_from_dict(task.history)
        last = history.pop().model_copy(update={"id": name}) if task.is_in_history else message
        new = NewMessage(last, history, task.choice, task.instructions)
        return self._graph.start(request, self._handle, new)

    def _recall_origins(self, task: Task) -> None:
        """Restore the origins that other agents had seen, since each agent is replayed alone."""
        index = OriginIndex(self.database, THREAD)
        for each in (o for leg in task.legs for call in leg.calls for o in call.origins):
            if each["origin"] == USER and (task.tool or task.lane):
                index.add_words("user", each["value"], [each["value"]])
            elif each["origin"] not in (None, USER) and (task.tool or task.children or task.lane):
                index.add_fields([(each["value"], each["argument"], str(each["origin"]))])

    def _go_on(self, task: str, request: RunRequest) -> Coroutine[Any, Any, object]:
        """Resume a task."""
        results = inferring.before_leg(self.database, task, self._leg) if task in self._old else {}
        called = {call.tool for call in self._leg.calls} if self._leg.detached else set()
        for row in calls.open_in(self.database, THREAD):
            if row.task == task and row.via and row.via[0][0] in called:
                moves.move(self.database, row, "withdrawn", AS_RECORDED)  # its sub-agent went on
        if self._leg.calls and (step := self._leg.calls[0].step) < min(
            [turn.step for turn in self._backend.turns], default=step + 1
        ):
            self._backend.recall_writes(task, step)  # the reply came in an earlier leg
        return self._continue(task, request, results)

    async def _continue(self, task: str, request: RunRequest, results: dict[str, Any]) -> None:
        """Store the leg's decisions and run its calls, each only as far as the recorded run did."""
        runner, handle, leg = self._graph.runner, self._handle, self._leg
        *earlier, (given, asker) = self._decisions(task, request) or [(None, request)]
        for votes, voter in earlier:
            assert votes
            await action_commands.store_decisions(
                runner, votes, voter, handle, detached=leg.detached
            )
        if given and leg.detached:
            await action_commands.store_decisions(runner, given, asker, handle)
        if leg.detached:
            rows = calls.of_thread(self.database, THREAD)
            deliver(self.database, match_results(rows, results, runner.config.toolbox)[0])
            if leg.calls or self._backend.begun:
                await runner.run_owed(request, handle, task=task)
                await self._run_overtaken(task, request)
        elif results:
            await runner.deliver(request, handle, results)
        elif given:
            await runner.resume_with(asker, handle, given)
        else:
            await runner.resume_task(task, request, handle)

    async def _run_overtaken(self, task: str, request: RunRequest) -> None:
        """Give their results to the calls that were owed when their run began, and are no more."""
        runner, awaited = self._graph.runner, +(self._awaited or Counter())
        found = filter(None, (row_of(runner.config, task, source) for source in awaited))
        if rows := [row for row in found if row.status != "pending"]:
            [context] = (await runner.contexts(request, self._handle, rows)).values()
            await direct.run_owed_reply(context, rows, dict)

    def _decisions(
        self, task: str, request: RunRequest
    ) -> list[tuple[Decisions | None, RunRequest]]:
        """Return the leg's decisions in rounds, each with someone who may make it.

        An action has several if it needed more than one person.
        """
        who, rounds = request.principal, list[list[Decision]]()
        stops = [stored.record.data for stored in journal.of_kind(self.database, task, "stop")]
        asked: Any = next((stop["pending"] for stop in reversed(stops) if "pending" in stop), [])
        pending = [action["id"] for action in asked if "delegated" not in action]
        actions: dict[str | int, str] = dict(enumerate(pending))
        for source in filter(None, (made.source for made in self._leg.decisions)):
            if row := row_of(self._graph.runner.config, task, source):
                actions[source] = row.id
        for each in (made for made in self._leg.decisions if made.subject in actions):
            if not rounds or any(old.subject == each.subject for old in rounds[-1]):
                rounds.append([])
            rounds[-1].append(each)

        def given(made: list[Decision]) -> tuple[Decisions | None, RunRequest]:
            decisions = [
                {
                    "type": each.type,
                    "action_id": actions[each.subject],
                    "message": each.message,
                    "edited_action": None if each.args is None else {"args": each.args},
                }
                for each in made
            ]
            other = Principal(secrets.token_hex(8), who.tenant, [r for d in made for r in d.roles])
            approver = who if any(each.withdrawn for each in made) else other
            return read_decisions({"decisions": decisions}), replace(request, approver=approver)

        return [*map(given, rounds)]
