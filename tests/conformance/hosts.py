"""Every way to put tools behind the guard, behind one interface.

To add a host, subclass `Host` (or `InGraph`, if it pauses with an interrupt), name it in `HOSTS`,
and say in `LACKS` what it cannot do.
"""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from conformance.shop import ANN, THREAD, Shop
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command
from support.agents import results

from checkrein import Agent, CheckreinError, Guard, tool_node
from checkrein.testing import ScriptedModel, call

_WAITS = ("awaiting_approval", "awaiting_result", "outcome_unknown", "halted")


class Host:
    """One thread of Ann's. A decision or result that is turned down raises `CheckreinError`.

    Attributes:
        guard: What has `decide`, `withdraw`, `cancel` and `recover`.
        principal, deps: What each run is given.
    """

    def __init__(self, storage):
        self.storage, self.shop, self.deps, self._guard = storage, Shop(), None, None
        self.principal = ANN
        self._words = (f"Request {number}." for number in itertools.count(1))

    def build(self, tools, **options):
        """Return the guard of a new deployment. `options` are those that `Guard` takes."""
        raise NotImplementedError

    def send(self, text):
        """Start a task, and run it until it stops or pauses."""
        raise NotImplementedError

    def answer(self, **decisions):
        """Decide through the host's own pause. The keywords are those of `Agent.resume`."""
        self.resume(**decisions)

    def deliver(self, results):
        self.resume(results=results)

    def go_on(self):
        """Continue with nothing new to say, as after a halt, a settlement or `decide`."""
        self.resume()

    def resume(self, **given):
        self.result = self.guard.resume(THREAD, **self._caller, **given)

    def heard(self):
        """Return the data or error code of each result that the caller of the tools last saw."""
        return _gist(self.shop.model.requests[-1]["messages"])

    def deploy(self, refund=None, **options):
        """Start afresh on the same storage. `refund` has the options of that tool."""
        tools = self.shop.tools(**refund or {})
        self._guard = self.build(tools, **{"writes": "allow", "storage": self.storage} | options)

    def ask(self, *replies):
        """Send a request, to which the model gives these replies and then an answer."""
        self.shop.replies[:] = replies
        self.send(next(self._words))

    def deliver_request(self, name, reply):
        """Send the request that has this id, as a queue does, for a caller that kept no history."""
        self.shop.replies[:] = [reply]
        self.guard.run("Refund it.", thread_id=THREAD, request_id=name, **self._caller)

    def chat(self):
        """Send a message that asks for nothing."""
        self.shop.replies.insert(0, "Soon.")
        self.send("How long?")

    def ask_approval(self, *replies, **refund):
        """Deploy with a refund that needs a supervisor, and return the actions asked about."""
        self.deploy({"approvers": ["supervisor"]} | refund)
        self.ask(*replies)
        return self.storage.pending()

    def recover(self):
        return self.guard.recover(deps=self.deps)

    def keep_up(self):
        """Recover as a server does on its timer."""
        self.guard.recover(deps=self.deps, also=["halted"], continue_graph=self.continue_graph)

    def continue_graph(self, task):
        raise AssertionError("There is no graph of the user's.")

    @contextmanager
    def busy(self):
        """Keep another run at work on the thread."""
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self.ask, call("linger"))
            try:
                assert self.shop.entered.wait(30), running.result(0)
                yield
            finally:
                self.shop.may_leave.set()
            running.result()

    def status(self, action):
        return self.storage.action(action.id).status

    @property
    def guard(self):
        if not self._guard:
            self.deploy()
        return self._guard

    @property
    def held_by(self):
        """The stop of the thread's latest task, if it waits for something."""
        [task] = self.storage.threads()
        return task.stop if task.stop in _WAITS else None

    @property
    def _caller(self):
        return {"principal": self.principal, "deps": self.deps}


def _gist(messages):
    """`create_agent` answers an unknown name itself, in words."""
    told = [each for each in messages if each.type == "tool"]
    if any("is not a valid tool" in each.text for each in told):
        return ["unknown_tool"]
    return [each["error"]["code"] if "error" in each else each["data"] for each in results(told)]


class Run(Host):
    def build(self, tools, **options):
        return Agent(self.shop.model, tools, **options)

    def send(self, text):
        self.guard.run(text, thread_id=THREAD, **self._caller)


