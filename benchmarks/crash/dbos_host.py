"""The same task as a DBOS workflow on SQLite, written as DBOS's guides for agents describe.

Only this file imports `dbos`, and it is loaded only for the host of that name. DBOS opens no
socket here. It has no key for Conductor, its telemetry is off, and this version has no admin
server.
"""

import fcntl
import os
import re
import sqlite3
import time
from functools import partial
from itertools import count
from typing import Any

from dbos import DBOS, DBOSConfig, SetWorkflowID, WorkflowHandle
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage

from benchmarks.crash.faults import Boundaries
from benchmarks.crash.hosts import Host
from benchmarks.crash.scenario import ANSWER, TASK

POLL = 0.01  # seconds, in place of DBOS's 1, so that kills fall in the work and not in a wait
QUESTION = "question"  # the event that shows a person which call waits for them
_WRITE = re.compile(r"\s*(?:INSERT INTO|UPDATE|DELETE FROM) (?:main\.)?(\w+)")


class WatchedConnection(sqlite3.Connection):
    """Has a boundary on each side of a commit that changes rows, named after its last table."""

    def __init__(self, boundaries: Boundaries, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._boundaries, self._table, self._changes = boundaries, "", 0
        self.set_trace_callback(self._trace)

    def _trace(self, sql: str) -> None:
        if sql.startswith("BEGIN"):
            self._table, self._changes = "", self.total_changes
        elif write := _WRITE.match(sql):
            self._table = write[1]

    def commit(self) -> None:
        if self.in_transaction and self.total_changes > self._changes:
            self._boundaries.around_store(f"commit to {self._table}", super().commit)
        else:
            super().commit()


class DurableLoop(Host):
    """One workflow for the task, and one step for each call of the model or of the tool.

    The calls of one reply run in turn. A decision reaches the workflow as a message.
    """

    def build(self, storage: str) -> None:
        url = f"sqlite:///{storage}"
        DBOS.migrate(url)  # as with the other hosts, the tables exist before any fault
        connect = partial(WatchedConnection, self.boundaries)
        config: DBOSConfig = {
            "name": "crash",
            "application_version": "1",
            "executor_id": self.claim_executor_id(),
            "system_database_url": url,
            "db_engine_kwargs": {"connect_args": {"factory": connect}},
            "notification_listener_polling_interval_sec": POLL,
            "enable_otlp": False,
            "log_level": "ERROR",  # it warns whenever a recovered task is sent again
        }
        DBOS(config=config)
        self.workflow = self.register_workflow()
        self.handle: WorkflowHandle[str] | None = None
        self.decided: set[str] = set()

    def claim_executor_id(self) -> str:
        """Return the first id that no living process has.

        DBOS asks for an id for each executor, and a launch recovers only the workflows of its own
        id. So one new process succeeds a dead one, and its rivals only send the task again.
        """
        for number in count():
            lock = os.open(f"{self.path}.executor-{number}", os.O_CREAT | os.O_WRONLY, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held until the process ends
                break
            except BlockingIOError:
                os.close(lock)
        return f"executor-{number}"

    def register_workflow(self) -> Any:
        @DBOS.step()
        def call_model(messages: list[BaseMessage]) -> AIMessage:
            return self.model.invoke(messages)

        @DBOS.step()
        def send_notice(order: str, text: str) -> str:
            return self.send(order, f"{DBOS.workflow_id}-{DBOS.step_id}")

        def is_approved(call: ToolCall) -> bool:
            DBOS.set_event(QUESTION, call)
            return DBOS.recv(call["id"], timeout_seconds=3600) == "approve"

        @DBOS.workflow()
        def agent(task: str) -> str:
            messages: list[BaseMessage] = [HumanMessage(task)]
            while (reply := call_model(messages)).tool_calls:
                messages.append(reply)
                for call in reply.tool_calls:
                    may_run = not self.asks or is_approved(call)
                    result = send_notice(**call["args"]) if may_run else "A person rejected it."
                    messages.append(ToolMessage(result, tool_call_id=call["id"]))
            return str(reply.text)

        return agent

    def advance(self) -> bool:
        if not self.handle:
            DBOS.launch()  # this starts the recovery, so it must wait until the fault is armed
            with SetWorkflowID(self.thread):
                self.handle = DBOS.start_workflow(self.workflow, TASK)
        state = self.handle.get_status()
        if state.status not in ("PENDING", "ENQUEUED"):
            return self.handle.get_result() == ANSWER
        if state.status == "ENQUEUED" and state.queue_name:
            DBOS.wake_queue(state.queue_name)  # or else a recovered workflow waits for a second
        if self.asks:
            self.decide()
        time.sleep(POLL)
        return False

    def decide(self) -> None:
        """A new process may send a decision again, and the key makes DBOS drop that one."""
        call = DBOS.get_event(self.thread, QUESTION, timeout_seconds=0)
        if call and call["id"] not in self.decided:
            verdict = self.verdict(call["args"])
            DBOS.send(self.thread, verdict, call["id"], idempotency_key=call["id"])
            self.decided.add(call["id"])
