"""Replay conversations that gpt-4o really had, to see that no guard stops honest work.

    python benchmarks/tau_replay.py tau-airline.jsonl [--stream]

The file holds τ-bench airline runs (Sierra, MIT), one JSON object with `task_id`, `trial` and
`messages` on each line. The recorded replies come from a loopback server, the tools give the
recorded results, and the agent has its default settings with `writes="allow"`. The tools read the
airline's own records, so they are declared `outside=False`.
"""

import argparse
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checkrein import Agent, Result, tool

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.endpoint import Endpoint, Reply, says

Json = dict[str, Any]
WRITES = ("book_", "cancel_", "update_", "send_", "transfer_")
TYPES = {str: "string", int: "integer", float: "number", list: "array", dict: "object"}
END = "The recording ends here."


def calls_of(messages: list[Json]) -> list[tuple[str, Json]]:
    sent = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    return [(call["name"], json.loads(call["arguments"])) for call in sent]


def schemas_of(conversations: list[Json]) -> dict[str, Json]:
    """The file has no tool definitions, so each is taken from the arguments that were sent."""
    properties: dict[str, Json] = {}
    for conversation in conversations:
        for name, args in calls_of(conversation["messages"]):
            found = {key: {"type": TYPES[type(value)]} for key, value in args.items()}
            properties.setdefault(name, {}).update(found)
    return {name: {"type": "object", "properties": each} for name, each in properties.items()}


@dataclass
class Recording:
    """Plays both the model and the tools of one conversation."""

    messages: list[Json]
    at: int = 0  # the message that was last played
    ran: list[tuple[str, Json]] = field(default_factory=list)

    def reply(self, _: Json) -> Reply:
        roles = [message["role"] for message in self.messages]
        if "assistant" not in roles[self.at + 1 :]:
            return says(END, usage=None)
        self.at = roles.index("assistant", self.at + 1)
        message = self.messages[self.at]
        finish = "tool_calls" if message.get("tool_calls") else "stop"
        return Reply(message, finish, usage=None, piece=16)

    def tool(self, name: str, schema: Json) -> Any:
        def run(**args: Any) -> str:
            self.ran.append((name, args))
            return str(self.messages[self.at + 1]["content"])

        return tool(
            run,
            effect="write" if name.startswith(WRITES) else "read",
            outside=False,
            name=name,
            description=f"The airline's {name.replace('_', ' ')} tool, as it was recorded.",
            args_schema=schema,
        )


def replay(messages: list[Json], schemas: dict[str, Json], server: Endpoint, stream: bool) -> str:
    """What went otherwise than in the recording, or "" if nothing did."""
    recording = Recording(messages)
    server.play(recording.reply)
    tools = [recording.tool(name, schema) for name, schema in schemas.items()]
    wanted = calls_of(messages)
    policy = messages[0]["content"]
    with Agent(server.model("gpt-4o"), tools, instructions=policy, writes="allow") as agent:
        for message in messages[:-1]:
            if message["role"] != "user":
                continue
            result: Result[Any]
            if stream:
                result = list(agent.stream(message["content"], thread_id="t"))[-1].result
            else:
                result = agent.run(message["content"], thread_id="t")
            if result.stop != "answered":
                return f"{result.stop} after {len(recording.ran)} of {len(wanted)} calls"
            if result.answer not in (END, (messages[recording.at]["content"] or "").strip()):
                return "an answer was changed"
    return "" if recording.ran == wanted else f"ran {len(recording.ran)} of {len(wanted)} calls"


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--stream", action="store_true", help="stream every reply")
    options = parser.parse_args()
    if not options.path.is_file():
        parser.error(f"{options.path} is not there. Give the path of the recorded conversations.")
    lines = options.path.read_text(encoding="utf-8-sig").split("\n")
    conversations = [json.loads(line) for line in lines if line.strip()]
    schemas = schemas_of(conversations)
    faithful = 0
    with Endpoint() as server:
        for each in conversations:
            if difference := replay(each["messages"], schemas, server, options.stream):
                print(f"task {each['task_id']}, trial {each['trial']}: {difference}")
            faithful += not difference
    print(f"{faithful} of {len(conversations)} conversations ran every call once and in order")


if __name__ == "__main__":
    main()
