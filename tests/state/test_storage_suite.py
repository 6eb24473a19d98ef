"""What holds on every back end. Each agent opens the storage for itself, as a worker would."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import Command
from support.agents import assert_valid, codes, lookup_tool, results, scripted
from support.lapses import lapse_leases
from support.notices import notifier

from checkrein import (
    Budget,
    CheckreinError,
    Guard,
    Limit,
    NotOwner,
    Principal,
    Service,
    Storage,
    StorageError,
    ThreadBusy,
    ToolError,
    tool,
    tool_node,
)
from checkrein.state import counters, lease
from checkrein.state.database import open_database
from checkrein.state.principal import ANONYMOUS
from checkrein.state.threads import take_thread
from checkrein.testing import ScriptedModel, call

AWKWARD = "空\0 \uffff0 ? %s %(x)s {now} ' \" \\ \\u0000 😀"


def together(count, function):
    """What each of `count` threads returned or raised, all started at one moment."""
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        try:
            return function(number)
        except CheckreinError as error:
            return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def winners(outcomes):
    return [each for each in outcomes if each and not isinstance(each, Exception)]


@pytest.fixture
def databases(location):
    opened = [open_database(location) for _ in range(6)]
    yield opened
    for database in opened:
        database.close()


def reader(location, function, **options):
    """An agent that calls `function` once for each word of its task."""

    def reply(messages):
        words = messages[-1].text.split() if messages[-1].type == "human" else ()
        return [call("ask", key=word) for word in words] or "done"

    more = {name: options.pop(name) for name in ("principal_limit",) if name in options}
    ask = tool(
        function,
        effect="read",
        name="ask",
        description="Ask the service.",
        **{"outside": False} | options,
    )
    return scripted(reply, ask, storage=location, **more)[0]


def test_many_workers_can_set_up_an_empty_storage_at_once(location):
    opened = together(8, lambda _: Storage(location))
    assert [storage.threads() for storage in opened] == [[]] * 8


def test_a_storage_of_a_later_format_is_refused(location):
    with closing(open_database(location)) as database:
        database.rows("INSERT INTO rein_format VALUES (99)")
    with pytest.raises(StorageError, match="format 99"):
        Storage(location)


def test_a_thread_goes_on_in_another_worker_and_only_for_its_owner(location):
    ann = Principal("ann", "north")
    first, _ = scripted([call("lookup", key="退货"), "one"], lookup_tool(), storage=location)
    first.run("第一问", thread_id="线程", principal=ann)
    second, _ = scripted(["two"], lookup_tool(), storage=location)
    with pytest.raises(NotOwner):
        second.run("mine?", thread_id="线程", principal=Principal("ann", "south"))
    result = asyncio.run(second.arun("next", thread_id="线程", principal=ann))
    assert [m.text for m in result.messages if m.type != "tool"] == [
        *("第一问", "", "one", "next", "two")
    ]
    assert_valid(result.messages)
    tasks = second.storage.tasks("线程")
    assert [(task.stop, task.usage.steps) for task in tasks] == [("answered", 2), ("answered", 1)]
    assert [r.kind for r in second.storage.trace(tasks[1].id)] == ["start", "model", "stop"]


def test_a_pause_is_approved_once_by_whichever_worker_comes_first(location):
    sent = []
    paused = notifier(location, sent, writes="ask").run("hello")
    workers = [notifier(location, sent, writes="ask") for _ in range(4)]
    approve = [action.id for action in paused.pending]
    outcomes = together(4, lambda n: workers[n].resume(paused.thread_id, approve=approve))
    assert [result.stop for result in winners(outcomes)] == ["answered"]
    assert sent == ["hello"]


def test_the_bare_graph_pauses_and_resumes_from_any_event_loop(location):
    sent, config = [], {"configurable": {"thread_id": "t"}}
    graph = notifier(location, sent, writes="ask").graph
    paused = asyncio.run(graph.ainvoke({"messages": "hello"}, config))
    [asked] = paused["__interrupt__"][0].value["action_requests"]
    decision = Command(resume={"decisions": [{"type": "approve", "action_id": asked["id"]}]})
    assert asyncio.run(graph.ainvoke(decision, config))["stop"] == "answered"
    assert sent == ["hello"]
    assert len(list(graph.get_state_history(config))) > 10


def test_an_unknown_write_is_settled_elsewhere_and_not_repeated(location):
    sent = []
    stopped = notifier(location, sent, fails=True).run("hello")
    assert stopped.stop == "outcome_unknown"
    with Storage(location, create=False) as storage:
        [action] = storage.unsettled()
        storage.settle(action.id, done=True, result="seen", by="ann")
    result = notifier(location, sent).resume(stopped.thread_id)
    assert (result.stop, result.actions[0].settled_by, sent) == ("answered", "ann", ["hello"])


def test_any_text_comes_back_as_it_went_in(location):
    sent, me = [], Principal(AWKWARD, AWKWARD)
    agent = notifier(location, sent, writes="ask", principal=me)
    paused = agent.run(AWKWARD)
    agent.resume(paused.thread_id, approve=[paused.pending[0].id], approver=AWKWARD)
    other = notifier(location, sent, principal=me)
    result = other.resume(paused.thread_id)
    [action] = result.actions
    assert sent == [AWKWARD] == [action.approver] == [action.args["text"]] == [result.answer]
    state = other.graph.get_state({"configurable": {"thread_id": paused.thread_id}})
    assert state.values["answer"] == AWKWARD
    with pytest.raises(CheckreinError, match="no thread"):
        other.storage.tasks(AWKWARD)


def test_a_large_result_is_stored_and_paged_by_another_worker(location):
    rows = [{"n": n, "text": "很长的一行\0" * 10} for n in range(400)]
    big = tool(
        lambda: rows, effect="read", outside=False, name="big", description="List all of the rows."
    )
    first = scripted([call("big"), "See [S1]."], big, storage=location)[0].run("go")
    again = scripted([], big, storage=location)[0].resume(first.thread_id)
    assert len(str(results(again))) < len(str(rows)) / 2
    assert again.sources[0].read() == rows


def test_a_halt_stops_other_workers_until_it_is_lifted(location):
    sent = []
    agent, storage = notifier(location, sent), Storage(location)
    storage.halt("send", reason="audit")
    halted = agent.run("hello")
    assert (halted.stop, sent) == ("halted", [])
    storage.unhalt("send")
    assert (agent.resume(halted.thread_id).stop, sent) == ("answered", ["hello"])


def test_pruning_erases_finished_threads_and_keeps_those_that_wait(location):
    notifier(location, []).run("old", thread_id="done")
    notifier(location, [], fails=True).run("lost", thread_id="unknown")
    agent = notifier(location, [], writes="ask")
    agent.run("wait", thread_id="paused")
    assert agent.storage.prune(timedelta(hours=1)) == []
    assert agent.storage.prune(timedelta(0)) == ["done"]
    assert [task.thread_id for task in agent.storage.threads()] == ["unknown", "paused"]
    assert not agent.graph.get_state({"configurable": {"thread_id": "done"}}).values


def test_a_redelivered_request_gets_its_first_result(location):
    sent = []
    first = notifier(location, sent).run("hello", request_id="job-1")
    again = notifier(location, sent).run("hello", request_id="job-1")
    assert (again.task_id, again.answer, again.usage) == (first.task_id, "hello", first.usage)
    assert sent == ["hello"]
    with pytest.raises(CheckreinError, match="different task"):
        notifier(location, sent).run("other words", request_id="job-1")


def test_a_request_id_belongs_to_its_principal(location):
    sent = []
    agent = notifier(location, sent)
    ann, bob = (agent.run("hi", request_id="1", principal=Principal(n)) for n in ("ann", "bob"))
    assert ann.thread_id != bob.thread_id
    assert sent == ["hi", "hi"]


def test_a_request_delivered_to_several_workers_at_once_starts_one_task(location):
    sent = []
    workers = [notifier(location, sent) for _ in range(4)]
    outcomes = together(4, lambda n: workers[n].run("hello", request_id="job-1"))
    assert all(isinstance(each, ThreadBusy) or each.stop == "answered" for each in outcomes)
    assert (len(workers[0].storage.threads()), sent) == (1, ["hello"])


def test_a_redelivered_request_shows_its_pause_and_then_its_answer(location):
    sent = []
    agent = notifier(location, sent, writes="ask")
    paused = agent.run("hello", request_id="job-1")
    assert agent.run("hello", request_id="job-1").pending == paused.pending
    agent.resume(paused.thread_id, approve=[paused.pending[0].id])
    assert (agent.run("hello", request_id="job-1").stop, sent) == ("answered", ["hello"])


def test_a_request_is_still_known_after_its_thread_has_moved_on(location):
    sent = []
    agent = notifier(location, sent)
    for request in ("1", "2", "1"):
        result = agent.run(f"notice {request}", thread_id="t", request_id=request)
    assert (result.answer, sent) == ("notice 1", ["notice 1", "notice 2"])


@pytest.mark.parametrize("bad", ["", "x" * 257, "a\0b", 7])
def test_a_request_id_that_cannot_be_stored_is_refused(bad):
    with pytest.raises(CheckreinError, match="request id"):
        notifier(None, []).run("hello", request_id=bad)


@pytest.mark.parametrize("holder", ["service", "principal"])
def test_a_rate_holds_across_workers(location, holder):
    starts = []
    options = {
        "service": {"service": Service("crm", rate=3, per=0.3)},
        "principal": {"principal_limit": Limit(rate=3, per=0.3)},
    }[holder]
    workers = [
        reader(location, lambda key: starts.append(time.time()) or key, **options) for _ in "abc"
    ]
    outcomes = together(3, lambda n: workers[n].run("a b c"))
    assert [codes(result) for result in outcomes] == [[None] * 3] * 3
    starts.sort()
    assert min(late - early for early, late in zip(starts, starts[3:], strict=False)) >= 0.3


def test_a_breaker_that_one_worker_opened_stops_the_others(location):
    asked = []

    def down(key):
        asked.append(key)
        raise ToolError("unavailable")

    options = {"service": Service("crm", failures=2), "attempts": 1}
    seen = [codes(reader(location, down, **options).run(key)) for key in "abc"]
    assert seen == [["unavailable"], ["unavailable"], ["circuit_open"]]
    assert asked == ["a", "b"]


# These race workers, each with a connection of its own.


def test_one_of_many_takes_a_free_or_lapsed_lease(databases):
    for name in map(str, range(20)):
        if int(name) % 2:
            databases[0].rows("INSERT INTO rein_leases VALUES (?, 'dead', {now} - 1, 0)", [name])
        [held] = winners(together(6, lambda n, name=name: lease.Lease(databases[n], name).take()))
        held.release()


def test_one_of_many_decides_an_action_one_starts_it_and_one_settles_it(location):
    sent = []
    workers = [notifier(location, sent, writes="ask", fails=True) for _ in range(6)]
    [action] = workers[0].call("send", {"text": "hello"}).pending
    assert len(winners(together(6, lambda n: workers[n].decide(action.id, approve=True)))) == 1

    def settle(n):
        workers[n].storage.settle(action.id, done=False)
        return True

    for attempts in range(2, 6):
        assert len(winners(together(6, settle))) == 1
        together(6, lambda n: workers[n].resume(action.thread_id))
        assert sent == ["hello"] * attempts


@pytest.mark.parametrize("reply", [call("send", text="late"), "Late."], ids=["write", "answer"])
def test_a_run_that_was_overtaken_stores_no_write_and_no_stop(location, reply):
    def freeze(messages):
        lapse_leases(storage)
        taken.append(lease.Lease(storage._database, "t"))
        take_thread(storage._database, taken[0], ANONYMOUS, create=False)
        return reply

    sent, taken, storage = [], [], Storage(location)
    with pytest.raises(ThreadBusy, match="taken for dead"):
        notifier(location, sent).replace(model=ScriptedModel(freeze)).run("hello", thread_id="t")
    assert (sent, storage.actions(), storage.tasks("t")[0].stop) == ([], [], None)
    with pytest.raises(ThreadBusy):  # nor has it freed the thread as it left
        storage.delete("t")
    taken[0].release()


def test_one_of_many_owns_a_new_thread(location):
    guards = [Guard([lookup_tool()], storage=location) for _ in range(6)]
    for name in map(str, range(5)):

        def own(n, name=name):
            return guards[n].call(
                "lookup", {"key": "a"}, thread_id=name, principal=Principal(f"{n}")
            )

        outcomes = together(6, own)
        assert sum(isinstance(each, NotOwner) for each in outcomes) == 5
        assert len(guards[0].storage.tasks(name)) == 1


def test_racing_changes_to_a_counter_lose_none(databases):
    def count(n):
        with counters.locked(databases[n], "c") as counter:
            counter.put("", counter.amount("") + 1)
            return counter.amount("")

    counted = together(6, lambda n: [count(n) for _ in range(20)])
    assert sorted(itertools.chain(*counted)) == [*range(1, 121)]


def test_racing_workers_open_one_task_and_together_spend_no_more_than_its_budget(location):
    seen = []
    budget = Budget(attempts=25, calls=100)
    nodes = [tool_node([lookup_tool(seen)], storage=location, budget=budget) for _ in range(6)]

    def branch(n):
        asked = [call("lookup", key=f"{n}-{k}") | {"id": f"{n}-{k}"} for k in range(10)]
        messages = [HumanMessage("Go.", id="m"), AIMessage("", tool_calls=asked)]
        return nodes[n].invoke(messages, {"configurable": {"thread_id": "t"}})

    assert len(winners(together(6, branch))) == 6
    [task] = nodes[0].storage.tasks("t")
    assert len(seen) == task.usage.attempts == 25
