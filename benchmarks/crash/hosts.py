"""The programs under test. Each `advance` does what its host would do next, from storage alone."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain.tools import tool as their_tool
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command

from benchmarks.crash.faults import Boundaries
from benchmarks.crash.scenario import REJECTED, TASK, Job, delegate
from checkrein import (
    Action,
    Agent,
    Budget,
    CheckreinError,
    Guard,
    Stop,
    Storage,
    ThreadBusy,
    ToolContext,
    tool,
    tool_node,
)
from checkrein.state.tasks import TaskInfo
from checkrein.testing import ScriptedModel

PURPOSE = "Send the customer of an order a notice. Use it once for each order that has shipped."
WARNING = "This may repeat it."  # in a question about a write that may have been made already


class StillRunning(Exception):
    """An operator found no effect, and checkrein would not let them say that there will be none."""


def _model(job: Job) -> Any:
    if not job.model_url:
        return ScriptedModel(job.scenario.reply, keep_requests=False)
    return ChatOpenAI(model="scripted", base_url=job.model_url, api_key="none")


class Host:
    def __init__(self, job: Job) -> None:
        self.scenario, self.world, self.thread = job.scenario, job.world, job.thread
        self.config: RunnableConfig = {"configurable": {"thread_id": job.thread}}
        self.boundaries, self.model = Boundaries(job.storage, self.moved), _model(job)
        self.asks = job.scenario.shape == "approval"
        named = {} if job.scenario.host.endswith("no-id") else {"id": "request"}
        self.request = {"messages": [{"role": "user", "content": TASK, **named}]}
        self.durability: Any = "sync" if job.scenario.host.endswith("sync") else None
        self.path, self.connections = job.storage, ExitStack()
        self.build(job.storage)

    def build(self, storage: str) -> None:
        raise NotImplementedError

    def advance(self) -> bool:
        """Whether the task is answered."""
        raise NotImplementedError

    def send(self, order: str, key: str) -> str:
        honour = self.scenario.kind == "honours_key"
        return str(self.boundaries.around("effect", self.world.ask, "send", order, key, honour))

    def moved(self, status: str, action: str) -> None:
        if status in ("pending", "approved", "rejected"):
            self.world.ask("note", f"stored {status} {action}")

    def verdict(self, args: dict[str, Any], *, resent: bool = False) -> str:
        if not resent:
            self.world.ask("note", f"asked {args['order']}")
        if args["order"] == REJECTED:
            return "reject"
        self.world.ask("note", f"approved {args['order']}")
        return "approve"


class Facade(Host):
    """`resume`, or `run` if nothing was stored."""

    def build(self, storage: str) -> None:
        def send_notice(order: str, text: str, ctx: ToolContext) -> str:
            return self.send(order, ctx.idempotency_key)

        options: dict[str, Any] = {
            "plain": {},
            "reconcile": {"reconcile": lambda key: self.world.ask("find", key)},
            "honours_key": {"honours_key": True},
        }[self.scenario.kind]
        declared = tool(send_notice, effect="write", description=PURPOSE, **options)
        self.storage = Storage(storage)
        self.boundaries.watch_database(self.storage._database)
        self.assemble(declared, "ask" if self.asks else "allow")

    def assemble(self, send: Any, writes: Any) -> None:
        # The name keeps `recover` from the tasks of other trials in the same database.
        self.agent: Agent[Any] = Agent(
            self.model, [send], writes=writes, storage=self.storage, name=self.thread
        )

    def go_on(self) -> Any:
        try:
            return self.agent.resume(self.thread)
        except CheckreinError as error:
            if "There is no thread" not in str(error):
                raise
        return self.agent.run(TASK, thread_id=self.thread, request_id="r")

    def advance(self) -> bool:
        result = self.go_on()
        if verdicts := {action.id: self.verdict(action.args) for action in result.pending}:
            result = self.agent.resume(
                self.thread,
                approve=[action for action in verdicts if verdicts[action] == "approve"],
                reject=[action for action in verdicts if verdicts[action] == "reject"],
            )
        return self.ended(result.stop)

    def ended(self, stop: str) -> bool:
        if stop == Stop.outcome_unknown:
            self.settle_all()
        elif stop not in (Stop.answered, Stop.awaiting_approval):
            raise RuntimeError(f"The task stopped with {stop}.")
        return stop == Stop.answered

    def settle_all(self) -> None:
        """An operator looks each action up, and says what is so."""
        for action in self.storage.unsettled():
            if action.thread_id == self.thread:
                self.settle(action.id)

    def settle(self, action: str) -> None:
        self.world.ask("note", "operator")
        found = self.world.ask("find", action)
        try:
            self.storage.settle(action, done=bool(found), result=found)
        except ThreadBusy as error:
            raise StillRunning(error) from None


class RepeatedJob(Facade):
    """A queue that delivers the same request until it is answered."""

    def go_on(self) -> Any:
        return self.agent.run(TASK, thread_id=self.thread, request_id="r")


class Inbox(Facade):
    """`decide` on what is in the inbox, and `recover`. It never resumes or sends anything again."""

    def assemble(self, send: Any, writes: Any) -> None:
        super().assemble(send, writes)
        self.worker: Agent[Any] | Guard = self.agent

    def tasks(self) -> list[TaskInfo]:
        try:
            return self.storage.tasks(self.thread)
        except CheckreinError as error:
            if "There is no thread" not in str(error):
                raise
        return []

    def work(self) -> None:
        self.worker.recover()
        if not self.tasks():
            self.agent.run(TASK, thread_id=self.thread, request_id="r")

    def advance(self) -> bool:
        self.work()
        for action in self.storage.pending():
            if action.thread_id == self.thread:
                self.worker.decide(action.id, approve=self.verdict(action.args) == "approve")
        if not (answered := all([*map(self.has_ended, self.tasks())])):
            time.sleep(0.01)
        return answered

    def has_ended(self, task: TaskInfo) -> bool:
        return task.stop is not None and self.ended(task.stop)


class Calls(Inbox):
    """`Guard.call` for each order, delivered until all have ended. Its agent only replays."""

    def assemble(self, send: Any, writes: Any) -> None:
        super().assemble(send, writes)
        self.worker = Guard([send], writes=writes, storage=self.storage, name=self.thread)

    def call(self, orders: str) -> None:
        for order in orders:
            args = {"order": order, "text": f"订单 {order} 已发货"}
            self.worker.call("send_notice", args, thread_id=self.thread, request_id=order)

    def work(self) -> None:
        self.call(self.scenario.orders)

    def has_ended(self, task: TaskInfo) -> bool:
        is_rejected = task.stop == Stop.refused and task.ending["detail"].startswith("rejected")
        return is_rejected or super().has_ended(task)


class RecoveredCalls(Calls):
    """The same, but a call that has been stored is left to `recover`."""

    def work(self) -> None:
        self.worker.recover()
        self.call(self.scenario.orders[len(self.tasks()) :])


class SubAgent(Facade):
    """`run` and `resume` on a parent, whose sub-agent makes the writes."""

    def assemble(self, send: Any, writes: Any) -> None:
        clerk = Agent(self.model, [send], writes=writes).as_tool(name="clerk", description=PURPOSE)
        model = ScriptedModel(delegate, keep_requests=False)
        self.agent = Agent(model, [clerk], writes="allow", storage=self.storage)


class NoLedger(Facade):
    """The control. A temporary table hides the ledger, so it is forgotten with each process."""

    def build(self, storage: str) -> None:
        super().build(storage)
        with self.storage._database.connection() as connection:  # type: ignore[attr-defined]
            query = "SELECT sql FROM sqlite_master WHERE name = 'rein_calls'"
            [(table,)] = connection.execute(query)
            connection.execute(table.replace("CREATE TABLE", "CREATE TEMP TABLE"))


class BareGraph(Facade):
    """`agent.graph.invoke`.

    LangGraph's state shows an interrupt until its node has ended, even if it has been answered.
    So a new process invokes the graph to learn what it asks, or else sends its decisions again.
    """

    has_asked = False  # the last invocation ended in an interrupt

    def assemble(self, send: Any, writes: Any) -> None:
        super().assemble(send, writes)
        self.graph: Any = self.agent.graph

    def advance(self) -> bool:
        graph = self.graph
        state = graph.get_state(self.config)
        given: Any = None
        resent, self.has_asked = not self.has_asked, False
        if state.interrupts and state.next and not (resent and self.scenario.kind == "reconcile"):
            asked = state.interrupts[0].value["action_requests"]
            decisions = [self.decision(self.storage.action(each["id"]), resent) for each in asked]
            given = Command(resume={"decisions": decisions})
        elif not state.tasks:
            given = {"messages": []} if state.values.get("messages") else self.request
        stop = self.stop_of(graph.invoke(given, self.config, durability=self.durability))
        self.has_asked = stop == Stop.awaiting_approval
        return self.ended(stop)

    def decision(self, action: Action, resent: bool = False) -> dict[str, Any]:
        """The person looks at the world only if the question warns of a repeat."""
        shown = {"action_id": action.id, "revision": action.revision}
        if WARNING in (action.reason or ""):
            self.world.ask("note", f"warned {action.id}")
            self.settle_all()
            if self.world.ask("has_sent", order := action.args["order"]):
                return shown | {"type": "reject", "message": f"We have sent {order} already."}
            resent = True  # the question has been counted
        return shown | {"type": self.verdict(action.args, resent=resent)}

    def stop_of(self, output: dict[str, Any]) -> str:
        return Stop.awaiting_approval if "__interrupt__" in output else output["stop"]


class Outer(MessagesState):
    stop: str


class Subgraph(BareGraph):
    """The agent as the one node of a larger graph."""

    def assemble(self, send: Any, writes: Any) -> None:
        super().assemble(send, writes)
        outer = StateGraph(Outer).add_node("agent", self.agent.server_graph)
        self.graph = outer.add_edge(START, "agent").compile(self.agent.graph.checkpointer)


class OwnGraph(BareGraph):
    """A guard in somebody else's graph. In the end, `recover` runs and the inbox is emptied."""

    guard: Guard

    def advance(self) -> bool:
        if not super().advance():
            return False
        self.guard.recover()
        inbox = [action for action in self.storage.pending() if action.thread_id == self.thread]
        for action in inbox:
            approve = self.decision(action)["type"] == "approve"
            self.guard.decide(action.id, approve=approve, revision=action.revision)
        return not inbox


