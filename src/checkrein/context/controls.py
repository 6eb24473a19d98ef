"""The thread's side of one reply's calls: the program's own tools, and the task contract."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import ToolMessage

from checkrein.context.evidence import pin
from checkrein.context.policy import TaskContract
from checkrein.context.window import Window
from checkrein.errors import ToolError
from checkrein.guard.context import Outcome
from checkrein.state.budget import Stop, Stopped
from checkrein.state.history import History, receipt
from checkrein.state.results import whole_result
from checkrein.state.schema import Plan
from checkrein.state.store import TaskStore
from checkrein.tools.declaration import control
from checkrein.tools.values.paging import page

_ENDINGS = {
    control.REFUSE.name: Stop.refused,
    control.HAND_OFF.name: Stop.handoff,
    control.FINAL_ANSWER: Stop.answered,
}


def result_limit(plan: Plan | None, window: int, history: History, calls: int) -> int:
    """Return the tokens of each result, so that all of one reply fit the next request together."""
    spare = (plan["spare"] if plan else window // 2) - history.size(history.entries[-1].messages[0])
    return max(120, int(spare * 0.7 / calls) - 40)


@dataclass(frozen=True)
class Controls:
    """The `Conversation` that an agent gives to the guard's execution."""

    history: History
    limit: int
    window: Window
    terms: TaskContract
    store: TaskStore
    address: str  # of the agent's pins

    @property
    def page(self) -> int:
        return self.window.page

    def control(self, tool: str, values: dict[str, Any]) -> Outcome:
        if tool == control.READ_RESULT.name:
            return self._read(values["source"].strip("[] "), values["path"], values["offset"])
        if tool == control.FIND_TOOLS.name:
            found = self.window.offer.toolbox.search(values["query"], self.window.offer.usable())
            return Outcome({"now_on_offer": found}, found=found)
        if tool == control.PIN_FINDING.name:
            store = self.store
            pin(values, self.history, store.database, store.thread, self.window.size, self.address)
            return Outcome("pinned")
        reason = "" if tool == control.FINAL_ANSWER else values["reason"]
        return Outcome("accepted", stopped=Stopped(_ENDINGS[tool], reason))

    def _read(self, source: str, path: str, offset: int) -> Outcome:
        # The thread's own messages are the only index, so no other thread's result is in reach.
        if (message := self.history.sources.get(source)) is None:
            raise ToolError("not_found", f"This thread has no result {source[:20]}.")
        whole = whole_result(self.store.database, message)
        self.store.redact.learn(whole)
        contract = self.window.offer.toolbox.contracts.get(message.name or "")
        most = (contract and contract.page_tokens) or self.page
        shown = page(whole, source, min(self.limit, most), path, offset)
        outside = {"outside": True} if receipt(message).get("outside") else {}
        return Outcome(shown.pop("data"), notes={"of": source, **outside, **shown}, path=path)

    def advise(self, tool: str, outcome: Outcome) -> None:
        if tool in self.terms.prefer:
            outcome.notes["precedence"] = list(self.terms.prefer).index(tool) + 1
        if outcome.error and outcome.error.code not in ("not_found", "invalid_arguments"):
            outcome.notes["next"] = (
                "If you cannot get this, answer from what you know, and call it unverified."
                if self.terms.own_knowledge
                else "If you cannot get this, say so. Do not make it up."
            )
        elif self.terms.on_empty and outcome.empty and tool not in self.history.task.delivered:
            outcome.notes["next"] = "Nothing was found. Try other words."

    def found_nothing(self, results: Sequence[ToolMessage]) -> Stopped | None:
        """The contract's stop, once a tool has been tried enough and has never had anything."""
        terms, progress = self.terms, self.history.task
        if terms.on_empty not in ("refuse", "handoff"):
            return None
        empty = Counter(str(result.name) for result in results if receipt(result).get("empty"))
        found = {r.name for r in results if r.status != "error" and not receipt(r).get("empty")}
        for tool, times in empty.items():
            tried = times + progress.empty[tool] >= terms.empty_tries
            if tried and tool not in {*found, *progress.delivered}:
                stop = Stop.refused if terms.on_empty == "refuse" else Stop.handoff
                return Stopped(stop, f"{tool} found nothing.")
        return None
