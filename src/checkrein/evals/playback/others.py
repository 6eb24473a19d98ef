"""Gives `check_answer` the actions of other agents, since replay runs each agent alone.

They are kept out of replay's table of calls, where the gates would judge by them a second time.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from checkrein.evals.playback.moving import STAND_IN, THREAD
from checkrein.evals.playback.recording import OtherAction
from checkrein.state import journal
from checkrein.state.actions import Action, is_action, status_of
from checkrein.state.budget import Stop
from checkrein.state.calls import OPEN, CallRow
from checkrein.state.database import Database
from checkrein.state.journal import Stored
from checkrein.state.tasks import TaskInfo


@dataclass
class Ledger:
    """A thread's actions as they stood at any number of its journal."""

    database: Database
    roots: Sequence[TaskInfo]
    rows: Sequence[CallRow]

    @cached_property
    def _moves(self) -> dict[str, list[Stored]]:
        found: dict[str, list[Stored]] = {}
        for task in {row.task for row in self.rows}:
            for each in journal.of_kind(self.database, task, "action"):
                found.setdefault(each.record.data["action"], []).append(each)
        return found

    @cached_property
    def _requests(self) -> list[tuple[int, str]]:
        asked = (task for task in self.roots if task.host != "call")
        starts = (journal.find(self.database, task.id, "start") for task in asked)
        return [(each.number, each.record.task_id) for each in starts if each]

    def checked(self, root: TaskInfo, number: int) -> list[CallRow]:
        """Return the rows that `guard.answers` gave a check of the task `root` at that moment."""
        since = max((n for n, task in self._requests if n < number and task != root.id), default=0)
        recent = (row for row in self.rows if row.task == root.id or (row.moved or 0) > since)
        then = [old for row in recent if is_action(row) and (old := self._as_of(row, number))]
        ended = (row for row in then if row.status not in OPEN and (row.moved or 0) > since)
        late = [row for row in ended if row.task != root.id and self._is_news(row, root, number)]
        return [*late, *(row for row in then if row.task == root.id)]

    def _as_of(self, row: CallRow, number: int) -> CallRow | None:
        made = [each for each in self._moves.get(row.id, ()) if each.number < number]
        if not made:
            return None
        status = made[-1].record.data["status"]
        is_edited = any("args" in each.record.data for each in made[1:])
        return replace(
            row,
            status=status,
            moved=made[-1].number,
            overdue=False,
            args=row.args if is_edited or row.first_args is None else row.first_args,
            result=row.result if status in ("done", "undone") else None,
        )

    def _is_news(self, row: CallRow, root: TaskInfo, number: int) -> bool:
        """Return whether no answer had covered an earlier task's action."""
        task = next(each for each in self.roots if each.id == row.task)
        if not root.hears_of(task):
            return False
        replies = journal.of_kind(self.database, task.id, "model")
        is_heard = replies and (row.moved or 0) < replies[-1].number < number
        return not (is_heard and task.stop == Stop.answered)


@dataclass
class OthersLog:
    """Collects for one task each state of another agent's action that its check could have seen."""

    ledger: Ledger
    root: TaskInfo
    own: Collection[str]  # the tasks that are replayed together with this one
    states: list[OtherAction] = field(default_factory=list)
    _newest: dict[str, OtherAction] = field(default_factory=dict)

    @cached_property
    def _is_alone(self) -> bool:
        return all(row.own_task in self.own for row in self.ledger.rows if is_action(row))

    def catch_up(self, number: int) -> int:
        """Add what has changed before this number of the journal, and return the log's length."""
        for place, row in enumerate(
            () if self._is_alone else self.ledger.checked(self.root, number)
        ):
            if row.own_task in self.own:
                continue
            old = self._newest.get(row.id)
            new = OtherAction(
                number=old.number if old else len(self._newest),
                place=place,
                tool=row.tool,
                args=row.args,
                status=status_of(row),
                result=row.result,
            )
            if new != old:
                self._newest[row.id] = new
                self.states.append(new)
        return len(self.states)


def with_others(own: Sequence[Action], states: Sequence[OtherAction]) -> list[Action]:
    """Return replay's own actions with those of other agents, in the recorded order."""
    actions = [each for each in own if not each.id.startswith(STAND_IN)]
    newest = {each.number: each for each in states}
    for each in sorted(newest.values(), key=lambda each: each.place):
        name = f"{STAND_IN}{each.number}"
        other = Action(name, each.tool, each.args, each.status, each.result, THREAD)
        actions.insert(each.place, other)
    return actions
