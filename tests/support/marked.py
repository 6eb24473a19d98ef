"""A storage in which every feature has been used, with words that show whose they are.

What is Ann's holds `annsword`, and what is her approver's holds `bos-`. Dee stays a customer.
"""

import json
import re
import subprocess
from pathlib import Path

from langchain_core.messages import HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from support.files import image

from checkrein import (
    Agent,
    Later,
    Limit,
    Principal,
    Quota,
    SpendCap,
    ToolContext,
    tool,
    tool_node,
)
from checkrein.runtime.digests import digest
from checkrein.state import alerts, rollup
from checkrein.testing import ScriptedModel, call

KEY, NEW_KEY = "the-first-key-0123456789", "the-second-key-0123456789"
ANN = Principal("annsword@corp.example", "north-tenant", ["annsword-role"])
DEE = Principal("deesword@corp.example", "north-tenant")
BO, CY, DI = (
    Principal(f"{name}@corp.example", "north-tenant", ["finance"])
    for name in ("bos-boss", "cyx-boss", "dix-boss")
)
PHOTO = image(7)
ANNS = ["annsword", PHOTO["base64"][40:80]]
BOS = ["bos-boss", "bos-remark"]
EVERYONES = [*ANNS, *BOS, "deesword", "cyx-boss", "north-tenant", "halt-reason", "wire_money"]


def _reply(messages):
    """A message is `TOOL ARGUMENTS`, or else small talk."""
    last = messages[-1]
    name, _, args = last.text.partition(" ")
    if last.type == "human" and args.startswith("{"):
        return call(name, **json.JSONDecoder().raw_decode(args)[0])
    said = next(each.text for each in reversed(messages) if each.type == "human")
    return f"I heard: {said[:80]}"


def ask(tool, **args):
    return f"{tool} {json.dumps(args)}"


