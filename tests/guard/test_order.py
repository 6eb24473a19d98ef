"""A reply's calls behave as if they were run in the order given."""

import asyncio
import random
import threading
import time

import pytest
from support.agents import assert_valid, codes, results, scripted

from checkrein import Budget, CheckreinError, Stop, ToolError, tool
from checkrein.evals import replay
from checkrein.testing import call


class Bank:
    """`log` has each effect, in the order in which it happened."""

    def __init__(self, **options):
        self.balance, self.log = 0, []
        self.read = tool(self.get_balance, effect="read", outside=False)
        self.write = tool(self.book, effect="write", **options)

    def get_balance(self) -> int:
        """Give the account's balance."""
        return self.balance

    def book(self, amount: int) -> int:
        """Add an amount to the account's balance."""
        before = self.balance
        time.sleep(0.002)  # room for a rival, if there is one
        self.balance = before + amount
        self.log.append(amount)
        return self.balance

    def agent(self, *script, **options):
        return scripted(
            [*script, "Done."], self.read, self.write, **{"writes": "allow", **options}
        )[0]


BALANCE = call("get_balance")


def book(amount):
    return call("book", amount=amount)


def data(result):
    return [each.get("data") for each in results(result)]


def test_neighbouring_reads_run_at_the_same_time_on_each_side_of_a_write():
    bank, together = Bank(), threading.Barrier(2, timeout=30)

    @tool(effect="read", outside=False, attempts=1)
    def statement(page: int) -> int:
        """Read one page of the account's statement."""
        together.wait()
        return bank.balance

    pages = [call("statement", page=page) for page in (1, 2)]
    agent, _ = scripted([[*pages, book(5), *pages], "ok"], statement, bank.write, writes="allow")
    assert data(agent.run("Book it.")) == [0, 0, 5, 5, 5]


@pytest.mark.parametrize("writes", ["allow", "ask"])
@pytest.mark.parametrize("is_async", [False, True])
def test_writes_run_one_at_a_time_in_the_order_given(writes, is_async):
    log = []

    def step(number: int) -> None:
        log.append(number)
        time.sleep((3 - number) / 100)
        log.append(number)

    async def astep(number: int) -> None:
        await asyncio.to_thread(step, number)

    each = tool(
        astep if is_async else step,
        effect="write",
        name="step",
        description="Take one step of the plan.",
    )
    agent, _ = scripted([[call("step", number=n) for n in range(3)], "ok"], each, writes=writes)
    for action in reversed(asyncio.run(agent.arun("Go.", thread_id="t")).pending):
        agent.resume("t", approve=[action.id])
    assert log == [0, 0, 1, 1, 2, 2]


def test_a_read_after_a_write_gets_no_result_from_the_cache():
    bank = Bank()
    bank.read = tool(bank.get_balance, effect="read", outside=False, fresh_for=600)
    result = bank.agent([BALANCE, book(5), BALANCE], book(2), BALANCE).run("Book.")
    assert data(result) == [0, 5, 5, 7, 7]


def test_a_write_waits_for_its_turn_while_an_earlier_one_is_tried_again(no_backoff):
    log, faults = [], [ToolError("unavailable")] * 2

    @tool(effect="write")
    def step(number: int) -> None:
        """Take one step of the plan."""
        if faults:
            raise faults.pop()
        log.append(number)

    scripted([[call("step", number=n) for n in (1, 2)], "ok"], step, writes="allow")[0].run("Go.")
    assert log == [1, 2]


def test_calls_after_a_write_in_doubt_wait_until_it_is_settled():
    bank = Bank()

    @tool(effect="write")
    def open_account() -> str:
        """Open the customer's account."""
        raise ConnectionResetError

    script = [[BALANCE, call("open_account"), book(5), BALANCE], "ok"]
    agent, _ = scripted(script, open_account, bank.read, bank.write, writes="allow")
    result = agent.run("Go.", thread_id="t")
    assert (result.stop, bank.log) == (Stop.outcome_unknown, [])
    assert_valid(result.messages)

    agent.storage.settle(result.actions[0].id, done=True, result="opened")
    assert data(agent.resume("t")) == [0, "opened", 5, 5]


@pytest.mark.parametrize(
    ("check", "code"),
    [("rule", "invalid_arguments"), ("authorize", "forbidden"), ("approval", "pending")],
)
def test_a_check_sees_the_writes_before_its_call(check, code):
    def covered(args):
        return bank.balance + args["amount"] >= 0

    checks = {
        "rule": covered,
        "authorize": lambda _, args: covered(args),
        "approval": lambda _, args: not covered(args),
    }
    bank = Bank(**{check: checks[check]})
    bank.balance = 100
    assert codes(bank.agent([book(-70), book(-60)]).run("Withdraw.")) == [None, code]
    assert bank.balance == 30


@pytest.mark.parametrize("check", ["rule", "authorize"])
def test_a_call_that_an_earlier_write_makes_possible_runs(check):
    def covered(args):
        return bank.balance + args["amount"] >= 0

    bank = Bank(**{check: covered if check == "rule" else lambda _, args: covered(args)})
    assert data(bank.agent([book(100), book(-60)]).run("Pay in, then withdraw.")) == [100, 40]
    refused = bank.agent([book(1), book(-500)]).run("Withdraw too much.")
    gate = {"rule": "rules", "authorize": "authorise"}[check]
    assert refused.trace.of("call")[1].data["gates"][gate] in ("invalid_arguments", "forbidden")
    assert (bank.balance, len(refused.actions)) == (41, 1)


