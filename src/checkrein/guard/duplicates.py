"""Answers the question "Is this the same write as an earlier one?". No other code decides that.

The gates ask when a write is proposed, so that nobody approves it twice. The transaction that
claims the write asks again, since other agents and processes may have written in between.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from checkrein.state.calls import CallRow, Occasion

_BEGUN = ("started", "waiting", "paused", "unknown", "retry")
_NOT_BEGUN = ("pending", "approved")
_PROSE = re.compile(r"\S\s+\S|[，。！？]|[\u3400-\u9fff]{5}")  # as opposed to a name or an id


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A write that is proposed, or about to start."""

    row: CallRow
    # Other spellings of its arguments. They match where a new release has changed the fingerprint.
    spellings: Sequence[dict[str, Any]] = ()
    repeatable: bool = False  # its tool may run twice with the same arguments
    meant_again: bool = False  # the model knows of an identical write, and asks all the same
    unheard: str | None = None  # an identical write whose outcome the model has not been told
    overtaking: Collection[str] = ()  # writes that other tasks have done since this one opened
    companions: Collection[str] = ()  # tasks that a larger graph has sent together with this one


def find_duplicate(proposal: Proposal, earlier: Sequence[CallRow]) -> CallRow | None:
    """Return the stored call that `proposal` would repeat, or None if it is a new write."""
    same = [row for row in earlier if _is_same(proposal, row)]
    rules = (_is_in_doubt, _is_queued, _is_done_unnoticed)
    return next((row for rule in rules for row in same if rule(proposal, row)), None)


def _is_same(proposal: Proposal, row: CallRow) -> bool:
    new = proposal.row
    if row.id == new.id or (row.thread, row.tool, row.effect) != (new.thread, new.tool, "write"):
        return False
    return row.fingerprint == new.fingerprint or row.args in (new.args, *proposal.spellings)


def _is_in_doubt(proposal: Proposal, row: CallRow) -> bool:
    """Return whether `row` has begun and not ended. Any task of its thread then repeats it."""
    side_by_side = proposal.repeatable and row.reply == proposal.row.reply
    return row.status in _BEGUN and not side_by_side


def _is_queued(proposal: Proposal, row: CallRow) -> bool:
    """Return whether `row` waits for its decision or its turn, and the proposal comes after it."""
    waits_too = proposal.row.status is not None or row.reply == proposal.row.reply
    return row.status in _NOT_BEGUN and not (proposal.repeatable or waits_too)


def _is_done_unnoticed(proposal: Proposal, row: CallRow) -> bool:
    """Return whether `row` is done, and the model cannot have meant a second such write."""
    if row.status != "done":
        return False
    is_recent = row.task == proposal.row.task or row.id in proposal.overtaking
    wanted_twice = proposal.repeatable or proposal.meant_again
    return row.id == proposal.unheard or (is_recent and not wanted_twice)


def find_unseen(
    proposal: Proposal,
    begun: Sequence[CallRow],
    is_shown: Callable[[CallRow], bool],
    targets: Collection[str],
) -> CallRow | None:
    """Return an earlier write that `proposal` may be in other words, and that its model never saw.

    `begun` are writes of its tool, oldest first. `is_shown` says if the messages hold a result.
    """
    new, is_cleared, is_known = proposal.row, False, proposal.repeatable
    alike = [row for row in begun if _subject(row, targets) == _subject(new, targets)]
    for row in reversed([each for each in begun if each.id != new.id]):
        is_identical = _is_same(proposal, row)
        is_meant = _is_beside(row, new, proposal.companions) and not _has_same_subject(
            proposal, row, targets
        )
        if not (is_shown(row) or is_meant) and (
            (_has_same_request(row, new) and not is_cleared)
            or (is_identical and not is_known)
            # A host that trims its messages hides every write in the end. One question is enough.
            or (row in alike and not any(map(_was_warned, alike)))
        ):
            return row
        is_cleared, is_known = is_cleared or _was_warned(row), is_known or is_identical
    return None


def _has_same_subject(proposal: Proposal, row: CallRow, targets: Collection[str]) -> bool:
    """Return whether another reply of the same task has written about the same subject."""
    new = proposal.row
    is_apart = row.task == new.task and row.reply != new.reply and not proposal.repeatable
    return is_apart and _subject(row, targets) == _subject(new, targets) != {}


