"""`Guard`: the gates, approval and the record of actions, alone or inside somebody else's agent."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from langchain_core.tools import BaseTool

from checkrein.errors import UsageError
from checkrein.guard.answers import ANSWER_CHECK, AnswerCheck
from checkrein.guard.api import Location, Operations, prepare_process
from checkrein.guard.backend import RealTools
from checkrein.guard.config import (
    CAPACITY,
    TASK_LIMIT,
    UNSAID,
    GuardConfig,
    check_writes,
    warn_if_unsaid,
)
from checkrein.guard.runner import Runner
from checkrein.integrations.guarded_tools import GuardedTool
from checkrein.runtime.settings import NAMES, check_settings
from checkrein.state.actions import Action
from checkrein.state.budget import Budget
from checkrein.state.principal import ANONYMOUS, Principal, as_names
from checkrein.tools.declaration.declare import Target
from checkrein.tools.limits import Limit
from checkrein.tools.toolbox import Toolbox, Writes

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware

_ECHOING = ("write_todos",)  # LangChain's to-do list gives back only what the model wrote


class Guard(Operations[Any]):
    """Tools behind the gates, with no model and no graph. One guard can serve many threads at once.

    Each method that waits has an async form, such as `acall` and `adecide`. The arguments mean what
    they do for `Agent`. `deps` are those of runs that are given none, and `timezone` is that of the
    periods of quotas.
    """

    def __init__(
        self,
        tools: Iterable[Target],
        *,
        writes: Writes = UNSAID,
        storage: Location = None,
        principal: Principal | None = None,
        budget: Budget | None = None,
        task_limit: Limit | None = None,
        principal_limit: Limit | None = None,
        redact: Callable[[str], str] | None = None,
        unattended: bool = False,
        on_pending: Callable[[Action], object] | None = None,
        name: str = "",
        capacity: int = CAPACITY,
        deps: Any = None,
        timezone: str | None = None,
    ) -> None:
        if callable(tools) or isinstance(tools, BaseTool):
            raise UsageError("tools is a list. Put a single one in [].")
        check_writes(writes)
        self._location = storage
        self._runner = Runner(
            GuardConfig(
                owner="Guard",
                toolbox=Toolbox(tools or (), writes, ()),
                name=name,
                writes=writes,
                budget=budget or Budget(),
                principal=principal or ANONYMOUS,
                task_limit=task_limit or TASK_LIMIT,
                principal_limit=principal_limit or Limit(),
                redact=redact,
                unattended=unattended,
                on_pending=[] if on_pending is None else [on_pending],
                is_temporary=storage is None,
                deps=deps,
                trusted={*_ECHOING},
                timezone=timezone,
                capacity=capacity,
                open_database=lambda: self.storage._database,
                backend=RealTools(),
            )
        )
        warn_if_unsaid(writes, self._runner.config.toolbox)
        prepare_process(self._runner.config)
        _ = self.storage  # opened last, so that a mistake creates no file

    @cached_property
    def tools(self) -> list[BaseTool]:
        """The tools for `create_agent` or `create_deep_agent`, each with the gates inside it."""
        config = self._runner.config
        usable = config.toolbox.usable()
        return [GuardedTool.of(each, config) for each in usable]

    def middleware(
        self, *, trusted: Collection[str] = (), check_answer: AnswerCheck | None = None
    ) -> "AgentMiddleware[Any, Any]":
        """Return the middleware that goes with `tools`. Its place among the others does not matter.

        Args:
            trusted: The names of your other tools whose results no outsider can write. The results
                of the rest count as outside content, unless they are declared `outside=False`.
            check_answer: As for `Agent`.
        """
        from checkrein.integrations.middleware import (
            GuardMiddleware,  # it imports LangChain's agents
        )

        check_settings("middleware()", locals(), trusted=NAMES, check_answer=ANSWER_CHECK)
        self._runner.config.trusted.update(as_names(trusted))
        return GuardMiddleware(self._runner, check_answer)
