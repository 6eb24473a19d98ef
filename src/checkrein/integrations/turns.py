"""One request to the model of a `create_agent` graph: paid for, recorded, checked or ended."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from typing import Any, NotRequired

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import ensure_config
from langgraph.types import Command
from typing_extensions import TypedDict

from checkrein.errors import ToolError, UsageError
from checkrein.guard.answers import AnswerCheck, check_answer, question_in
from checkrein.guard.context import CallContext
from checkrein.integrations.guarded_tools import STATE, GuardedTool
from checkrein.integrations.host_node import BY_MIDDLEWARE, HostNode
from checkrein.integrations.sub_agents import already_paid
from checkrein.models.reading.endings import provider_calls
from checkrein.runtime.callbacks import without_streams
from checkrein.runtime.concurrency import run_sync
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import configured, run_of
from checkrein.state import calls, journal, tasks
from checkrein.state.budget import WAITING, Stop, Stopped, Usage, exhausted
from checkrein.state.halts import check_halt
from checkrein.state.history import receipt
from checkrein.state.records import Corrected, Ended, Ending, Replied
from checkrein.state.threads import note_outside
from checkrein.tools.declaration.declare import DeclaredTool, without_gates

Response = ExtendedModelResponse[Any]


class Notes(TypedDict):
    """What the middleware keeps in the agent's state, where no summary can take it away."""

    request: str  # the name of the task
    turn: int  # this agent's replies in it so far
    owner: NotRequired[str]  # a digest of whose thread it is, which outlasts the guard's storage
    visit: NotRequired[str]  # a digest of its input, where a larger graph may enter it again
    reply: NotRequired[str | None]  # the newest one's id, and its step in the task
    step: NotRequired[int]
    reads: NotRequired[str | None]  # a tool of the app's own that it calls, which is not trusted


def turn_key(node: HostNode, notes: Notes) -> str:
    """Return the journal's key for the agent's next reply."""
    whose = digest(node.outer) if node.is_sub_agent else notes.get("visit", "")
    return f"turn:{whose}:{notes['turn']}"


