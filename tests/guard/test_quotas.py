"""Declaring and reading limits, and what they do under load. `tests/conformance` has the scenes."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from machine.faults import Clock, open_storage
from support.agents import scripted
from support.forks import exit_code, fork

from checkrein import CheckreinError, Guard, Principal, Quota, Service, Storage, tool
from checkrein.evals import replay
from checkrein.testing import call

ANN, BOB, CY = Principal("ann", "north"), Principal("bob", "north"), Principal("cy", "south")


def paying(*quotas, name="pay", **options):
    def pay(order: str, amount: Decimal | None = None, notes: list[str] | None = None) -> str:
        return "paid"

    about = f"Make the {name} of an order."
    return tool(pay, effect="write", name=name, description=about, quotas=quotas, **options)


def guarding(*tools, storage=":memory:", **options):
    return Guard(tools, writes="allow", storage=storage, **options)


def pays(guard, amount, who=ANN, name="pay", order="A", **options):
    result = guard.call(name, {"order": order, "amount": amount}, principal=who, **options)
    return result.stop == "answered"


@pytest.mark.parametrize(
    ("declared", "problem"),
    [
        ({"of": "total"}, "none of its arguments"),
        ({"of": "order"}, "not a number"),
        ({"by": ["notes"]}, "is a list"),
        ({"per": "shop"}, "per is"),
        ({"period": "week"}, "period is"),
        ({"most": float("nan")}, "most is"),
    ],
)
def test_a_quota_that_cannot_work_is_refused_when_it_is_declared(declared, problem):
    with pytest.raises(CheckreinError, match=problem):
        paying(Quota("q", **{"most": 5} | declared))


def test_other_limits_that_cannot_work_are_refused_too():
    for options in ({"once_per": ["id"]}, {"quorum": 2}):
        with pytest.raises(CheckreinError, match=min(options)):
            paying(**options)
    with pytest.raises(CheckreinError, match="cannot share a total"):
        guarding(paying(Quota("q", most=1)), paying(Quota("q", most=1, per="task"), name="tip"))


@pytest.mark.parametrize(
    ("per", "passes"),
    [
        ("task", [True, True, True, True]),
        ("thread", [False, True, True, True]),
        ("principal", [False, False, True, True]),
        ("tenant", [False, False, False, True]),
    ],
)
def test_each_scope_has_its_own_total(per, passes):
    guard = guarding(paying(Quota("q", most=1, per=per)))
    pays(guard, 1, thread_id="t")
    later = [pays(guard, 2, thread_id="t"), pays(guard, 1), pays(guard, 1, BOB), pays(guard, 1, CY)]
    assert later == passes


def test_tools_share_a_quota_whose_limit_depends_on_the_user():
    async def most(who):
        return {"ann": 10, "bob": 20}[who.id]

    quota = Quota("q", most=most, of="amount")
    guard = guarding(paying(quota), paying(quota, name="tip"))
    assert [pays(guard, 10), pays(guard, 1, name="tip"), pays(guard, 1, BOB)] == [True, False, True]
    assert (guard.quotas(BOB)["q"].left, pays(guard, 1, CY)) == (9, False)  # its function raises


@pytest.mark.parametrize("amount", [None, "1e40", "NaN"])
def test_an_amount_that_cannot_be_counted_is_refused(amount):
    assert not pays(guarding(paying(Quota("q", most=5, of="amount", over="ask"))), amount)


@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(st.lists(st.decimals(-1, 1, places=2), max_size=6))
def test_amounts_add_up_exactly(amounts):
    guard, total = guarding(paying(Quota("q", most=1.1, of="amount"))), Decimal(0)
    for amount in amounts:
        fits = total + max(amount, 0) <= Decimal("1.1")
        total += max(amount, 0) * fits
        assert pays(guard, amount) == fits
    assert guard.quotas(ANN)["q"].used == total


def test_a_period_ends_by_the_databases_clock_and_takes_nothing_back(location):

    with open_storage(location, clock := Clock()) as storage:
        quota = Quota("q", most=5, of="amount", period="day")
        guard = guarding(paying(quota), storage=storage, timezone="Asia/Shanghai")
        pays(guard, 5)
        resets = guard.quotas(ANN)["q"].resets
        assert (resets.hour, resets.tzinfo) == (0, ZoneInfo("Asia/Shanghai"))
        detail = guard.call("pay", {"order": "A", "amount": 1}, principal=ANN).detail
        assert f"It resets at {resets:%Y-%m-%d} 00:00:00+08:00" in detail
        clock.ahead += 86_400
        assert pays(guard, 5)


def test_racing_threads_pass_no_limit(location):
    tools = [paying(Quota("q", most=50, of="amount")), paying(name="ship", once_per=["order"])]
    with Storage(location) as storage, ThreadPoolExecutor(8) as pool:
        guard = guarding(*tools, storage=storage)
        paid = pool.map(lambda _: pays(guard, 10), range(16))
        shipped = pool.map(lambda number: pays(guard, number, name="ship"), range(16))
        assert (sum(paid), sum(shipped)) == (5, 1)


@pytest.mark.parametrize("most", [30, lambda principal: 30])
def test_a_batch_that_a_quota_covers_in_part_is_paid_in_the_order_given(most):
    guard = guarding(paying(Quota("q", most=most, of="amount", per="tenant"), approval=True))
    asked = [guard.call("pay", {"order": str(n), "amount": 10}).pending[0] for n in range(12)]
    decided = guard.decide([each.id for each in reversed(asked)], approve=True)
    assert [each.status for each in decided] == ["done"] * 3 + ["not_done"] * 9


def test_a_batch_that_its_quota_covers_is_paid_side_by_side():
    together = threading.Barrier(3, timeout=20)

    @tool(effect="write", approval=True, quotas=[Quota("q", most=3, per="tenant")])
    def pay(order: str) -> int:
        """Pay an order."""
        return together.wait()

    guard = guarding(pay)
    asked = [guard.call("pay", {"order": order}).pending[0].id for order in "ABC"]
    assert {each.status for each in guard.decide(asked, approve=True)} == {"done"}


def test_a_replay_goes_by_what_other_threads_had_used_and_by_todays_limit():
    script = [call("pay", order=order, amount=4) for order in "ABC"]
    quota, options = Quota("q", most=10, of="amount"), {"writes": "allow", "storage": ":memory:"}
    agent, _ = scripted([*script, "Done."], paying(quota), **options)
    agent.call("pay", {"order": "Z", "amount": 4})
    thread = agent.run("Pay.").thread_id
    replay(agent, thread).check()
    wider = agent.replace(tools=[paying(Quota("q", most=12, of="amount"))], storage=agent.storage)
    assert replay(wider, thread).divergence.step == 2


def test_a_thread_with_votes_and_an_undo_replays():
    pay = paying(approvers=["boss"], quorum=2, undo=lambda action: "back")
    agent, _ = scripted([call("pay", order="A"), "Paid.", "Undone."], pay, writes="allow")
    result = agent.run("Pay.", thread_id="t")
    for name in ("bo", "cy"):
        agent.resume("t", approve=[result.pending[0].id], approver=Principal(name, roles=["boss"]))
    agent.undo(result.task_id)
    for name in ("bo", "cy"):
        [undo] = agent.storage.pending()
        agent.decide(undo.id, approve=True, approver=Principal(name, roles=["boss"]))
    assert '"data":"back"' in agent.run("And now?", thread_id="t").messages[-3].text
    replay(agent, "t").check()


@pytest.mark.parametrize("how", ["decide", "resume"])
@pytest.mark.parametrize(
    "same", [{"order": "A", "amount": "5", "notes": None}, {"order": "A", "amount": 5}]
)
def test_an_edit_that_changes_no_value_is_a_vote(same, how):
    pay = paying(approvers=["boss"], quorum=2)
    agent, _ = scripted([call("pay", order="A", amount=5), "Paid."], pay, writes="allow")
    [action] = agent.run("Pay.", thread_id="t").pending
    first, second = (Principal(name, roles=["boss"]) for name in ("bo", "cy"))
    agent.decide(action.id, approve=True, approver=first)
    if how == "decide":
        agent.decide(action.id, approve=True, edit=same, approver=second)
        result = agent.resume("t")
    else:
        result = agent.resume("t", edit={action.id: same}, approver=second)
    [done] = result.actions
    assert (result.answer, done.status, done.votes) == ("Paid.", "done", ["bo", "cy"])
    assert (done.editors, done.first_args, done.revision) == ([], None, 0)
    replay(agent, "t").check()


def test_no_model_or_call_can_reach_an_undo():
    guard = guarding(paying(undo=lambda action: "back"))
    [action] = guard.call("pay", {"order": "A"}).actions
    args = {"action": action.id, "args": {}, "had_second_person": False}
    assert guard.call("undo:pay", args).detail.startswith("forbidden")


def test_a_services_concurrency_holds_across_processes(location):

    service, counting = Service("bank", concurrency=2), threading.Lock()

    now, most = multiprocessing.Value("i", 0), multiprocessing.Value("i", 0)

    @tool(effect="read", outside=False, service=service)
    def balance(account: int) -> int:
        """Get the balance of an account."""
        with counting, now.get_lock():
            now.value += 1
            most.value = max(most.value, now.value)
        threading.Event().wait(0.05)
        with now.get_lock():
            now.value -= 1
        return 0

    def work():
        agent, _ = scripted(
            [[call("balance", account=n) for n in range(6)], "Done."], balance, storage=location
        )
        assert agent.run("Go.").usage.attempts == 6

    Storage(location).close()
    assert [*map(exit_code, [fork(work) for _ in range(3)])] == [0, 0, 0]
    assert most.value == 2


@pytest.mark.parametrize(
    ("kind", "first", "same", "other"),
    [
        (Decimal, "80", ["80.0", 80, "8e1", 80.00], "80.01"),
        (Decimal, "0", ["-0", "0.00"], "1e-9"),
        (float, 1e22, ["1e22", 10**22], 1e21),
        (datetime, "2026-05-01T08:00+08:00", ["2026-05-01T00:00:00Z"], "2026-05-01T08:00Z"),
        (dict[str, str], {"a.b": "X"}, [{"a.b": "x "}], {"a.b": "y"}),
        (str, "007", [" ００７"], "7"),
    ],
)
@pytest.mark.parametrize("limit", ["once_per", "quota"])
def test_equal_values_are_one_whatever_their_spelling(kind, first, same, other, limit):
    quota = Quota("slots", most=1, by=["value"])

    @tool(effect="write", **{"once_per": ["value"]} if limit == "once_per" else {"quotas": [quota]})
    def book(value: kind) -> str:
        """Book something."""
        return "booked"

    guard = Guard([book], writes="allow")
    stops = [guard.call("book", {"value": each}).stop for each in (first, *same, other)]
    assert stops == ["answered", *["refused"] * len(same), "answered"]
    if limit == "quota":
        assert guard.quotas(args={"value": same[0]})["slots"].used == 1


def test_an_undo_gets_the_values_that_its_tool_got():
    seen = []
    guard = Guard([paying(undo=lambda action: seen.append(action.args["amount"]))], writes="allow")
    guard.undo(guard.call("pay", {"order": "A", "amount": "5.10"}).task_id)
    assert seen == [Decimal("5.10")]


async def declines(action):
    return False


@pytest.mark.parametrize("undo", [lambda action: False, declines], ids=["sync", "async"])
def test_an_undo_that_returns_false_has_reversed_nothing(undo):
    guard = Guard([paying(undo=undo, once_per=["order"])], writes="allow")
    [action] = guard.undo(guard.call("pay", {"order": "A"}).task_id)
    assert action.status == "done" and "returned False" in action.reason
    assert guard.call("pay", {"order": "A"}).stop == "refused"