class ToolNode(OwnGraph):
    """Somebody's own loop around `tool_node`. It ends at an unknown outcome, for an operator."""

    def assemble(self, send: Any, writes: Any) -> None:
        def model(state: MessagesState) -> dict[str, Any]:
            return {"messages": [self.model.invoke(state["messages"])]}

        def after_tools(state: MessagesState) -> str:
            results = takewhile(lambda message: message.type == "tool", state["messages"][::-1])
            return END if any("outcome_unknown" in each.text for each in results) else "model"

        graph = StateGraph(MessagesState).add_node(model).add_edge(START, "model")
        budget = Budget(repeats=10)  # the model asks again after each unknown outcome
        node = tool_node([send], writes=writes, storage=self.storage, budget=budget)
        self.guard = node.guard
        graph.add_node("tools", node)
        graph.add_conditional_edges("model", tools_condition)
        graph.add_conditional_edges("tools", after_tools)
        self.graph = graph.compile(self.storage._database.saver)

    def stop_of(self, output: dict[str, Any]) -> str:
        answered = output["messages"][-1].type == "ai"
        return super().stop_of(
            {"stop": Stop.answered if answered else Stop.outcome_unknown} | output
        )


class LangChainApp(Host):
    """What LangChain's agent has with the guard and without it: LangGraph's own checkpointer."""

    def checkpointer(self) -> Any:
        saver: Any
        if address := self.scenario.postgres:
            from langgraph.checkpoint.postgres import PostgresSaver

            saver = self.connections.enter_context(PostgresSaver.from_conn_string(address))
        else:
            saver = SqliteSaver(sqlite3.connect(f"{self.path}.app", 30, check_same_thread=False))
            saver.setup()
            self.boundaries.idle.append(lambda: saver.lock)
        self.boundaries.watch_saver(saver)
        return saver