def test_independent_writes_run_at_the_same_time_and_others_still_keep_their_place():
    bank, together = Bank(), threading.Barrier(2, timeout=30)

    @tool(effect="write", independent=True)
    def notify(who: str) -> int:
        """Tell one person the balance."""
        together.wait()
        return bank.balance

    told = [call("notify", who=who) for who in ("ann", "bo", "cai", "dee")]
    script = [[*told[:2], book(5), *told[2:]], "ok"]
    agent, _ = scripted(script, notify, bank.write, writes="allow")
    assert data(agent.run("Go.")) == [0, 0, 5, 5, 5]


def test_equal_independent_writes_in_one_reply_are_made_once():
    bank = Bank(independent=True)
    assert data(bank.agent([book(5), book(5)]).run("Book.")) == [5, 5]
    assert bank.log == [5]


def test_a_read_cannot_be_declared_independent():
    with pytest.raises(CheckreinError, match="independent applies only to"):
        tool(Bank().get_balance, effect="read", outside=False, independent=True)


ON, OFF = book(1), book(-1)
GROUPINGS = {
    "one reply": [[ON, OFF, ON]],
    "three replies": [ON, OFF, ON],
    "two and one": [[ON, OFF], ON],
    "one and two": [ON, [OFF, ON]],
}


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_a_write_held_back_after_another_does_not_look_like_a_success(grouping):
    bank = Bank()
    *events, last = bank.agent(*GROUPINGS[grouping]).stream("On, off, on.")
    assert bank.log == [1, -1]
    assert [e.error for e in events if e.type == "result"] == [None, None, "rejected"]
    assert "repeatable" in results(last.result)[-1]["error"]["message"]
    assert [action.status for action in last.result.actions] == ["done", "done", "not_done"]


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_a_repeatable_write_is_made_again_after_another(grouping):
    bank = Bank(repeatable=True)
    assert data(bank.agent(*GROUPINGS[grouping]).run("On, off, on.")) == [1, 0, 1]


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_a_write_that_a_person_approves_again_is_made_again(grouping):
    bank = Bank()
    agent = bank.agent(*GROUPINGS[grouping], writes="ask")
    result = agent.run("On, off, on.", thread_id="t")
    while result.pending:
        result = agent.resume("t", approve=[action.id for action in result.pending])
    assert bank.log == [1, -1, 1]


def test_a_write_that_was_refused_in_between_leaves_the_first_result_true():
    bank = Bank(rule=lambda args: args["amount"] > 0)
    result = bank.agent(ON, OFF, ON).run("On, off, on.")
    assert codes(result) == [None, "invalid_arguments", None]
    assert "already_done" in results(result)[-1] and bank.log == [1]


@pytest.mark.parametrize("at_once", [False, True])
def test_a_repeat_after_a_new_write_is_progress(at_once):
    bank = Bank(repeatable=True)
    calls = [each for n in range(2, 7) for each in (BALANCE, book(1), book(n))]
    result = bank.agent(*([calls] if at_once else calls)).run("Book each with its fee.")
    assert (result.stop, bank.balance) == (Stop.answered, 25)
    assert not any("hint" in each for each in results(result))


@pytest.mark.parametrize("circle", [[ON], [ON, OFF], [ON, BALANCE]], ids=len)
@pytest.mark.parametrize("repeatable", [False, True])
def test_going_round_in_circles_stops_and_names_the_option_for_polling(circle, repeatable):
    result = Bank(repeatable=repeatable).agent(*circle * 10).run("Go.")
    assert result.stop == Stop.repeated_call and "repeats=" in result.detail
    assert result.usage.calls <= 7


def test_equal_repeatable_writes_that_end_out_of_order_replay():
    codes_left, second_ended = ["CODE-1", "CODE-2"], threading.Event()

    @tool(effect="write", repeatable=True, independent=True)
    def coupon() -> str:
        """Issue one discount coupon."""
        if (code := codes_left.pop()) == "CODE-2":
            second_ended.wait(30)
        return code

    agent, _ = scripted([[call("coupon")] * 2, "ok"], coupon, writes="allow")
    for event in agent.stream("Two coupons.", thread_id="t"):
        if event.type == "result":
            second_ended.set()
    replay(agent, "t").check()


@pytest.mark.parametrize("seed", range(20))
def test_any_replies_of_reads_and_writes_behave_as_if_run_in_the_order_given(seed):
    rng = random.Random(seed)
    repeatable, writes = rng.random() < 0.5, rng.choice(["allow", "allow", "ask"])
    bank = Bank(repeatable=repeatable)
    bank.read = tool(bank.get_balance, effect="read", outside=False, fresh_for=rng.choice([0, 600]))
    choices = [BALANCE, BALANCE, *map(book, (1, 2, -1, 10))]
    replies = [rng.choices(choices, k=rng.randint(1, 6)) for _ in range(3)]

    made, expected = [], []
    for each in (each for reply in replies for each in reply):
        amount = each["args"].get("amount")
        if amount and (repeatable or writes == "ask" or amount not in made):
            made.append(amount)
        expected.append(sum(made) if amount in (None, *made[-1:]) else "rejected")

    agent = bank.agent(*replies, writes=writes, budget=Budget(repeats=20))
    result = agent.run("Book.", thread_id="t")
    while result.pending:
        result = agent.resume("t", approve=[rng.choice(result.pending).id])
    assert [
        code or told for code, told in zip(codes(result), data(result), strict=True)
    ] == expected
    assert bank.log == made
    assert [a.args["amount"] for a in result.actions if a.status == "done"] == made
    replay(agent, "t").check()
