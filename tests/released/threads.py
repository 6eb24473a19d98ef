"""Fills a storage with a thread in each state that a later release must take up."""

import logging
import multiprocessing
import os
import signal
import time

from released.desk import Desk
from support.endpoint import Endpoint, calls

from checkrein import Storage

REASONING = "客户在等通知。"


def fill(location):
    with Storage(location) as storage:
        _finished(storage)
        _waiting(storage)
    for thread, (kind, request) in KILLS.items():
        child = multiprocessing.get_context("spawn").Process(
            target=_die, args=(kind, location, thread, request)
        )
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL, thread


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


KILLS = {
    "killed-in-write": (InWrite, "pay"),
    "killed-in-keyed-write": (InWrite, "ship"),
    "killed-in-read": (InRead, "two reports"),
    "killed-before-record": (BeforeRecord, "pay twice"),
    "killed-before-checkpoint": (BeforeCheckpoint, "pay twice"),
    "killed-in-model": (InModel, "pay twice"),
}