class AsyncStream(Run):
    def send(self, text):
        self._read(self.guard.astream(text, thread_id=THREAD, **self._caller))

    def resume(self, **given):
        self._read(self.guard.astream_resume(THREAD, **self._caller, **given))

    def _read(self, stream):
        async def events():
            return [event async for event in stream]

        assert asyncio.run(events())[-1].result.stop


class SubAgent(Run):
    """The shop's model works for another, which hands each request on."""

    def build(self, tools, **options):
        def hand_on(messages):
            last = messages[-1]
            return call("clerk", task=last.text) if last.type == "human" else "Fine."

        clerk = Agent(self.shop.model, tools, writes="allow")
        as_tool = clerk.as_tool(name="clerk", description="Hand a job to the clerk.")
        return Agent(ScriptedModel(hand_on), [as_tool], **options)


class AgentCall(Run):
    def ask(self, asked):
        given = {"thread_id": THREAD, **self._caller}
        self.result = self.guard.call(asked["name"], asked["args"], **given)

    def deliver_request(self, name, asked):
        given = {"thread_id": THREAD, "request_id": name, **self._caller}
        self.guard.call(asked["name"], asked["args"], **given)

    def chat(self):
        self.ask(call("lookup", order="Z"))

    def heard(self):
        assert not self.shop.model.requests
        return _gist(self.result.messages)


class GuardCall(AgentCall):
    def build(self, tools, **options):
        return Guard(tools, **options)


class InGraph(Host):
    """A host that is called as a LangGraph graph, `self.graph`."""

    config = {"configurable": {"thread_id": THREAD}}  # noqa: RUF012

    def __init__(self, storage):
        super().__init__(storage)
        self.saver, self._ids = InMemorySaver(), map(str, itertools.count())

    def send(self, text):
        self.send_all([HumanMessage(text, id=next(self._ids))])

    def send_all(self, messages):
        self._invoke({"messages": messages})

    def deliver_request(self, name, reply):
        self.shop.replies[:] = [reply]
        self.saver.delete_thread(THREAD)
        self._invoke({"messages": [HumanMessage("Refund it.", id=name)]})

    def answer(self, approve=(), reject=None, edit=None, approver=None):
        decisions = [
            *({"type": "approve", "action_id": name} for name in approve),
            *({"type": "reject", "action_id": n, "message": m} for n, m in (reject or {}).items()),
            *(
                {"type": "edit", "action_id": name, "edited_action": {"args": args}}
                for name, args in (edit or {}).items()
            ),
        ]
        named = {"approver": approver} if isinstance(approver, str) else {}
        self._answer_pause({"id": next(self._ids), "decisions": decisions, **named}, approver)

    def go_on(self):
        if self.graph.get_state(self.config).next:
            self._invoke(None)
        else:
            self.after_the_end()

    def continue_graph(self, task):
        assert (task.thread_id, task.principal) == (THREAD, self.principal)
        self._invoke(None if self.graph.get_state(self.config).next else {"messages": []})

    def after_the_end(self):
        """Continue a task whose graph has run to its end."""
        self.recover()

    def _answer_pause(self, value, approver=None):
        for pause in self._invoke(Command(resume=value), approver).get("__interrupt__", ()):
            if "nothing was changed" in (detail := pause.value["detail"] or "").lower():
                raise CheckreinError(detail)

    def _invoke(self, given, approver=None):
        assert self.guard
        return self.graph.invoke(given, self.config, context=self._caller | {"approver": approver})


class BareGraph(InGraph):
    def build(self, tools, **options):
        agent = Agent(self.shop.model, tools, **options)
        self.graph = agent.graph
        return agent

    def after_the_end(self):
        self.resume()

    def continue_graph(self, task):
        self.resume()


class Subgraph(InGraph):
    def build(self, tools, **options):
        agent = Agent(self.shop.model, tools, **options)
        outer = StateGraph(MessagesState).add_node("desk", agent.graph).add_edge(START, "desk")
        self.graph = outer.compile(self.saver)
        return agent


class ToolNode(InGraph):
    def build(self, tools, **options):
        def model(state):
            return {"messages": [self.shop.model.invoke(state["messages"])]}

        node = tool_node(tools, **options)
        graph = StateGraph(MessagesState).add_node("model", model).add_node("tools", node)
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition)
        self.graph = graph.add_edge("tools", "model").compile(self.saver)
        return node.guard

    def continue_graph(self, task):
        if self.graph.get_state(self.config).next:
            self._invoke(None)

    def deliver(self, results):
        if len(self.storage.tasks(THREAD)) == 1:
            self._answer_pause({"results": results})
        else:  # a later message has ended the graph's pause
            super().deliver(results)


