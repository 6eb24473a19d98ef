"""When a proposed write is the same as an earlier one."""

from dataclasses import replace
from typing import get_args

import pytest

from checkrein.guard.duplicates import Proposal, find_duplicate
from checkrein.state.calls import CallRow, State

NEW = CallRow(
    id="new",
    thread="t",
    task="task",
    step=2,
    own_task="task",
    own_step=2,
    tool="refund",
    effect="write",
    fingerprint="f",
    args={"order": "A"},
)
PLACES = {
    "this reply": {},
    "an earlier step": {"step": 1, "own_step": 1},
    "a sub-agent": {"own_task": "sub-agent"},
    "an earlier task": {"task": "other", "own_task": "other"},
}
ANYWHERE, NOWHERE = {*PLACES}, set()
OTHER_REPLIES, THIS_TASK = ANYWHERE - {"this reply"}, ANYWHERE - {"an earlier task"}
PROPOSALS = {
    "plain": Proposal(row=NEW),
    "repeatable": Proposal(row=NEW, repeatable=True),
    "meant again": Proposal(row=NEW, meant_again=True),
    "unheard": Proposal(row=NEW, repeatable=True, unheard="old"),
    "approved": Proposal(row=replace(NEW, status="approved")),
}
# Where an earlier write in one of these states makes a duplicate of each proposal, in that order.
TABLE = {
    "started waiting paused unknown retry": (
        *(ANYWHERE, OTHER_REPLIES, ANYWHERE, OTHER_REPLIES, ANYWHERE),
    ),
    "pending approved": (OTHER_REPLIES, NOWHERE, OTHER_REPLIES, NOWHERE, NOWHERE),
    "done": (THIS_TASK, NOWHERE, NOWHERE, ANYWHERE, THIS_TASK),
    "not_done rejected expired withdrawn shadowed undone": (NOWHERE,) * 5,
}


def earlier(status, place="an earlier step", **changes):
    return replace(NEW, **{"id": "old", "status": status} | PLACES[place] | changes)


@pytest.mark.parametrize("status", get_args(State))
@pytest.mark.parametrize("kind", PROPOSALS)
def test_an_earlier_writes_state_and_place_decide_whether_it_is_repeated(status, kind):
    [row] = [places for states, places in TABLE.items() if status in states.split()]
    found = {place for place in PLACES if find_duplicate(PROPOSALS[kind], [earlier(status, place)])}
    assert found == dict(zip(PROPOSALS, row, strict=True))[kind]


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        pytest.param({"id": "new"}, False, id="itself"),
        pytest.param({"thread": "u"}, False, id="another thread"),
        pytest.param({"tool": "charge"}, False, id="another tool"),
        pytest.param({"effect": "read"}, False, id="a read"),
        pytest.param({"fingerprint": "g", "args": {"order": "B"}}, False, id="other arguments"),
        pytest.param({"args": {"order": "A", "at": 1}}, True, id="a default that was made anew"),
        pytest.param({"fingerprint": "g"}, True, id="a fingerprint of an older release"),
        pytest.param({"fingerprint": "g", "args": {"order": "a"}}, True, id="another spelling"),
    ],
)
def test_the_same_write_has_the_same_thread_tool_and_arguments(changes, is_same):
    proposal = Proposal(row=NEW, spellings=[{"order": "a"}])
    assert bool(find_duplicate(proposal, [earlier("unknown", **changes)])) == is_same


def test_a_write_in_doubt_counts_before_a_queued_one_and_that_before_a_finished_one():
    rows = [earlier(status, id=status) for status in ("done", "pending", "unknown")]
    found = [find_duplicate(PROPOSALS["plain"], rows[:count]) for count in range(4)]
    assert found == [None, *rows]