class ModelTurn:
    """One request to the model, with its corrections.

    `begin` and `end` use the database. Each returns the node's response, or None to ask the model.
    """

    def __init__(
        self,
        node: HostNode,
        request: ModelRequest[Any],
        check: AnswerCheck | None,
    ) -> None:
        self._node, self._request = node, request
        self._check = None if node.is_sub_agent else check
        state: Any = request.state
        # A thread that had paused before the middleware was added has no notes.
        said = [each.id for each in state["messages"] if each.type == "human"]
        first = Notes(request=f"{BY_MIDDLEWARE}{said[-1] if said else None}", turn=0)
        self._notes: Notes = state.get(STATE) or first
        self._key = turn_key(node, self._notes)
        self._run = run_of(node.settings)
        guarded, control = node.guard.toolbox.contracts, node.guard.toolbox.control
        tools = [each for each in request.tools if not isinstance(each, dict | GuardedTool)]
        if bare := [each.name for each in tools if each.name in guarded.keys() - control]:
            raise without_gates(bare[0])
        ending = [t.name for t in request.tools if not isinstance(t, dict) and t.return_direct]
        if self._check and ending:
            raise UsageError(
                f"check_answer would never see the result of {ending[0]}, because create_agent "
                "ends at a tool with return_direct. Leave return_direct out."
            )
        self._trusted = {*node.guard.trusted, *guarded} | {
            each.name
            for each in tools
            if isinstance(each, DeclaredTool) and not each.contract.is_outside
        }
        self._corrections: list[BaseMessage] = []

    def begin(self) -> Response | None:
        """Give the reply that was recorded or the stop that is due, or else pay for a request."""
        with self._node.guard.database.transaction():
            self._context = self._enter()
            store, stop = self._context.store, self._context.store.task.stop
            if not store.shared.outside and (source := self._outside()):
                note_outside(store.database, store.thread, source)
            if stop not in (None, Stop.answered, Stop.model_error, *WAITING):
                return self._stop_message(stop, store.task.ending.get("detail"))
            if recorded := self._recorded():
                return recorded
            try:
                check_halt(store.database, store.task.principal)
                store.meter.reserve(Usage(steps=1))
                if store.meter.left("tokens") <= 0:
                    raise exhausted(self._context.budget, "tokens")
            except Stopped as stopped:
                return self._stop(stopped)
            if stop and not self._node.is_sub_agent:
                tasks.reopen(store.database, store.id)
        self._started = time.monotonic()
        return None

    def _enter(self) -> CallContext:
        node, name = self._node, self._notes["request"]
        if task := (node.is_sub_agent and node.callers_task()) or node.find(name):
            return node.join(task)
        said = [each for each in self._request.messages if each.type == "human"]
        opening = said[-1] if said else HumanMessage("(none)")
        return node.open(name, opening, 0, lambda *_: None, redact=node.guard.redactor())

    def _outside(self) -> str | None:
        """Return a tool of the app's own whose result the model is about to read."""
        results = (each for each in self._request.messages if each.type == "tool")
        names = (each.name or "a tool" for each in results if not receipt(each))
        return self._notes.get("reads") or self._first_untrusted(names)

    def _first_untrusted(self, tools: Iterable[str]) -> str | None:
        """Other middleware may hide or add tools, so one that is not known is not trusted."""
        unknown = (name for name in tools if name not in self._trusted)
        return next((name for name in unknown if name not in self._answer_tools), None)

    @cached_property
    def _answer_tools(self) -> list[str]:
        """The tools through which the model gives a structured answer."""
        wanted: Any = self._request.response_format
        return [each.name for each in ToolStrategy(wanted.schema).schema_specs] if wanted else []

    def _recorded(self) -> Response | None:
        """Return the reply that the journal holds for this turn, or None if a new one may be made.

        A second reply could word a write differently, and so look like a new write. Only middleware
        that asks again in the same run, or a rewind of a task that has finished with no action,
        gets a new one.
        """
        store = self._context.store
        if not (stored := journal.find(store.database, store.id, self._key)):
            return None
        step = stored.record.step
        is_free = stored.raw["run"] == self._run or store.task.is_finished
        if is_free and not calls.acted_since(store.database, store.id, step):
            journal.free_key(store.database, store.id, self._key)
            return None
        reply = AIMessage(**stored.raw["message"]["data"])
        return self._response(ModelResponse([reply]), reply, step)

    @contextmanager
    def asking(self) -> Iterator[ModelRequest[Any]]:
        """Give the request, with only the tools that the user may call."""
        toolbox, request, config = self._node.guard.toolbox, self._request, ensure_config()
        barred = toolbox.contracts.keys() - {*toolbox.permitted(self._context.principal)}
        barred -= toolbox.control
        tools = [each for each in request.tools if getattr(each, "name", None) not in barred]
        if self._check:
            config["callbacks"] = without_streams(config.get("callbacks"))
        messages: Any = [*filterfalse(_is_stop, request.messages), *self._corrections]
        with configured(config), already_paid():
            yield request.override(tools=tools, messages=messages)

    def end(self, given: ModelResponse[Any]) -> Response | None:
        """Record a reply. An answer that fails its check is sent back, and never shown."""
        store = self._context.store
        reply = next((each for each in given.result if isinstance(each, AIMessage)), AIMessage(""))
        is_answer = not reply.tool_calls or given.structured_response is not None
        _give_own_ids(reply, self._request.state["messages"])
        try:
            problem = self._problem(reply, given) if is_answer else self._asking_problem(reply)
            stopped = None
        except Stopped as raised:
            problem, stopped = None, raised
        if self._check and not is_answer:
            _remove_text(reply)
        draft = store.draft(entry := self._entry(reply))
        with store.event():
            if rival := not is_answer and self._recorded():
                return rival
            step = journal.last_step(store.database, store.id) + 1
            for source in provider_calls(reply)[:1]:
                note_outside(store.database, store.thread, source)
            theirs = [each for each in reply.tool_calls if self._is_theirs(each["name"])]
            if store.meter.take_calls(len(theirs), entry.used) < len(theirs):
                stopped = exhausted(self._context.budget, "calls")
            stopped = (
                stopped
                or self._repeat(reply)
                or (self._correct(reply, problem) if problem else None)
            )
            key = (
                self._key
                if given.result == [reply] and not (is_answer or stopped or problem)
                else None
            )
            raw = {**(draft.raw or {}), "run": self._run}
            store.append(replace(draft, step=step, key=key, raw=raw), usage=vars(store.meter.usage))
            if problem:
                store.append(store.draft(Corrected(step, problem)))
            if stopped:
                return self._stop(stopped)
            if is_answer and not problem and not self._node.is_sub_agent:
                store.stop(Ended(step, Stop.answered, Ending(answer=reply.text)))
        return None if problem else self._response(given, reply, step)

    def _is_theirs(self, tool: str) -> bool:
        """Return whether a call passes no gate, and so must be counted here."""
        return tool not in self._node.guard.toolbox.contracts and tool not in self._answer_tools

    def _entry(self, reply: AIMessage) -> Replied:
        tokens: Any = reply.usage_metadata or {}
        wanted = [{"tool": each["name"], "args": each["args"]} for each in reply.tool_calls]
        self._context.store.redact.learn(wanted)
        return Replied(
            0,
            purpose="step",
            plan=None,
            seconds=time.monotonic() - self._started,
            retries=(),
            message=reply,
            model=str(reply.response_metadata.get("model_name", "")),
            text=reply.text,
            calls=wanted,
            repairs=(),
            used=Usage(**{name: tokens.get(name, 0) for name in ("input_tokens", "output_tokens")}),
        )

    def _problem(self, reply: AIMessage, given: ModelResponse[Any]) -> str | None:
        answer = reply.text if given.structured_response is None else given.structured_response
        changing = self._node.guard.toolbox.changing
        if reply.invalid_tool_calls and not reply.tool_calls:
            return "The arguments of your call are not one JSON object. Send it again."
        if any(each["name"] in changing for each in reply.tool_calls):
            return "Nothing was run. Make the calls first, and answer once you have their results."
        return self._advice([answer])

    def _asking_problem(self, reply: AIMessage) -> str | None:
        asked = (question_in(each["name"], each["args"]) for each in reply.tool_calls)
        return self._advice(filter(None, asked))

    def _advice(self, shown: Iterable[Any]) -> str | None:
        """Return why the user's check keeps back something that the user would read."""
        try:
            for each in shown:
                if self._check:
                    run_sync(check_answer(self._check, each, self._context))
        except ToolError as error:
            return error.message
        return None

    def _correct(self, reply: AIMessage, problem: str) -> Stopped | None:
        self._corrections += [AIMessage(reply.text or "(an answer)"), HumanMessage(problem)]
        if (times := len(self._corrections) // 2) <= self._context.budget.corrections:
            return None
        return Stopped(Stop.invalid_reply, f"The model gave {times} unusable replies in a row.")

    def _repeat(self, reply: AIMessage) -> Stopped | None:
        """Stop calls of the app's own tools that keep coming while nothing new happens."""
        if not reply.tool_calls or not all(self._is_theirs(c["name"]) for c in reply.tool_calls):
            return None
        seen, stale = set[tuple[str, str]](), list[str]()
        for asked, results in _rounds(self._request.messages)[-self._notes["turn"] :]:
            stale = [*stale, asked] if (asked, results) in seen else [asked]
            seen.add((asked, results))
        times = 1 + stale.count(_asked(reply)) if self._notes["turn"] else 1
        if times <= self._context.budget.repeats:
            return None
        name = reply.tool_calls[0]["name"]
        return Stopped(Stop.repeated_call, f"{name} was requested {times} times to no new effect.")

    def _stop(self, stopped: Stopped) -> Response:
        store = self._context.store
        step = journal.last_step(store.database, store.id)
        store.stop(Ended(step, stopped.stop, Ending(stopped.detail)))
        return self._stop_message(stopped.stop, stopped.detail)

    def _stop_message(self, stop: Stop | None, detail: str | None) -> Response:
        """Return a reply that names the stop. It has no calls, so it ends any agent's loop."""
        said = {"stop": str(stop), "detail": detail}
        message = AIMessage(f"Stopped ({stop}). {detail or ''}".strip(), response_metadata=said)
        return ExtendedModelResponse(ModelResponse([message]))

    def _response(self, given: ModelResponse[Any], reply: AIMessage, step: int) -> Response:
        reads = self._first_untrusted(each["name"] for each in reply.tool_calls)
        notes = self._notes | {"turn": self._notes["turn"] + 1, "reads": reads}
        notes |= {"reply": reply.id, "step": step}
        return ExtendedModelResponse(given, Command(update={STATE: notes}))


def _is_stop(message: BaseMessage) -> bool:
    """Return whether this is our notice of a stop. It goes out of date, so no model gets it."""
    return message.type == "ai" and message.response_metadata.keys() == {"stop", "detail"}


def _give_own_ids(reply: AIMessage, earlier: Sequence[BaseMessage]) -> None:
    """Replace ids that are missing or not unique. LangChain would lose a message or a call."""
    if not reply.id or any(each.id == reply.id for each in earlier):
        reply.id = secrets.token_hex(12)
    taken = {None, ""}
    for place, asked in enumerate(reply.tool_calls):
        if asked["id"] in taken:
            reply.tool_calls[place] = asked | {"id": secrets.token_hex(5)[:9]}
        taken.add(asked["id"])


def _remove_text(reply: AIMessage) -> None:
    """Remove the words beside a reply's calls, since they pass no check."""
    blocks = [] if isinstance(reply.content, str) else reply.content
    reply.content = [b for b in blocks if isinstance(b, dict) and b.get("type") != "text"] or ""


def _asked(reply: AIMessage) -> str:
    return digest([[each["name"], each["args"]] for each in reply.tool_calls])


def _rounds(messages: Sequence[BaseMessage]) -> list[tuple[str, str]]:
    """Return a digest of each of the newest replies' calls, and one of their results."""
    rounds: list[tuple[str, list[Any]]] = []
    for message in messages[-100:]:
        if isinstance(message, AIMessage):
            rounds.append((_asked(message), []))
        elif message.type == "tool" and rounds:
            rounds[-1][1].append(message.content)
    return [(asked, digest(results)) for asked, results in rounds]
