"""What context assembly sends, how much of it a provider can cache, and what it costs.

    python -m benchmarks.context [tau-airline.jsonl]

Tokens are counted by the embedded model's tokenizer, not by the estimate under test.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.speed.work import read_page
from benchmarks.tau_replay import Endpoint, Recording, schemas_of
from checkrein import Agent, Budget, tool
from checkrein.context.window import Window

from support.endpoint import Reply, calls, says  # isort: skip

Json = dict[str, Any]
TOKENIZER = Tokenizer.from_file(
    hf_hub_download("HuggingFaceTB/SmolLM2-1.7B-Instruct", "tokenizer.json")
).compile()


def prompt(request: Json) -> str:
    """The request as a chat template lays it out: tools first, then each message."""
    parts = [json.dumps(each["function"]) for each in request.get("tools", ())]
    for message in request["messages"]:
        asked = [c["function"] for c in message.get("tool_calls", ())]
        body = (message["content"] or "") + "".join(c["name"] + c["arguments"] for c in asked)
        parts.append(f"<|im_start|>{message['role']}\n{body}<|im_end|>")
    return "\n".join(parts)


def tokens(request: Json) -> int:
    return len(TOKENIZER.encode(prompt(request)).ids)


def shared_prefix(one: str, other: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def metered(reply: Callable[[Json], Reply], sizes: list[int]) -> Callable[[Json], Reply]:
    """Reports usage, as a provider does."""

    def respond(request: Json) -> Reply:
        sizes.append(size := tokens(request))
        response = reply(request)
        response.usage = {"prompt_tokens": size, "completion_tokens": 1, "total_tokens": size + 1}
        return response

    return respond


def timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    """The whole process's CPU, since part of the work is on other threads and nothing else runs."""

    async def wrapper(*args: Any) -> Any:
        started = time.process_time()
        result = await function(*args)
        times.append(time.process_time() - started)
        return result

    return wrapper


def long_task(server: Endpoint, rounds: int, window: int = 16_000) -> None:
    pages, sizes, planning, rendering = itertools.count(1), list[int](), [], []

    def reply(_: Json) -> Reply:
        page = next(pages)
        return calls(("read_page", {"page": page})) if page <= rounds else says("done")

    server.play(metered(reply, sizes))
    budget = Budget(steps=rounds + 1, calls=rounds, attempts=rounds)
    agent = Agent(
        server.model(),
        [tool(read_page, effect="read", outside=False)],
        window=window,
        budget=budget,
    )
    with (
        mock.patch.object(Window, "plan", timed(Window.plan, planning)),
        mock.patch.object(Window, "request", timed(Window.request, rendering)),
    ):
        assert agent.run("Read the report.").answer == "done"
    texts = [prompt(request) for request in server.requests]
    repeated = sum(itertools.starmap(shared_prefix, itertools.pairwise(texts)))
    steps = [1000 * sum(pair) for pair in zip(planning, rendering, strict=True)]
    quarters = [statistics.mean(steps[n : n + rounds // 4]) for n in range(0, rounds, rounds // 4)]
    print(f"{rounds} rounds")
    print(f"largest request: {max(sizes):,} tokens, in a window of {window:,}")
    print(f"prompt text that repeats the previous prefix: {repeated / sum(map(len, texts)):.1%}")
    print("assembly, ms per step by quarter:", *(f"{each:.2f}" for each in quarters))


def conversations(server: Endpoint, path: Path) -> None:
    recorded = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    schemas = schemas_of(recorded)
    for window in (1_000_000, 4_000):
        sizes, stops = list[int](), list[str]()
        for messages in (each["messages"] for each in recorded):
            recording = Recording(messages)
            server.play(metered(recording.reply, sizes))
            tools = [recording.tool(name, schema) for name, schema in schemas.items()]
            settings = {"instructions": messages[0]["content"], "window": window}
            with Agent(server.model(), tools, writes="allow", **settings) as agent:
                for text in (m["content"] for m in messages[:-1] if m["role"] == "user"):
                    if (stop := agent.run(text, thread_id="t").stop) != "answered":
                        stops.append(stop.value)
                        break
        print(
            f"window {window:,}: {sum(sizes):,} tokens in {len(sizes):,} requests, "
            f"largest {max(sizes):,}; other stops: {stops}"
        )


if __name__ == "__main__":
    with Endpoint() as endpoint:
        long_task(endpoint, 200)
        long_task(endpoint, 800)
        if len(sys.argv) > 1 and Path(sys.argv[1]).is_file():
            conversations(endpoint, Path(sys.argv[1]))
        else:
            print("No file of τ-bench conversations was given or found, so that part is left out.")