class CreateAgent(ToolNode):
    continue_graph = InGraph.continue_graph

    def build(self, tools, **options):
        guard = Guard(tools, **options)
        self.graph = self.create(guard)
        return guard

    def create(self, guard):
        middleware = [guard.middleware()]
        return create_agent(
            self.shop.model, guard.tools, middleware=middleware, checkpointer=self.saver
        )


class AgentAsNode(CreateAgent):
    """The `create_agent` app is a node of a larger graph, so it keeps no state between requests."""

    def create(self, guard):
        agent = create_agent(self.shop.model, guard.tools, middleware=[guard.middleware()])
        outer = StateGraph(MessagesState).add_node("desk", agent).add_edge(START, "desk")
        return outer.compile(self.saver)


class DeepAgent(CreateAgent):
    """The shop's model is that of a named sub-agent, which has no middleware of ours."""

    def create(self, guard):
        from deepagents import create_deep_agent

        def hand_on(messages):
            last = messages[-1]
            if last.type != "human":
                return "Fine."
            return call("task", description=last.text, subagent_type="clerk")

        clerk = {"name": "clerk", "description": "Does a job.", "system_prompt": "Work."}
        clerk |= {"model": self.shop.model, "tools": guard.tools}
        return create_deep_agent(
            ScriptedModel(hand_on),
            subagents=[clerk],
            middleware=[guard.middleware(trusted=["task"])],
            checkpointer=self.saver,
        )


HOSTS = {
    "run": Run,
    "astream": AsyncStream,
    "graph": BareGraph,
    "subgraph": Subgraph,
    "sub_agent": SubAgent,
    "tool_node": ToolNode,
    "create_agent": CreateAgent,
    "agent_as_node": AgentAsNode,
    "deep_agent": DeepAgent,
    "agent_call": AgentCall,
    "guard_call": GuardCall,
}
_CALLS, _IN_USERS_GRAPH = (
    ("agent_call", "guard_call"),
    ("subgraph", "tool_node", "create_agent", "agent_as_node", "deep_agent"),
)
_NODES = ("subgraph", "agent_as_node")

#: What a scene may need, and why some hosts do not have it. Every other scene runs on all of them.
LACKS = {
    "a model": dict.fromkeys(_CALLS, "A task is one call, and no user writes in between."),
    "a lease": dict.fromkeys(
        _IN_USERS_GRAPH, "Several agents may share the user's graph's thread."
    ),
    "a graph of the user's": dict.fromkeys(
        ("run", "astream", "sub_agent", *_CALLS), "`recover` goes on with its tasks by itself."
    ),
    "its own loop": dict.fromkeys(
        _IN_USERS_GRAPH, "Only the user's graph can give its model another turn."
    ),
    "one conversation": {
        "sub_agent": "Each request gets a new sub-agent, which has not seen the earlier ones.",
        "deep_agent": "Each request gets a new sub-agent, which has not seen the earlier ones.",
        "tool_node": "The messages are the user's, and the node cannot rewrite an old result.",
    },
    "sight of earlier writes": dict.fromkeys(
        ("sub_agent", "deep_agent"), "No model sees what an earlier sub-agent has done."
    ),
    "an end to its loop": {"tool_node": "Its model gets an error, and answers."},
    "its own order of messages": dict.fromkeys(
        _NODES, "The outer graph adds new messages at the end."
    ),
    "a lasting pause": dict.fromkeys(
        _NODES, "LangGraph drops a paused subgraph's messages at new input."
    ),
}


# Each is another host, entered in another way or nested. So `make test` leaves it to `.ci/run`.
_VARIANTS = ("astream", "subgraph", "sub_agent", "agent_call", "agent_as_node", "deep_agent")


def able_hosts(*features):
    return [
        pytest.param(name, marks=[pytest.mark.slow] * (name in _VARIANTS))
        for name in HOSTS
        if not any(name in LACKS[each] for each in features)
    ]


def needs(*features):
    """Run a scene only on the hosts that have these features."""
    return pytest.mark.parametrize("host", able_hosts(*features), indirect=True)
