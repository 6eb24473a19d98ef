"""The shape of the state machine that every call follows."""

from typing import get_args

import pytest

from checkrein.state.calls import OPEN, State
from checkrein.state.moves import MOVES

STATES = {*get_args(State)}


def reachable(start, moves=MOVES):
    found, frontier = set(), {start}
    while frontier := {new for state in frontier for new in moves.get(state, ())} - found:
        found |= frontier
    return found


@pytest.mark.parametrize("state", OPEN)
def test_an_open_state_can_reach_a_final_one(state):
    assert reachable(state) - {*OPEN}


def test_every_state_can_be_reached_and_no_other():
    assert reachable(None) == STATES == {*MOVES, *reachable(None)} - {None}


def test_a_pending_call_starts_only_by_way_of_an_approval():
    assert not reachable("pending", {**MOVES, "approved": ()}) & {"started", "done"}


@pytest.mark.parametrize("state", ["rejected", "expired", "withdrawn", "shadowed"])
def test_a_call_that_was_turned_down_stays_so(state):
    assert not reachable(state)
