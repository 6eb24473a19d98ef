"""An agent with the three tools of `replies.py`, in front of a scripted endpoint."""

import json

from pydantic import Field
from support.endpoint import Endpoint

from checkrein import Agent, tool

DEFAULTS = {
    "get_weather": {"date": "today"},
    "search_knowledge": {"k": 3, "tags": []},
    "list_cities": {},
}


class Desk:
    """`ran` holds the calls that really ran, without the arguments that were left at default."""

    def __init__(self):
        self.server = Endpoint()
        self.ran = []

        @tool(effect="read", outside=False)
        def get_weather(city: str, date: str = "today") -> str:
            """Give the weather forecast for one city on one day."""
            return self._note("get_weather", city=city, date=date)

        @tool(effect="read", outside=False)
        def search_knowledge(
            query: str,
            k: int = Field(default=3, ge=1, le=10),
            tags: list[str] = [],  # noqa: B006
        ) -> str:
            """Search the company's knowledge base for passages."""
            return self._note("search_knowledge", query=query, k=k, tags=tags)

        @tool(effect="read", outside=False)
        def list_cities() -> str:
            """List every city for which there is a forecast."""
            return self._note("list_cities")

        self.tools = [get_weather, search_knowledge, list_cities]

    def agent(self, *script, model=None, **settings):
        self.server.play(*script)
        self.ran.clear()
        return Agent(model or self.server.model(), settings.pop("tools", self.tools), **settings)

    def run(self, *script, stream=False, **settings):
        """The result of one task. `shown` is the text that streamed, by step."""
        with self.agent(*script, **settings) as agent:
            self.shown = {}
            if not stream:
                return agent.run("Help me.")
            for event in agent.stream("Help me."):
                if event.type == "text":
                    self.shown[event.step] = self.shown.get(event.step, "") + event.text
            return event.result

    def sent(self, role, request=-1):
        return [m for m in self.server.requests[request]["messages"] if m["role"] == role]

    def assert_valid_histories(self):
        """Each request answers each call once, straight after it, and replays valid JSON."""
        for request in self.server.requests:
            waiting, seen = [], []
            for message in request["messages"]:
                if message["role"] == "tool":
                    assert message["tool_call_id"] == waiting.pop(0)
                    assert message["content"]
                    continue
                assert not waiting
                assert message["content"] or message.get("tool_calls")
                for call in message.get("tool_calls", ()):
                    assert isinstance(json.loads(call["function"]["arguments"]), dict)
                    assert call["id"] and call["id"] not in seen
                    waiting.append(call["id"])
                    seen.append(call["id"])
            assert not waiting

    def _note(self, name, **args):
        given = {key: value for key, value in args.items() if DEFAULTS[name].get(key) != value}
        self.ran.append((name, given))
        return f"{name} found {json.dumps(given, ensure_ascii=False)}"
