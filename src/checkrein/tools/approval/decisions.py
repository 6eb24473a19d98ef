"""One task's actions that await a person: asking, checking the answer, and storing it.

A reply waits either for its own actions, before any of it runs, or for those of sub-agents that it
has called. A decision on the latter is left in the action's wait, where its sub-agent finds it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from checkrein.state.budget import Stop
from checkrein.state.principal import Principal
from checkrein.state.records import Decided, Ending
from checkrein.state.tasks import open_waits
from checkrein.state.waits import Wait, close_wait
from checkrein.tools import approval, waits
from checkrein.tools.approval import Decisions
from checkrein.tools.scope import Scope
from checkrein.tools.toolbox import Toolbox
from checkrein.tools.verdicts import Verdict, load_verdict


@dataclass(frozen=True)
class Approvals:
    toolbox: Toolbox
    scope: Scope

    async def asking(self, verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
        """The actions that hold these calls up."""
        return approval.pending(verdicts) or [
            {"id": w.id, "tool": w.tool, "args": w.args, "reason": w.note, "delegated": True}
            for w in await self._below(verdicts)
        ]

    async def pause(self, verdicts: Sequence[Verdict], step: int) -> str | None:
        """List the pending actions, and stop the task. Gives the stop's detail."""
        actions = await self.asking(verdicts)
        counted = "1 action needs" if len(actions) == 1 else f"{len(actions)} actions need"
        ending = Ending(f"{counted} a person's decision.", pending=actions)
        await waits.await_decisions(verdicts, self.toolbox.contracts, self.scope)
        await self.scope.store.stop(step, Stop.awaiting_approval, ending)
        return ending.detail

    async def restore(self, verdicts: Sequence[Verdict], detail: str | None) -> None:
        """A crash may have lost the checkpoint of a decision that the tables already show."""
        ending = Ending(detail, pending=await self.asking(verdicts))
        await waits.await_decisions(verdicts, self.toolbox.contracts, self.scope)
        await self.scope.store.restore(Stop.awaiting_approval, ending)

    async def expire(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        return waits.lapsed(verdicts, await self._waited())

    async def decide(self, verdicts: Sequence[Verdict], given: Decisions) -> list[Verdict]:
        """Raises `UsageError` for a bad decision. It stores nothing."""
        if not approval.pending(verdicts):
            await self.check(await self._below(verdicts), given)
            return [*verdicts]
        waited = await self._waited()
        return await approval.decide(verdicts, given, self.toolbox.contracts, waited, self.scope)

    async def check(self, among: Sequence[Wait], given: Decisions) -> None:
        """As `decide`, for the actions of an earlier task or of a sub-agent."""
        left = {wait.id: wait for wait in among}
        for decision in given.decisions:
            wait = left.pop(decision.action_id, None)
            if not wait or not (stored := wait.own or wait.verdict):
                raise approval.not_awaiting(decision.action_id, [each.id for each in among])
            one, tools = Decisions(decisions=[decision]), self.toolbox.reached(wait.via)
            await approval.decide([load_verdict(stored)], one, tools, {wait.id: wait}, self.scope)

    async def take(self, verdicts: Sequence[Verdict], answer: Any, step: int) -> list[Verdict]:
        """The verdicts after a person's answer, which is stored. Raises as `decide` does."""
        given, store, who = approval.read_decisions(answer), self.scope.store, self.scope.approver
        given.approver = who.id if who else given.approver
        decided = await self.decide(verdicts, given)
        for each in given.decisions:
            decision, left = each.model_dump(mode="json"), None
            if approval.pending(verdicts):
                await store.run(store.journal.decide, Decided(step, decision, given.approver, who))
            else:
                by = who and [who.key, sorted(who.roles)]
                left = {"answer": {"decisions": [decision], "approver": given.approver}, "by": by}
            await store.run(close_wait, store.database, each.action_id, "approval", left)
        return decided

    async def handed_down(
        self, verdicts: Sequence[Verdict]
    ) -> tuple[Decisions | None, Principal | None]:
        """For a sub-agent: a decision that its parent has taken for it, and whose it is."""
        waited = await self._waited()
        for action in approval.pending(verdicts):
            if (wait := waited.get(action["id"])) and (left := wait.outcome):
                return Decisions(**left["answer"]), left["by"] and Principal.of(*left["by"])
        return None, None

    async def _waited(self) -> dict[str, Wait]:
        store = self.scope.store
        return await store.run(waits.waits_by_ticket, store, len(self.scope.above))

    async def _below(self, verdicts: Sequence[Verdict]) -> list[Wait]:
        store, depth = self.scope.store, len(self.scope.above)
        calls = [[v.call.tool, v.ticket(store.id)] for v in verdicts if self._delegates(v)]
        if not calls:
            return []
        found = await store.run(open_waits, store.database, store.thread, self.scope.root.id)
        return [
            w for w in found if w.kind == "approval" and w.via[depth:] and w.via[depth] in calls
        ]

    def _delegates(self, verdict: Verdict) -> bool:
        return verdict.call.tool in self.toolbox.sub_agents
