"""The backend that runs the user's real tools."""

from typing import Any

from checkrein.guard import writes
from checkrein.guard.context import CallContext, Job
from checkrein.guard.reads import Reads
from checkrein.guard.verdicts import Call
from checkrein.state.calls import CallRow
from checkrein.state.schema import Facts
from checkrein.tools.declaration.contract import Contract


class RealTools:
    def __init__(self) -> None:
        self._reads = Reads()

    def facts(self, call: Call, found: Facts) -> Facts:
        return found

    async def read(self, job: Job) -> Any:
        sub_agent = job.contract.sub_agent
        return await (sub_agent.serve(job) if sub_agent else self._reads.serve(job))

    async def write(self, job: Job, row: CallRow) -> Any:
        return await writes.carry_out(job, row)

    async def reconcile(self, row: CallRow, contract: Contract, context: CallContext) -> None:
        await writes.reconcile(row, contract, context)
