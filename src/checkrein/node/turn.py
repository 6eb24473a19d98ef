"""A `tool_node`'s work on one reply. LangGraph runs it from the top after every pause or retry,
so what has been judged and decided is kept in the storage."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import interrupt

from checkrein.errors import ToolError, UsageError
from checkrein.node.reply import Reply
from checkrein.runs.interrupts import answering
from checkrein.runs.opening import record_start
from checkrein.runs.run import Run
from checkrein.runs.runtime import injecting
from checkrein.runtime.concurrency import KeyedLock, on_thread
from checkrein.runtime.digests import digest
from checkrein.state import gauges
from checkrein.state.attachments import with_bodies
from checkrein.state.budget import WAITING
from checkrein.state.history import attached
from checkrein.state.records import Ending
from checkrein.state.tasks import open_waits
from checkrein.state.waits import Wait
from checkrein.tools import approval
from checkrein.tools.executor import Finished, first_stop
from checkrein.tools.scope import Outcome
from checkrein.tools.values import LARGEST_RESULT
from checkrein.tools.verdicts import Verdict, dump, load_verdict
from checkrein.tools.waits import deliver

_BRANCHES = KeyedLock()  # those of one task spend its calls, and write, one at a time


class _Whole:
    """The executor's `Conversation`. The graph's own model has no `read_result`, so no paging."""

    limit = 2 * LARGEST_RESULT

    def page(self, tool: str) -> int:
        return self.limit

    def control(self, tool: str, values: dict[str, Any]) -> Outcome:
        raise ToolError("unknown_tool")

    def advise(self, tool: str, outcome: Outcome) -> None:
        pass


class Turn:
    _run: Run
    _verdicts: list[Verdict]
    _heard: list[str]  # the answers that have been acted on; LangGraph gives them all again

    def __init__(self, reply: Reply, state: Any, config: RunnableConfig) -> None:
        self._state, self._config = state, config
        self._reply, self._caller = reply, reply.caller

    async def results(self) -> list[ToolMessage]:
        self._task = await self._caller.storing(self._reply.open)
        async with _BRANCHES.turn((self._task["id"], "judge")):
            await self._judge()
        asked, detail, config = count(), None, ensure_config()
        while True:
            self._verdicts = await self._run.approvals.expire(self._verdicts)
            if not approval.pending(self._verdicts) and not _waits(
                finished := await self._execute()
            ):
                answers = self._reply.answers(self._task, (each.message for each in finished))
                return [await self._with_files(each) for each in answers]
            waits = await self._pause()
            var_child_runnable_config.set(config)
            while True:
                answer = interrupt(_question(waits, detail))
                if (mark := digest([next(asked), answer])) not in self._heard:
                    break
            detail = await self._hear(answer, mark, waits)

    async def _with_files(self, result: ToolMessage) -> ToolMessage:
        """The graph's own model gets the message as it stands, so the files must be in it."""
        store = self._run.store
        if not (files := [each.dump() for each in attached(result) if each.kind != "other"]):
            return result
        blocks = await store.run(with_bodies, store.database, store.thread, files)
        text = {"type": "text", "text": result.content}
        return result.model_copy(update={"content": [text, *blocks]})

    async def _judge(self) -> None:
        reply, caller, task = self._reply, self._caller, self._task
        run = self._run = await caller.enter(task)
        state: Any = {"messages": reply.messages, "task": task}
        await run.store.run(record_start, state, task, reply.request, caller, run.store)
        self._name = f"judged:{reply.mark(task)}"
        if not (stored := await run.store.run(gauges.read, run.store.database, self._name)):
            offered = run.executor.toolbox.permitted(caller.principal)
            history = caller.history(reply.messages)
            history.task.calls = await run.store.run(reply.count, task)
            verdicts = await run.executor.judge(reply.calls, task["step"], offered, history)
            for each in verdicts:
                if "hint" in each.notes:  # the gates' own says that the task would end
                    each.notes["hint"] = "You have asked this before. Do not ask again."
            mine = {"verdicts": [*map(dump, verdicts)], "heard": []}
            stored = await self._change(lambda first, _: (first or mine, first or mine))
        self._verdicts, self._heard = [*map(load_verdict, stored["verdicts"])], stored["heard"]

    async def _change(self, decide: Any) -> Any:
        store = self._run.store
        return await store.run(gauges.change, store.database, self._name, decide, store.thread)

    async def _execute(self) -> list[Finished]:
        if self._heard:  # a tool's own `interrupt()` must not get the answers that were ours
            config, fresh = ensure_config(), await on_thread(answering, ())
            var_child_runnable_config.set(
                {**config, "configurable": config["configurable"] | fresh}
            )
        await self._run.store.reopen()
        executor = injecting(self._run.executor, lambda: self._state, self._config)
        executor = replace(executor, sign=partial(self._reply.sign, self._task))
        writes = any(map(executor.may_write, self._verdicts))
        async with _BRANCHES.turn((self._task["id"], "write")) if writes else nullcontext():
            finished = await executor.run(self._verdicts, self._task["step"], _Whole())
        await self._caller.storing(self._caller.count_time)
        if stopped := first_stop(finished):
            await self._run.store.stop(self._task["step"], stopped.stop, Ending(stopped.detail))
        return finished

    async def _pause(self) -> list[Wait]:
        store = self._run.store
        if approval.pending(self._verdicts):
            await self._run.approvals.restore(self._verdicts, None)
        tickets = {verdict.ticket(store.id) for verdict in self._verdicts}
        waits = await store.run(open_waits, store.database, store.thread, store.id)
        return [wait for wait in waits if wait.ticket in tickets]

    async def _hear(self, answer: Any, mark: str, waits: Sequence[Wait]) -> str | None:
        """Why the answer was refused, if it was."""
        problem = None
        try:
            if isinstance(answer, Mapping) and isinstance(answer.get("results"), Mapping):
                await self._deliver(answer["results"], waits)
            elif all(wait.kind == "result" for wait in waits):
                raise UsageError('Nothing was changed. Send {"results": {"<id>": <the result>}}.')
            else:
                self._verdicts = await self._run.approvals.take(
                    self._verdicts, answer, self._task["step"]
                )
        except UsageError as error:
            problem = str(error)
        self._heard.append(mark)
        now = {"verdicts": [*map(dump, self._verdicts)], "heard": self._heard}
        await self._change(lambda *_: (now, None))
        self._caller.run = None  # so that the next execution reads what this one has recorded
        self._run = await self._caller.enter(self._task)
        return problem

    async def _deliver(self, results: Mapping[str, Any], waits: Sequence[Wait]) -> None:
        store, known = self._run.store, {w.id: w for w in waits if w.kind == "result"}
        if strange := results.keys() - known.keys():
            raise UsageError(f"No call waits for a result under the id {min(strange)[:64]!r}.")
        for name, result in results.items():
            await store.run(
                deliver, store.database, known[name], result, self._run.executor.toolbox
            )


def _waits(finished: Sequence[Finished]) -> bool:
    return any(each.stopped and each.stopped.stop in WAITING for each in finished)


def _question(waits: Sequence[Wait], detail: str | None) -> dict[str, Any]:
    listed = [(w.kind, {"id": w.id, "tool": w.tool, "args": w.args}, w.note) for w in waits]
    actions = [{**call, "reason": note} for kind, call, note in listed if kind == "approval"]
    waiting = [{**call, "note": note} for kind, call, note in listed if kind == "result"]
    return approval.question(actions, detail) | ({"waiting": waiting} if waiting else {})
