"""Send one request to the agent, in a new thread, and show what the shop has paid back so far."""

import argparse
import uuid
from typing import Any

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from checkrein.models import default_model
from checkrein.models.local import LocalModel
from examples.database import state_file
from examples.refunds import after, before, shop

VERSIONS = {"before": before.build, "after": after.build}


def chat_model() -> BaseChatModel:
    kind, _, name = (chosen := default_model()).partition(":")
    if kind != "local":
        return init_chat_model(chosen)
    model = LocalModel(name) if name else LocalModel()
    model.load()  # now, so that a download does not use up the task's time
    return model


def decision(action: dict[str, Any]) -> dict[str, str]:
    said = input(f"{action['description']} Run {action['name']} with {action['args']}? [y/N] ")
    return {"type": "approve" if said.strip() == "y" else "reject", "action_id": action["id"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", choices=VERSIONS)
    parser.add_argument("request")
    given = parser.parse_args()
    config = {"configurable": {"thread_id": uuid.uuid4().hex}}
    with SqliteSaver.from_conn_string(str(state_file("refunds-threads"))) as checkpointer:
        agent = VERSIONS[given.version](chat_model(), checkpointer)
        state = agent.invoke({"messages": [("user", given.request)]}, config)
        while pauses := state.get("__interrupt__"):
            decisions = [*map(decision, pauses[0].value["action_requests"])]
            state = agent.invoke(Command(resume={"decisions": decisions}), config)
    print(state["messages"][-1].text)
    print("Paid back so far:", shop.refunded())


if __name__ == "__main__":
    main()
