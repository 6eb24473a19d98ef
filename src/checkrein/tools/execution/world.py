"""Where a call goes once nothing stands in its way. Replay and fault injection plug in here."""

from typing import Any, Protocol

from checkrein.state.ledger import Action
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.execution.reads import Reads
from checkrein.tools.execution.writes import Write, reconcile
from checkrein.tools.scope import Job, Scope


class World(Protocol):
    """Each method gives plain JSON values, or raises `ToolError` or `Stopped`."""

    async def read(self, job: Job) -> Any: ...

    async def write(self, job: Job, action: Action) -> Any:
        """It keeps the ledger, which the gates consult."""

    async def reconcile(self, action: Action, contract: Contract, scope: Scope) -> None: ...


class RealWorld:
    def __init__(self) -> None:
        self._reads = Reads()

    async def read(self, job: Job) -> Any:
        return await (job.scope.delegate if job.contract.sub_agent else self._reads.serve)(job)

    async def write(self, job: Job, action: Action) -> Any:
        return await Write(job, action).carry_out()

    async def reconcile(self, action: Action, contract: Contract, scope: Scope) -> None:
        await reconcile(action, contract, scope)
