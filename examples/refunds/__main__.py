"""Send one request to the agent, in a new thread, and show what the shop has paid back so far."""

import argparse
import uuid
from typing import Any

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from checkrein.models.local import LocalModel
from examples.database import state_file
from examples.refunds import after, before, shop
from examples.refunds.model import chat_model

VERSIONS = {"before": before.build, "after": after.build}


def decision(action: dict[str, Any]) -> dict[str, str]:
    said = input(f"{action['description']} Run {action['name']} with {action['args']}? [y/N] ")
    return {"type": "approve" if said.strip() == "y" else "reject", "action_id": action["id"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", choices=VERSIONS)
    parser.add_argument("request")
    given = parser.parse_args()
    config = {"configurable": {"thread_id": uuid.uuid4().hex}}
    if isinstance(model := chat_model(), LocalModel):
        model.load()  # now, so that a download does not use up the task's time
    with SqliteSaver.from_conn_string(str(state_file("refunds-threads"))) as checkpointer:
        agent = VERSIONS[given.version](model, checkpointer)
        state = agent.invoke({"messages": [("user", given.request)]}, config)
        while pauses := state.get("__interrupt__"):
            decisions = [*map(decision, pauses[0].value["action_requests"])]
            state = agent.invoke(Command(resume={"decisions": decisions}), config)
    print(state["messages"][-1].text)
    print("Paid back so far:", shop.refunded())


if __name__ == "__main__":
    main()
