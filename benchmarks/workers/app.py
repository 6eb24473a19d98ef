"""What a worker loads: the jobs of `examples/workers`, around an agent that writes once.

The example's help desk drops a repeated key, which would hide a duplicate. This service does not.
"""

import os
import time
from functools import cache
from typing import Any

from langchain_core.messages import BaseMessage

from benchmarks.crash.service import Client
from checkrein import Agent, Service, ToolContext, tool
from checkrein.testing import ScriptedModel, call
from examples.workers import jobs

MODEL_SECONDS = 0.2

app = jobs.app
world = Client(int(os.environ["WORLD_PORT"]), os.environ["WORLD_BOOK"])


def reply(messages: list[BaseMessage]) -> Any:
    """Like a real model, it words the notice anew whenever it is asked again."""
    time.sleep(MODEL_SECONDS)
    if messages[-1].type == "tool" and "sent " in messages[-1].text:
        return "The customer has been told."
    order = next(message.text for message in messages if message.type == "human")
    return call("send_notice", order=order, text=f"Shipped at {time.time()}.")


@tool(
    effect="write",
    service=Service("mail", rate=int(os.environ["WORLD_RATE"]) or None),
    reconcile=lambda key: world.ask("find", key),
)
def send_notice(order: str, text: str, ctx: ToolContext) -> str:
    """Send the customer of an order a notice. Use it once for each order that has shipped."""
    return str(world.ask("send", order, ctx.idempotency_key, False))


@cache
def agent() -> Agent[Any]:
    model = ScriptedModel(reply, keep_requests=False)
    storage = os.environ["CHECKREIN_STORAGE"]
    return Agent(model, [send_notice], writes="allow", storage=storage, name="notices")


jobs.agent = agent
