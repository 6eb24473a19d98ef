"""Fills a storage with a thread in each state that a later release must take up."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from dataclasses import replace

from langgraph.checkpoint.sqlite import SqliteSaver
from released.desk import BOSS, CAP, HOST_INPUT, PHOTO, Desk, Office
from support.endpoint import Endpoint, calls

from checkrein import Budget, Storage

REASONING = "客户在等通知。"
INSTRUCTIONS = "Call the customer 李先生."


def fill(location, host):
    """Returns, by thread, the ids of the actions that are in neither the inbox nor the ledger.

    `host` is the SQLite file for the checkpoints of the graph that has a `tool_node`.
    """
    with Storage(location) as storage:
        _finished(storage)
        _waiting(storage)
        _approvals(storage)
        closed = _closed(storage)
        _results(storage)
        _other_entries(storage, host)
        _settings(storage)
    with Storage(location) as storage:  # reading a long thread afresh makes its packs
        Office(storage, "long").run("Thanks")
    for thread, (kind, request) in KILLS.items():
        child = multiprocessing.get_context("spawn").Process(
            target=_die, args=(kind, location, thread, request)
        )
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL, thread
    return closed


def _finished(storage):
    Desk(storage, "answered").run("orders 北店")
    Desk(storage, "typed").run("stock", request_id="job-1")
    Desk(storage, "outside").run("mail")
    desk = Desk(storage, "evicted")
    assert desk.run("reports").context[-1]["spans"]
    desk.agent.pin("evicted", "2021 was a good year.", quotation="In 2021 sales rose", source="S1")


def _waiting(storage):
    Desk(storage, "paused").run("send 已退款")
    Desk(storage, "defaulted").run("pay")

    desk = Desk(storage, "partly-decided")
    first, second, _ = desk.run("send three").pending
    desk.resume(edit={first.id: {"text": "丁"}}, reject={second.id: "Not now."}, approver="韩梅梅")

    desk = Desk(storage, "unknown")
    desk.resume(approve=[desk.run("send lost").pending[0].id], approver="韩梅梅")

    storage.halt("refund", reason="An audit.")
    Desk(storage, "halted").run("refund")

    reply = calls(("send", {"text": "已退款"}))
    reply.message["reasoning_content"] = REASONING
    with Endpoint(reply) as endpoint:
        Desk(storage, "reasoning", model=endpoint.model()).run("send 已退款")


def _approvals(storage):
    Office(storage, "second-person").run("credit")

    office = Office(storage, "second-person-chatted")
    office.run("credit")
    office.run("Thanks")

    office = Office(storage, "approved-late")
    [action] = office.run("credit").pending
    office.run("Thanks")
    office.resume(approve=[action.id], approver=BOSS)


def _closed(storage):
    office = Office(storage, "rejected")
    [rejected] = office.run("credit").pending
    office.resume(reject={rejected.id: "Too late."}, approver=BOSS)

    office = Office(storage, "withdrawn")
    [withdrawn] = office.run("notify").pending
    office.run("Thanks")

    office = Office(storage, "approved-in-halt")
    [approved] = office.run("credit").pending
    storage.halt("credit")
    assert office.resume(approve=[approved.id], approver=BOSS).stop == "halted"
    storage.unhalt("credit")
    return {action.thread_id: action.id for action in (rejected, withdrawn, approved)}


def _results(storage):
    Office(storage, "later-write").run("export")
    Office(storage, "later-read").run("survey")
    Office(storage, "question").run("ask")

    office = Office(storage, "later-write-chatted")
    office.run("export")
    office.run("Thanks")

    office = Office(storage, "interrupt")  # it has one answer, and waits for the second
    office.resume(results={office.run("letter").waiting[0].id: "Hello"})


def _other_entries(storage, host):
    Office(storage, "delegated").run("delegate credit")
    Office(storage, "accepted").agent.accept("notify", thread_id="accepted", request_id="job-2")

    agent = Office(storage, "call-paused").agent
    agent.call("credit", {"order": "B-2"}, thread_id="call-paused")
    agent.call("notify", {"text": "丙"}, thread_id="call-done", request_id="job-3")

    office = Stalling(storage, "cancelled")
    office.agent.start("notify twice", thread_id="cancelled")
    assert office.stalled.wait(60)
    office.agent.cancel("cancelled")
    office.released.set()

    with SqliteSaver.from_conn_string(str(host)) as checkpointer:
        Office(storage, "node").host(checkpointer).invoke(HOST_INPUT)


def _settings(storage):
    own = {"budget": Budget(steps=3), "instructions": INSTRUCTIONS}
    Office(storage, "briefed").run("credit and count", **own)
    Office(storage, "attachment").run(["notify", PHOTO])
    Office(storage, "long").run("count and credit")

    Office(storage, "capped").run("Thanks")
    Office(storage, "capped", caps=[replace(CAP, tokens=1)]).run("notify")


class Stalling(Office):
    """Its model hangs after the first write."""

    def __init__(self, location, thread):
        super().__init__(location, thread)
        self.stalled, self.released = threading.Event(), threading.Event()

    def reply(self, messages):
        if self.effects:
            self.stalled.set()
            self.released.wait(60)
        return super().reply(messages)


def _die(kind, location, thread, request):
    kind(location, thread).run(request)


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class InWrite(Desk):
    write = kill


class InRead(Desk):
    """Dies in the second of two reads, once the first has been recorded."""

    def read(self, year):
        storage = self.agent.storage
        while year == 2022:
            if storage.trace(storage.tasks(self.thread)[0].id).of("call"):
                kill()
            time.sleep(0.05)


class BeforeRecord(Desk):
    """The ledger has the write's result, and the trace is about to get it."""

    def __init__(self, location, thread):
        super().__init__(
            location, thread, redact=lambda text: kill() if "receipt" in text else text
        )


class BeforeCheckpoint(Desk):
    """The ledger and the trace have the write's result, and the messages do not."""

    def write(self, *_):
        logger = logging.getLogger("checkrein.trace")
        logger.setLevel(logging.INFO)
        logger.addFilter(kill)


class InModel(Desk):
    def reply(self, messages):
        return kill() if self.effects else super().reply(messages)


class InDelegatedWrite(Office):
    write = kill


KILLS = {
    "killed-in-write": (InWrite, "pay"),
    "killed-in-keyed-write": (InWrite, "ship"),
    "killed-in-read": (InRead, "two reports"),
    "killed-before-record": (BeforeRecord, "pay twice"),
    "killed-before-checkpoint": (BeforeCheckpoint, "pay twice"),
    "killed-in-model": (InModel, "pay twice"),
    "killed-in-delegated-write": (InDelegatedWrite, "delegate notify"),
}