class Guarded(LangChainApp, OwnGraph):
    """`create_agent` with the two lines."""

    def assemble(self, send: Any, writes: Any) -> None:
        guard = self.guard = Guard([send], writes=writes, storage=self.storage, name=self.thread)
        self.graph = self.create(
            tools=guard.tools, middleware=[guard.middleware()], checkpointer=self.checkpointer()
        )

    def create(self, **parts: Any) -> Any:
        return create_agent(self.model, **parts)

    def stop_of(self, output: dict[str, Any]) -> str:
        stop = output["messages"][-1].response_metadata.get("stop", Stop.answered)
        return super().stop_of({"stop": stop} | output)


class DeepAgent(Guarded):
    """Its default sub-agent makes the writes. That gets the guard's tools, and no middleware."""

    def create(self, **parts: Any) -> Any:
        from deepagents import create_deep_agent

        model = ScriptedModel(self.scenario.reply_at_any_depth, keep_requests=False)
        return create_deep_agent(model, **parts)


class CreateAgent(LangChainApp):
    """`create_agent` with no guard. Its idempotency key is the best that it has: the call's id."""

    def build(self, storage: str) -> None:
        @their_tool(description=PURPOSE)
        def send_notice(order: str, text: str, runtime: ToolRuntime) -> str:
            return self.send(order, str(runtime.tool_call_id))

        asking = [HumanInTheLoopMiddleware({"send_notice": True})] if self.asks else []
        self.graph = create_agent(
            self.model, [send_notice], middleware=asking, checkpointer=self.checkpointer()
        )

    def advance(self) -> bool:
        state = self.graph.get_state(self.config)
        given: Any = None if state.tasks or state.values.get("messages") else self.request
        if state.interrupts:
            asked = state.interrupts[0].value["action_requests"]
            given = Command(
                resume={"decisions": [{"type": self.verdict(a["args"])} for a in asked]}
            )
        output = self.graph.invoke(given, self.config, durability=self.durability)
        return "__interrupt__" not in output


def _dbos(job: Job) -> Host:
    from benchmarks.crash.dbos_host import DurableLoop

    return DurableLoop(job)


HOSTS: dict[str, Callable[[Job], Host]] = {
    "facade": Facade,
    "job": RepeatedJob,
    "decide": Inbox,
    "guard": Calls,
    "guard-recover": RecoveredCalls,
    "forked": Facade,
    "graph": BareGraph,
    "graph-no-id": BareGraph,
    "subgraph": Subgraph,
    "subgraph-no-id": Subgraph,
    "sub-agent": SubAgent,
    "tool-node": ToolNode,
    "tool-node-sync": ToolNode,
    "guarded": Guarded,
    "guarded-sync": Guarded,
    "deepagents": DeepAgent,
    "no-ledger": NoLedger,
    "create_agent": CreateAgent,
    "create_agent-sync": CreateAgent,
    "dbos": _dbos,
}
