"""Whether a final answer may stand: its type, its citations, and the user's own check."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from checkrein.context.evidence import check_citations
from checkrein.errors import ToolError
from checkrein.guard.answers import AnswerCheck, check_answer, question_in
from checkrein.guard.context import CallContext
from checkrein.guard.hooks import validate
from checkrein.guard.verdicts import Ready, Refused, Verdict, judged_fields
from checkrein.models.reading.arguments import BadArguments, read_arguments
from checkrein.runtime.concurrency import on_thread
from checkrein.state.budget import Stopped
from checkrein.state.history import History
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.control import FINAL_ANSWER

_FENCE = re.compile(r"\A```\w*\s*|\s*```\Z")


@dataclass(frozen=True)
class Answers:
    typed: Contract | None  # of `final_answer`, if the agent has an output type
    cite: bool
    check: AnswerCheck | None
    context: CallContext

    async def check_text(self, text: str, choice: str, history: History) -> dict[str, Any] | None:
        """The typed output, if one is wanted. Raises `ToolError` with what must be corrected."""
        if choice not in ("auto", FINAL_ANSWER):
            wanted = "one of the tools" if choice == "required" else choice
            raise ToolError("invalid_arguments", f"Call {wanted} before you answer.")
        output = await self._read(text, self.typed) if self.typed else None
        await self._check_content(text if output is None else output, history)
        return output

    async def check_calls(self, verdicts: Sequence[Verdict], history: History) -> list[Verdict]:
        """The verdicts, with each `final_answer` or question that cannot stand refused."""
        checked = [*verdicts]
        for index, each in enumerate(verdicts):
            try:
                if isinstance(each, Ready):
                    await self._check_call(each, len(verdicts) == 1, history)
            except ToolError as error:
                checked[index] = Refused(**judged_fields(each), error=error)
        return checked

    async def _check_call(self, verdict: Ready, is_alone: bool, history: History) -> None:
        call = verdict.call
        if self._is_final(verdict):
            if not is_alone:
                alone = "Call final_answer alone, after the other results."
                raise ToolError("invalid_arguments", alone)
            await self._check_content(call.args, history)
        elif question := question_in(call.tool, call.args):
            for check in self._question_checks:
                await check_answer(check, question, self.context)

    @property
    def _question_checks(self) -> list[AnswerCheck]:
        """The agent's own check and, for a sub-agent, that of the agent whose user is asked."""
        outermost = self.context.config.check_question
        return [*filter(None, [self.check, None if outermost == self.check else outermost])]

    def holds_back(self, tool: str, args: Mapping[str, Any]) -> bool:
        """Return whether a call has words for the user that must pass a check before they show."""
        if question_in(tool, args):
            return bool(self._question_checks)
        return tool == FINAL_ANSWER and self.check is not None

    def is_unusable(self, verdict: Verdict) -> bool:
        """Whether this call is a failed answer or could not be read, and so needs a correction."""
        refused = isinstance(verdict, Refused)
        return refused and (verdict.gates["parse"] != "pass" or self._is_final(verdict))

    def _is_final(self, verdict: Verdict) -> bool:
        return self.typed is not None and verdict.call.tool == FINAL_ANSWER

    async def _read(self, text: str, contract: Contract) -> dict[str, Any]:
        """A model that writes the object as its answer has given the same as by calling for it."""
        schema, body = contract.arguments.schema, _FENCE.sub("", text.strip())
        objects = []
        if body.startswith("{"):
            with suppress(BadArguments):
                objects = await on_thread(read_arguments, body, FINAL_ANSWER, schema, [])
        if len(objects) != 1:
            fields = ", ".join(schema.get("properties", ()))
            raise ToolError("invalid_arguments", f"Answer by calling final_answer with: {fields}.")
        await validate(contract, objects[0], self.context)
        return objects[0]

    async def _check_content(self, answer: Any, history: History) -> None:
        store = self.context.store
        if self.cite and (
            problem := await store.run(check_citations, answer, history, store.database)
        ):
            raise ToolError("invalid_arguments", problem)
        if self.check:
            if self.typed:
                answer = await on_thread(self.typed.arguments.instance, answer)
            await check_answer(self.check, answer, self.context)

    async def may_show(self, text: str) -> bool:
        """Return whether a summary or a tool's own answer passes the user's check."""
        with suppress(ToolError, Stopped):
            if self.check:
                await check_answer(self.check, text, self.context)
            return True
        return False