class Bank:
    """`effects` are the writes that have taken effect, each with its idempotency key."""

    def __init__(self, storage):
        self.effects = []
        self.tools = self._tools()
        self.open(storage)

    def open(self, storage):
        clerk = Agent(ScriptedModel(_reply), self.tools, writes="allow")
        self.storage, self.agent = (
            storage,
            Agent(
                ScriptedModel(_reply),
                [*self.tools, clerk.as_tool(name="clerk", description="Hand a job to the clerk.")],
                storage=storage,
                writes="allow",
                principal_limit=Limit(rate=1000, per=3600),
                caps=[SpendCap(tokens=10**8, period=10**9)],
            ),
        )

    def _tools(self):
        quota = Quota("refunds", most=100, of="amount", per="principal")

        @tool(effect="write", quotas=[quota], once_per=["order"])
        def refund(order: str, amount: int, ctx: ToolContext) -> str:
            """Pay an order's price back."""
            self.effects.append((f"refund {order}", ctx.idempotency_key))
            return f"paid {order}"

        @tool(effect="write", approvers=["finance"], quorum=2)
        def wire_money(to: str, ctx: ToolContext) -> str:
            """Send money to an account."""
            self.effects.append((f"wire {to}", ctx.idempotency_key))
            return f"sent to {to}"

        @tool(effect="write", targets=["to"])
        def mail(to: str, ctx: ToolContext) -> str:
            """Send a letter, or lose the answer if it goes to nowhere."""
            self.effects.append((f"mail {to}", ctx.idempotency_key))
            if "nowhere" in to:
                raise ConnectionResetError(to)
            return "mailed"

        @tool(effect="read", sensitive=["passport"], trusted_fields={"address": ["to"]})
        def profile(name: str) -> dict:
            """Read a customer's profile, which is too long to show at once."""
            notes = [f"{name} note {number} " * 20 for number in range(300)]
            return {"passport": f"{name}-P123", "address": f"{name}@home.example", "notes": notes}

        @tool(effect="read", outside=False)
        def quote(order: str) -> Later:
            """Ask the carrier what a return would cost."""
            return Later(f"job for {order}")

        return [refund, wire_money, mail, profile, quote]

    def use_everything(self):
        self.as_customer(ANN, "annsword")
        self.as_customer(DEE, "deesword")
        self.storage.halt("quote", reason="halt-reason")
        database = self.storage._database
        for each in self.alerts():
            alerts.claim(database, each, "address")
            alerts.record(database, each, "address", None)
        rollup.fold(database)
        self.storage.report_violation(self.storage.threads()[-1].id)
        return self

    def alerts(self):
        return alerts.look(self.storage._database).alerts

    def as_customer(self, who, word):
        agent, own = self.agent, {"principal": who, "thread_id": f"{word}-thread"}
        photo = [PHOTO] if who == ANN else []
        first = [{"type": "text", "text": ask("profile", name=word)}, *photo]
        config = {"metadata": {"customer": word}, "configurable": {"visitor": word}}
        agent.run(first, **own, config=config, instructions=f"Be kind to {word}.")
        agent.pin(
            own["thread_id"],
            f"{word} is loyal.",
            quotation=f"{word} note 0",
            source="S1",
            principal=who,
        )
        assert self.redeliver(who, word).stop == "answered"
        agent.run(ask("clerk", task=ask("quote", order=f"{word}-2")), principal=who)
        agent.call("refund", {"order": f"{word}-3", "amount": 10}, principal=who)

        lost = agent.run(ask("mail", to=f"{word}@nowhere.example"), principal=who).actions[0]
        self.storage.settle(lost.id, done=True, result=f"{word} has it", by=BO)
        agent.resume(lost.thread_id, principal=who)

        self._approve_in_the_graph(who, word)
        [waiting] = agent.run(ask("wire_money", to=f"{word}-5"), principal=who).pending
        agent.decide(waiting.id, approve=True, approver=BO, reason="bos-remark one")

        node = tool_node(self.tools, storage=self.storage, writes="allow")
        graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()
        asked = HumanMessage(ask("refund", order=f"{word}-6", amount=10), id=f"{word}-message")
        messages = [asked, ScriptedModel(_reply).invoke([asked])]
        graph.invoke({"messages": messages}, context={"principal": who})

    def _approve_in_the_graph(self, who, word):
        """Bo edits, and two others approve. There is a checkpoint for each node, and so packs."""
        graph, thread = self.agent.graph, {"thread_id": f"{word}-graph"}
        asked = HumanMessage(ask("wire_money", to=f"{word}-4"))
        paused = graph.invoke({"messages": [asked]}, {"configurable": thread}, context=who)
        action = paused["__interrupt__"][0].value["action_requests"][0]["id"]
        edit = {"type": "edit", "edited_action": {"args": {"to": f"{word}-44"}}}
        for approver, decision in [(BO, edit | {"message": "bos-remark two"}), (CY, {}), (DI, {})]:
            decisions = [{"type": "approve", "action_id": action} | decision]
            graph.invoke(
                Command(resume={"decisions": decisions, "approver": approver.id}),
                {"configurable": thread | {"signed_in": approver.id}},
                context={"principal": who, "approver": approver},
            )
        assert self.effects[-1][0] == f"wire {word}-44"
        self.agent.run("Thanks.", principal=who, **thread)

    def redeliver(self, who, word):
        text = ask("refund", order=f"{word}-1", amount=10)
        return self.agent.run(text, principal=who, request_id=f"{word}-request")

    def pending_of(self, who):
        [action] = [each for each in self.storage.pending() if each.principal.id == who.id]
        return action

    def contents(self):
        """Return all that can be read of the storage."""
        storage, threads = self.storage, {}
        for thread in (task.thread_id for task in storage.threads()):
            tasks = storage.tasks(thread)
            states = self.agent.graph.get_state_history({"configurable": {"thread_id": thread}})
            threads[thread] = (
                repr(tasks),  # without the numbers of records, which a copy changes
                [[*storage.trace(task.id)] for task in tasks],
                [(each.values, each.metadata, each.config, each.next) for each in states],
            )
        people = [storage.export(each) for each in (ANN, DEE, BO)]
        lists = storage.actions(), storage.pending(), storage.waiting(), storage.overview()
        return threads, lists, people


def stored_bytes(location):
    """Return the SQLite file with those beside it, or a dump with its binary values decoded."""
    if "://" not in location:
        file = Path(location)
        return b"".join(each.read_bytes() for each in file.parent.glob(f"{file.name}*"))
    dump = subprocess.run(["pg_dump", location], capture_output=True, check=True).stdout
    dump = re.sub(rb"(?m)^\\(un)?restrict .*", b"", dump)  # a random token
    return re.sub(rb"\\\\x([0-9a-f]*)", lambda found: bytes.fromhex(found[1].decode()), dump)


def found_in(location, words):
    stored = stored_bytes(location)
    return [word for word in words if word.encode() in stored]


def guessable_digests(bank):
    """Return stored digests that anyone could work out from a guess of a value."""
    action = next(each for each in bank.storage.actions(tool="refund"))
    return [
        action.fingerprint,
        action.thread_id,
        action.id,
        digest(ANN.key),
        digest("annsword-p123"),
    ]