def hidden_from_sub_agent(
    proposal: Proposal, begun: Sequence[CallRow], targets: Collection[str], can_ask: bool
) -> set[str]:
    """Name the earlier tasks' writes that a sub-agent, which has seen none of them, may repeat.

    One that is only alike may well be new, so it counts only if a person can say so.
    """
    counts_alike = can_ask and _subject(proposal.row, targets)
    earlier = (row for row in begun if row.task != proposal.row.task)
    return {row.id for row in earlier if counts_alike or _is_same(proposal, row)}


def find_forgotten(
    proposal: Proposal, begun: Sequence[CallRow], dropped: Collection[str], targets: Collection[str]
) -> CallRow | None:
    """Return an earlier write that `proposal` may repeat, and that has left the model's window.

    `begun` are writes of its tool, oldest first. A long task may go on with other writes.
    """
    new = proposal.row
    earlier = [] if proposal.repeatable else [row for row in begun if row.id != new.id]
    alike = [row for row in earlier if _subject(row, targets) == _subject(new, targets)]
    suspects = [row for row in earlier if _is_same(proposal, row)]
    if not suspects and not any(map(_was_warned, alike)):  # one question is enough for these
        suspects = [row for row in alike if row.task != new.task]
    return suspects[-1] if suspects and suspects[-1].id in dropped else None


def find_replacement(
    proposal: Proposal, replied: int, begun: Sequence[CallRow], targets: Collection[str]
) -> CallRow | None:
    """Return a write that may be `proposal` in other words, and that began while it was held up.

    The model that asked for it cannot have known of it, and its approver has not been told.
    `replied` is the journal's number for its reply.
    """
    old = proposal.row
    since = (old.queued or old.started or 0) if _was_warned(old) else replied
    is_settled = old.status == "retry" and bool(old.settled_by)
    later = [row for row in begun if row.id != old.id and (row.started or 0) > since]
    for row in reversed(later):
        if old.occasion and row.occasion:  # a lost checkpoint lets a host's model reply twice
            is_apart = not _is_beside(row, old, proposal.companions)
            is_rival = is_apart and (is_settled or _has_same_request(row, old))
        else:
            is_rival = is_settled and row.reply != old.reply
        if is_rival and _subject(row, targets) == _subject(old, targets):
            return None if row.id in warning_of(old) else row
    return None


def _is_beside(row: CallRow, new: CallRow, companions: Collection[str]) -> bool:
    """Return whether two writes are meant together: one reply, one fan-out, or two requests."""
    if not (old := row.occasion) or not (now := new.occasion):
        return False
    are_two = old["name"] and now["name"] and old["name"] != now["name"]
    is_sent_along = are_parallel(row, new) or row.task in companions
    return bool(old["reply"] == now["reply"] or are_two or is_sent_along)


def are_parallel(row: CallRow, new: CallRow) -> bool:
    """Return whether two writes come from tasks that one step of a graph runs side by side."""
    return len(_parting(row.occasion, new.occasion)) == 2


def share_node(row: CallRow, new: CallRow) -> bool:
    """Return whether two writes come from two invocations, or two tries, of one graph's task."""
    return len(_parting(row.occasion, new.occasion)) == 1


def _parting(old: Occasion | None, new: Occasion | None) -> set[str]:
    """Return the graph's tasks where the lines part, if that is at one and the same checkpoint."""
    if not old or not new:
        return set()
    for (checkpoint, task), (other, its_task) in zip(old["line"], new["line"], strict=False):
        if checkpoint != other:
            break
        if task != its_task:
            return {task.partition("|")[0], its_task.partition("|")[0]}
    return set()


def _has_same_request(row: CallRow, new: CallRow) -> bool:
    words = [each.occasion and each.occasion["words"] for each in (row, new)]
    return row.task == new.task or words[0] == words[1]


def _was_warned(row: CallRow) -> bool:
    """Return whether a person has approved this write, knowing of an unseen one before it."""
    return bool(warning_of(row))


def warning_of(row: CallRow) -> str:
    """Return the words in which this write's approver was told of another, with its id."""
    return row.verdict.get("facts", {}).get("unseen", "") if row.verdict else ""


def _subject(row: CallRow, targets: Collection[str]) -> dict[str, Any]:
    """Return the arguments that a rewording leaves as they are."""
    names = {target.partition(".")[0] for target in targets}
    return {
        name: value
        for name, value in row.args.items()
        if (name in names if names else not _PROSE.search(value if type(value) is str else ""))
    }
