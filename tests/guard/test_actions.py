"""What concerns an agent's actions alone: lists, queues, outages, clocks and overlapping runs."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from conformance.hosts import BareGraph, Run
from conformance.shop import ANN, BOSS, EXPORT, LOOKUP, NOTIFY, QUESTION, REFUND, THREAD
from langchain_core.messages import AIMessage
from support.forks import when_free
from support.lapses import expire_calls, lapse_leases, wrong_clock

from checkrein import Budget, CheckreinError, Principal, Storage, StorageError, ThreadBusy
from checkrein.guard import leasing, writes
from checkrein.state import lease
from checkrein.testing import call

HERS = {"thread_id": THREAD, "principal": ANN}
CONFIG = {"configurable": {"thread_id": THREAD}}


@pytest.fixture
def host(location):
    with Storage(location) as storage:
        yield Run(storage)


@pytest.fixture
def shop(host):
    return host.shop


# Lists


@pytest.fixture
def listed(host):
    """The ids of actions by name, oldest first. All but the last two are of the tenant north."""
    host.deploy({"approval": True, "expires_in": 600})
    guard, ids = host.guard, {}

    def ask(name, asked=REFUND, who=ANN):
        result = guard.call(asked["name"], asked["args"], thread_id=name, principal=who)
        ids[name] = [*result.pending, *result.actions][0].id
        return ids[name]

    ask("expired")
    ask("lapsed job", EXPORT)
    expire_calls(host.storage)
    guard.decide(ask("done"), approve=True)
    guard.decide(ask("rejected"), approve=False)
    guard.withdraw(ask("withdrawn"), principal=ANN)
    host.shop.before = [ConnectionResetError()] * 2
    guard.decide(ask("unknown"), approve=True)
    guard.decide(ask("to retry"), approve=True)
    host.storage.settle(ids["to retry"], done=False)
    ask("job", EXPORT)
    ask("pending")
    host.storage.halt("refund")
    guard.decide(ask("approved"), approve=True)
    ask("south", NOTIFY, Principal("cy", "south"))
    ask("no tenant", NOTIFY, Principal("di"))
    guard.call("quote", {"order": "A"})
    return ids


BY_STATUS = {
    "pending": ["pending"],
    "approved": ["approved"],
    "started": ["job"],
    "done": ["done", "south", "no tenant"],
    "not_done": ["to retry"],
    "unknown": ["lapsed job", "unknown"],
    "rejected": ["rejected"],
    "expired": ["expired"],
    "withdrawn": ["withdrawn"],
    "shadowed": [],
}


def test_actions_are_filtered_by_status_thread_tenant_and_tool(host, listed):
    def names(*thread, **filters):
        return [action.thread_id for action in host.storage.actions(*thread, **filters)]

    for status, expected in BY_STATUS.items():
        assert names(status=status) == expected
        assert all(host.storage.action(listed[name]).status == status for name in expected)
    assert names() == ["lapsed job", "done", "unknown", "to retry", "job", "south", "no tenant"]
    assert names(status=["pending", "rejected", "pending"]) == ["rejected", "pending"]
    assert (names(tenant="south"), names(tenant=None)) == (["south"], ["no tenant"])
    assert names(tool="export") == ["lapsed job", "job"]
    assert names(status="done", tenant="north", tool="refund") == names("done") == ["done"]
    assert names("pending") == names(status=[]) == names(tenant="west") == []


@pytest.mark.parametrize("limit", [1, 5])
def test_pages_give_each_action_once_oldest_first(host, listed, limit):
    seen = [None]
    while page := host.storage.actions(status=[*BY_STATUS], limit=limit, after=seen[-1]):
        assert len(page) == min(limit, len(listed) + 1 - len(seen))
        seen += [action.id for action in page]
    assert seen[1:] == [*listed.values()]


def test_paging_through_the_inbox_goes_on_after_an_action_that_has_left_it(host):
    host.deploy(writes="ask")
    asked = [host.guard.call("refund", {"order": name}).pending[0] for name in "ABC"]
    host.guard.decide(asked[0].id, approve=True)
    assert host.storage.pending(limit=1, after=asked[0].id) == [asked[1]]


@pytest.mark.parametrize(
    "wrong", [{"status": "paid"}, {"status": 3}, {"limit": 0}, {"after": "nothing"}, {"tool": 3}]
)
def test_a_listing_that_cannot_be_right_is_refused(host, wrong):
    with pytest.raises(CheckreinError, match=r"status is|limit|page one|tool"):
        host.storage.actions(**wrong)


# Nothing is displaced or loosened


def test_a_large_batch_of_approvals_is_paid_in_full():
    host = Run(Storage(None))
    host.deploy(writes="ask", budget=Budget(calls=250))
    host.ask([call("refund", order=str(number)) for number in range(120)])
    asked = host.storage.pending()
    host.answer(approve=[action.id for action in asked])
    assert len(host.shop.done) == len(asked) == Budget().attempts


@pytest.mark.parametrize("meanwhile", ["approval", "decide", "result", "call"])
def test_nothing_displaces_an_accepted_task(host, shop, meanwhile):
    host.ask_approval(EXPORT if meanwhile == "result" else REFUND)
    [waiting] = [*host.storage.pending(), *host.storage.waiting()]
    agent = host.guard
    agent.accept("Notify me.", **HERS, request_id="job-2")
    shop.model.script = lambda m: NOTIFY if m[-1].text == "Notify me." else "Fine."
    {
        "approval": lambda: host.answer(approve=[waiting.id], approver=BOSS),
        "decide": lambda: agent.decide(waiting.id, approve=True, approver=BOSS),
        "result": lambda: host.deliver({waiting.id: "may.csv"}),
        "call": lambda: agent.call("lookup", LOOKUP["args"], **HERS),
    }[meanwhile]()
    assert agent.run("Notify me.", **HERS, request_id="job-2").stop == "answered"
    agent.recover()
    assert shop.done.count("notify hello") == 1
    assert host.status(waiting) == ("pending" if meanwhile == "call" else "done")


def test_attach_waits_for_a_job_that_stands_in_the_queue_for_longer_than_a_lease(host, monkeypatch):
    host.guard.accept("Hi.", **HERS, request_id="job-1")
    with ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as short:
            short.setattr(lease, "SECONDS", 0.05)
            events = pool.submit(lambda: [*host.guard.attach(THREAD, principal=ANN)])
            time.sleep(0.3)
        host.guard.run("Hi.", **HERS, request_id="job-1")
        assert events.result()[-1].result.answer == "Fine."


def test_a_late_approval_keeps_the_tool_choice_of_the_task_that_asked(host, shop):
    host.deploy({"approvers": ["supervisor"]})
    shop.replies = [REFUND, NOTIFY]
    [action] = host.guard.run("Refund A.", **HERS, tool_choice=["refund"]).pending
    host.chat()
    host.answer(approve=[action.id], approver=BOSS)
    assert (shop.done, host.heard()[-1]) == (["refund A"], "forbidden")


def test_an_approval_is_carried_out_while_the_model_is_down(host, shop):
    [action] = host.ask_approval(REFUND, RuntimeError("down"))
    host.chat()
    host.answer(approve=[action.id], approver=BOSS)
    assert (host.result.stop, host.status(action)) == ("model_error", "done")
    host.go_on()
    assert (host.result.answer, shop.done) == ("Fine.", ["refund A"])


def test_a_rejected_call_is_refused_though_its_thread_has_had_another_since(host, shop):
    host.deploy({"approvers": ["supervisor"]})
    first, _ = (host.guard.call("refund", {"order": name}, **HERS) for name in "AB")
    host.answer(reject=[first.pending[0].id], approver=BOSS)
    assert (host.result.task_id, host.result.stop) == (first.task_id, "refused")
    assert (shop.model.requests, len(host.storage.pending())) == ([], 1)


def test_the_next_message_reaches_the_model_as_the_answer_to_its_question(host):
    host.ask(QUESTION)
    host.send("Order A.")
    assert host.heard() == ["Order A."]
    assert host.shop.model.requests[-1]["messages"][-1].text == "Order A."


def test_a_question_that_the_model_also_writes_out_is_shown_once(host):
    question = QUESTION["args"]["question"]
    host.ask(AIMessage(question, tool_calls=[QUESTION | {"id": "q"}]))
    assert [each.text for each in host.guard.history(THREAD, principal=ANN)][1:] == [question]


@pytest.mark.parametrize("seconds", [-3600, 3600], ids=["behind", "ahead"])
@pytest.mark.parametrize("kind", [Run, BareGraph])
def test_a_worker_with_a_wrong_clock_loses_no_turn_of_its_own_or_of_others(location, kind, seconds):
    host = kind(Storage(location))
    host.ask(LOOKUP)
    with wrong_clock(seconds):
        host.ask(REFUND)
    host.ask(NOTIFY)
    host.chat()
    assert host.heard() == ["shipped", "paid 10", "sent"]
    assert len(host.guard.history(THREAD, principal=ANN)) == 8


# Outages


class Disk:
    """Once `room` is set, a SQLite file takes so many more changes. Leases can still be freed."""

    def __init__(self, monkeypatch):
        self.room, connect, fill = None, sqlite3.connect, self._fill

        class Cursor(sqlite3.Cursor):
            def execute(self, sql, *values):
                return super().execute(fill(sql), *values)

            def executemany(self, sql, *values):
                return super().executemany(fill(sql), *values)

        class Connection(sqlite3.Connection):
            def cursor(self):
                return super().cursor(Cursor)

            def execute(self, sql, *values):
                return self.cursor().execute(sql, *values)

        monkeypatch.setattr(
            sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Connection)
        )

    def _fill(self, sql):
        changes = sql.lstrip().upper().startswith(("INSERT", "UPDATE", "DELETE"))
        if changes and self.room is not None and not sql.startswith("DELETE FROM rein_leases"):
            self.room -= 1
            if self.room < 0:
                raise sqlite3.OperationalError("database or disk is full")
        return sql


def at_each_change(tmp_path, monkeypatch, prepare):
    """Yield a host and its call for each change at which the disk can fill during some work."""
    monkeypatch.setattr(writes, "_SILENT_WAIT", 0.2)
    disk = Disk(monkeypatch)
    for room in range(1000):
        with Storage(tmp_path / f"{room}.db") as storage:
            waiting, work = prepare(host := Run(storage))
            disk.room = room
            with suppress(StorageError):
                work()
            was_full, disk.room = disk.room < 0, None
            yield host, waiting, work
        if not was_full:
            assert room > 10
            return


def test_an_approval_is_carried_out_or_in_the_inbox_wherever_the_disk_fills(tmp_path, monkeypatch):
    def prepare(host):
        [action] = host.ask_approval(REFUND)
        return action, lambda: host.answer(approve=[action.id], approver=BOSS)

    for host, action, approve in at_each_change(tmp_path, monkeypatch, prepare):
        host.recover()
        if host.storage.pending():
            approve()
        assert (host.shop.done, host.status(action)) == (["refund A"], "done")
        assert host.storage.threads()[0].stop == "answered"


def test_a_late_result_reaches_the_user_wherever_the_disk_fills(tmp_path, monkeypatch):
    def prepare(host):
        host.ask(EXPORT)
        host.chat()
        [wait] = host.storage.waiting()
        return wait, lambda: host.deliver({wait.id: "may.csv"})

    for host, _, deliver in at_each_change(tmp_path, monkeypatch, prepare):
        host.recover()
        deliver()
        said = [each.text for each in host.guard.history(THREAD, principal=ANN)]
        assert (host.result.stop, said[1:]) == ("answered", ["How long?", "Soon.", "Fine."])
        assert (host.heard()[-1], host.shop.done) == ("may.csv", ["export May"])


def test_a_write_that_returns_during_an_outage_needs_no_operator(tmp_path, monkeypatch):
    disk = Disk(monkeypatch)
    host = Run(Storage(tmp_path / "runs.db"))
    host.shop.after = [lambda: setattr(disk, "room", 0)]
    with pytest.raises(StorageError):
        host.ask(REFUND)
    disk.room = None
    lapse_leases(host.storage)
    host.go_on()
    assert (host.result.stop, host.heard()) == ("answered", ["paid 10"])
    assert (host.shop.done, host.result.actions[0].settled_by) == (["refund A"], None)


# Overlapping runs


def by_run(agent, text):
    return agent.run(text, **HERS).answer


def by_graph(agent, text):
    return agent.graph.invoke({"messages": text}, CONFIG, context=ANN)["answer"]


def by_async_graph(agent, text):
    return asyncio.run(agent.graph.ainvoke({"messages": text}, CONFIG, context=ANN))["answer"]


@pytest.mark.parametrize(
    ("kind", "second"), [(Run, by_graph), (Run, by_async_graph), (BareGraph, by_run)]
)
def test_run_and_the_bare_graph_turn_each_other_away(location, kind, second):
    host = kind(Storage(location))
    with host.busy(), pytest.raises(ThreadBusy):
        second(host.guard, "Me too.")
    assert second(host.guard, "Now?") == "Fine."
    said = [each.text for each in host.guard.history(THREAD, principal=ANN)]
    assert said == ["Request 1.", "Fine.", "Now?", "Fine."]


@pytest.mark.parametrize("second", [by_run, by_graph, by_async_graph])
@pytest.mark.parametrize("first", ["agent", "graph"])
def test_a_stream_whose_reader_has_walked_away_gives_way(host, shop, monkeypatch, first, second):
    monkeypatch.setattr(leasing, "_ABANDONED", 0.05)
    agent, shop.replies = host.guard, [LOOKUP]
    if first == "agent":
        stream = agent.stream("Wait.", **HERS)
    else:
        stream = agent.graph.stream({"messages": "Wait."}, CONFIG, context=ANN)
    with closing(stream):
        next(stream)
        assert when_free(lambda: second(agent, "Hello?")) == "Fine."
    assert second(agent, "Again?") == "Fine."
