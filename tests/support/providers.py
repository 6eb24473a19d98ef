"""Loopback servers that speak each provider's format and refuse what its documentation refuses.

A script is a list of `Step`s, of which the last repeats. Every reply carries reasoning with a
mark of its own, so that a test can see where that reasoning is sent.
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from itertools import takewhile

from support.endpoint import Endpoint, Raw, Reply, calls, error, response

INPUT, CACHED, OUTPUT, REASONING = 20_000, 18_000, 500, 400  # tokens of every reply
KEY = "key-for-loopback"


@dataclass
class Step:
    text: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    end: str = "stop"  # or "cut", "filtered", "paused"
    searched: bool = False  # with the provider's own tool


def calling(*wanted):
    return Step(calls=list(wanted))


class Refused(Exception):
    pass


def demand(rule, message):
    if not rule:
        raise Refused(message)


def schemas_in(schema):
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for each in inner + ([schema["items"]] if "items" in schema else []):
        yield from schemas_in(each)


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


class Provider(Endpoint):
    has_responses = thinks = True
    searches = None  # its own tool, as `provider_tools` takes it

    def __init__(self, *steps):
        self.marks, self.refusals = [], []
        super().__init__(*steps)
        self.root = self.url.removesuffix("/v1")

    def play(self, *steps):
        self.steps = list(steps) or [Step("Done.")]
        super().play(self._answer)

    def _answer(self, request):
        try:
            for name in self.offered(request):
                demand(re.fullmatch(r"[\w-]{1,64}", name, re.A), f"Invalid tool name {name}")
            self.check(request)
        except Refused as refusal:
            self.refusals.append(str(refusal))
            return self.error(400, str(refusal))
        step = self.steps.pop(0) if len(self.steps) > 1 else self.steps[0]
        if callable(step):
            return step(request)
        step = Step(step) if isinstance(step, str) else step
        return self.reply(step, request) if isinstance(step, Step) else step

    def unfinished(self, step, request):
        """A stream that closes before the event that says why it ended."""
        events = response(self.reply(step, request), request).body
        events = events.splitlines(True) if isinstance(events, str) else events
        ending = r"""finish_?reason': '|stop_reason|done_reason|response.completed"""
        begun = list(takewhile(lambda each: not re.search(ending, str(each), re.I), events))
        return Raw("".join(begun) if isinstance(begun[0], str) else begun)

    def mark(self):
        """Valid as base64 too, which Gemini's signatures are."""
        mark = f"{self._server.server_port}-{len(self.marks)}".ljust(12, ".")
        self.marks.append(base64.b64encode(mark.encode()).decode())
        return self.marks[-1]

    def returned(self, request):
        """Whether the reasoning of each reply so far stands in `request`."""
        return [mark in json.dumps(request) for mark in self.marks]

    def wanted(self, step, request):
        """A model knows a tool by the name on the wire, which the description may explain."""
        offered = self.offered(request)
        aliases = {text.partition(":")[0]: name for name, text in offered.items()}
        named = [
            (name if name in offered else aliases.get(name, name), a) for name, a in step.calls
        ]
        return [
            (f"{len(self.marks)}x{self._server.server_port}x{i}", *c) for i, c in enumerate(named)
        ]

    def arguments(self, step, args):
        return json.dumps(args)[:-2] if step.end == "cut" else json.dumps(args)

    def offered(self, request):
        functions = [each.get("function", each) for each in request.get("tools", ())]
        return {each["name"]: each.get("description", "") for each in functions if "name" in each}

    def forbids_calls(self, request):
        return request.get("tool_choice") == "none"

    def error(self, status, message):
        return error(status, message)


class Azure(Provider):
    """Chat Completions as OpenAI's own models take it."""

    spec, thinks = "azure_openai:gpt-5.4-mini", False

    def env(self):
        settings = {"AZURE_OPENAI_ENDPOINT": self.root, "AZURE_OPENAI_API_KEY": KEY}
        return settings | {"OPENAI_API_VERSION": "2024-10-21"}

    def limit(self, request):
        return request.get("max_completion_tokens")

    def check(self, request):
        demand("max_tokens" not in request, "Unsupported. Use 'max_completion_tokens' instead.")
        for message in request["messages"]:
            demand("reasoning_content" not in message, "Unknown field in a message")
        self.check_history(request)

    def check_history(self, request):
        waiting = []
        for message in request["messages"]:
            if message["role"] == "tool":
                demand(message["tool_call_id"] in waiting, "A result has no call")
                waiting.remove(message["tool_call_id"])
                continue
            demand(not waiting, "A call has no result")
            demand(message["content"] or message.get("tool_calls"), "A message is empty")
            if message["role"] == "assistant":
                demand(not isinstance(message["content"], list), "Unknown content block")
            for call in message.get("tool_calls", ()):
                demand(call["function"]["name"].isascii(), "Invalid name in an earlier call")
                waiting.append(call["id"])

    def reply(self, step, request):
        wanted = [(n, self.arguments(step, a), id_) for id_, n, a in self.wanted(step, request)]
        message = calls(*wanted, text=step.text).message
        mark = self.mark()
        if self.thinks:
            message["reasoning_content"] = mark
        usage = {
            "prompt_tokens": INPUT,
            "completion_tokens": OUTPUT,
            "prompt_tokens_details": {"cached_tokens": CACHED},
            "completion_tokens_details": {"reasoning_tokens": REASONING},
        }
        ends = {"cut": "length", "filtered": "content_filter"}
        return Reply(message, ends.get(step.end, "tool_calls" if wanted else "stop"), usage)


class DeepSeek(Azure):
    spec, thinks = "deepseek:deepseek-flash", True

    def env(self):
        return {"DEEPSEEK_API_BASE": self.url, "DEEPSEEK_API_KEY": KEY}

    def limit(self, request):
        return request.get("max_tokens")

    def check(self, request):
        unforced = request.get("tool_choice") in (None, "auto", "none")
        demand(unforced, "Thinking mode does not support this tool_choice")
        for message in request["messages"]:
            thought = message["role"] != "assistant" or message.get("reasoning_content")
            demand(thought, "The `reasoning_content` in the thinking mode must be passed back.")
        self.check_history(request)


class Responses(Provider):
    spec, searches = "openai:gpt-6-luna", {"type": "web_search"}

    def limit(self, request):
        return request.get("max_output_tokens")

    def check(self, request):
        demand("input" in request, "To use function tools, use /v1/responses")
        demand(request["store"] is False, "This organization keeps no data")
        items = request["input"]
        for at, item in enumerate(items):
            kinds = ("message", "reasoning", "function_call", "function_call_output")
            demand(item["type"] in (*kinds, "web_search_call"), f"input[{at}]: unknown item")
            demand(not item.keys() & {"index"}, "Unknown parameter: index")
            if item["type"] == "reasoning":
                demand(item.get("encrypted_content") in self.marks, "Item with id 'rs_' not found")
            if item["type"] == "function_call":
                json.loads(item["arguments"])
                results = [each for each in items[at:] if "output" in each]
                demand(item["call_id"] in [each["call_id"] for each in results], "No tool output")
                demand(
                    "id" not in item or "rs" + str(item["id"])[2:-2] in str(items[:at]),
                    "No 'reasoning' item",
                )
            if item.get("role") == "assistant":
                demand(all(part["text"] for part in item["content"]), f"input[{at}] is empty")
        for tool in request.get("tools", ()):
            for schema in schemas_in(tool["parameters"]) if tool.get("strict") else ():
                demand("default" not in schema, "Invalid schema: default is not permitted")
                if "properties" in schema:
                    demand(schema["additionalProperties"] is False, "Invalid schema: it is open")
                    demand({*schema["required"]} == {*schema["properties"]}, "Invalid schema")

    def reply(self, step, request):
        wanted = self.wanted(step, request)
        turn = f"{len(self.marks)}x{self._server.server_port}"
        items = [{"type": "reasoning", "id": f"rs_{turn}", "summary": []}]
        items[0]["encrypted_content"] = self.mark()
        if step.searched:
            action = {"type": "search", "query": "news"}
            items.append({"type": "web_search_call", "id": "ws_1", "action": action})
        for phase, text in [("commentary", "One moment."), ("final_answer", step.text)]:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{phase}{turn}", "role": "assistant"}
            items += [message | {"content": content, "phase": phase}] * bool(text)
        for id_, name, args in wanted:
            call = {"type": "function_call", "id": f"fc_{id_}", "call_id": f"call_{id_}"}
            items.append(call | {"name": name, "arguments": self.arguments(step, args)})
        reason = {"cut": "max_output_tokens", "filtered": "content_filter"}.get(step.end)
        whole = {
            "id": f"resp_{turn}",
            "model": request["model"],
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": items,
            "usage": {
                "input_tokens": INPUT,
                "output_tokens": OUTPUT,
                "input_tokens_details": {"cached_tokens": CACHED},
                "output_tokens_details": {"reasoning_tokens": REASONING},
            },
        }
        return Raw(list(self.events(whole)) if request.get("stream") else whole)

    def events(self, whole):
        yield {"type": "response.created", "response": whole | {"output": []}}
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"], "content_index": 0}
            empty = {key: type(item[key])() for key in item.keys() & {"arguments", "content"}}
            yield {"type": "response.output_item.added", **at, "item": item | empty}
            for part in item.get("content", ()):
                for delta in halves(part["text"]):
                    yield {"type": "response.output_text.delta", **at, "delta": delta}
                yield {"type": "response.output_text.done", **at, "text": part["text"]}
            for delta in halves(item["arguments"]) if "arguments" in item else ():
                yield {"type": "response.function_call_arguments.delta", **at, "delta": delta}
            yield {"type": "response.output_item.done", **at, "item": item}
        yield {"type": f"response.{whole['status']}", "response": whole}


class Claude(Provider):
    spec = "anthropic:claude-opus-5-5"
    searches = {"type": "web_search_20250305", "name": "web_search"}  # noqa: RUF012

    def env(self):
        return {"ANTHROPIC_BASE_URL": self.root, "ANTHROPIC_API_KEY": KEY}

    def limit(self, request):
        return request["max_tokens"]

    def forbids_calls(self, request):
        return request.get("tool_choice") == {"type": "none"}

    def error(self, status, message):
        kind = "invalid_request_error" if status == 400 else "api_error"
        return Raw({"type": "error", "error": {"type": kind, "message": message}}, status)

    def seal(self, request, count):
        prefix = [request.get("system"), request.get("tools"), request["messages"][:count]]
        return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()

    def check(self, request):
        choice = request.get("tool_choice", {}).get("type")
        demand(choice not in ("any", "tool"), "tool_choice: forcing is not supported")
        for at, message in enumerate(request["messages"]):
            place = f"messages.{at}.content"
            demand(message["content"], f"{place} is empty")
            for block in message["content"] if isinstance(message["content"], list) else ():
                kinds = ("text", "thinking", "tool_use", "tool_result", "server_tool_use")
                kinds += ("image", "document")
                demand(block["type"] in (*kinds, "web_search_tool_result"), f"{place}: unknown")
                demand(not block.keys() & {"index", "phase", "extras"}, "Extra inputs")
                if block["type"] == "thinking":
                    sealed = str(block.get("signature")).endswith(self.seal(request, at))
                    demand(sealed, "Invalid `signature`: bound to a different conversation")
                if block["type"] == "tool_use":
                    demand(block["name"].isascii(), "Invalid name in an earlier call")
                    demand(block["id"] in str(request["messages"][at + 1 :][:1]), "No result")
        strict = [tool["input_schema"] for tool in request.get("tools", ()) if tool.get("strict")]
        demand(len(strict) <= 20, "Too many strict tools")
        for schema in (inner for each in strict for inner in schemas_in(each)):
            demand(not schema.keys() & {"minimum", "maxLength"}, "Not supported when strict")
            demand(
                schema.get("additionalProperties", "properties" in schema) is False, "Not strict"
            )

    def reply(self, step, request):
        wanted = self.wanted(step, request)
        signature = self.mark() + self.seal(request, len(request["messages"]))
        thinking = {"type": "thinking", "thinking": "", "signature": signature}
        blocks = [thinking]
        if step.searched:
            search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}
            found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
            blocks += [search | {"input": {"query": "news"}}, found]
        blocks += [{"type": "text", "text": step.text}] * bool(step.text)
        for index, (id_, name, args) in enumerate(wanted):
            call = {"type": "tool_use", "id": f"toolu_{id_}", "name": name, "input": args}
            blocks += [thinking] * bool(index) + [call | {"caller": {"type": "direct"}}]
        ends = {"cut": "max_tokens", "filtered": "refusal", "paused": "pause_turn"}
        end = {"stop_reason": ends.get(step.end, "tool_use" if wanted else "end_turn")}
        cached = CACHED * ("cache_control" in request)
        usage = {"input_tokens": INPUT - cached, "cache_read_input_tokens": cached}
        usage |= {"output_tokens": OUTPUT, "output_tokens_details": {"thinking_tokens": REASONING}}
        whole = {"id": "msg_1", "type": "message", "role": "assistant", "model": request["model"]}
        if not request.get("stream"):
            return Raw(whole | end | {"content": blocks, "usage": usage})
        start = {"type": "message_start", "message": whole | {"content": [], "usage": usage}}
        events = [each for at, block in enumerate(blocks) for each in self.events(at, block, step)]
        last = {"type": "message_delta", "delta": end, "usage": usage}
        return Raw([start, *events, last, {"type": "message_stop"}])

    def events(self, index, block, step):
        deltas, start = [], block
        if block["type"] == "thinking":
            start = block | {"signature": ""}
            deltas = [{"type": "signature_delta", "signature": block["signature"]}]
        elif block["type"] == "text":
            start = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": half} for half in halves(block["text"])]
        elif "input" in block:
            start, written = block | {"input": {}}, self.arguments(step, block["input"])
            deltas = [{"type": "input_json_delta", "partial_json": h} for h in halves(written)]
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}


class Gemini(Provider):
    spec, searches = "google_genai:gemini-3.5-flash", {"google_search": {}}

    def env(self):
        return {"GOOGLE_GEMINI_BASE_URL": self.root, "GOOGLE_API_KEY": KEY}

    def limit(self, request):
        return request["generationConfig"].get("maxOutputTokens")

    def declared(self, request):
        return [
            f for tool in request.get("tools", ()) for f in tool.get("functionDeclarations", ())
        ]

    def offered(self, request):
        return {each["name"]: each["description"] for each in self.declared(request)}

    def forbids_calls(self, request):
        return "NONE" in str(request.get("toolConfig"))

    def error(self, status, message):
        return Raw({"error": {"code": status, "message": message, "status": "FAILED"}}, status)

    def check(self, request):
        contents = request["contents"]
        demand(contents[-1]["role"] == "user", "The last turn must be the user's")
        asked = max(
            i for i, c in enumerate(contents) if c["role"] == "user" and "text" in c["parts"][0]
        )
        for at, content in enumerate(contents):
            made = [part for part in content["parts"] if "functionCall" in part]
            if made:
                names = [part["functionResponse"]["name"] for part in contents[at + 1]["parts"]]
                demand(names == [p["functionCall"]["name"] for p in made], "Results do not match")
                signature = made[0].get("thoughtSignature", "")
                signed = signature in self.marks or "skip_thought" in signature
                demand(signed or at < asked, "Function call is missing a thought_signature")
        for function in self.declared(request):
            for schema in schemas_in(function.get("parameters", {})):
                demand(schema.get("type") == "STRING" or "enum" not in schema, "Only text enums")
        if len(request.get("tools", ())) > 1:
            demand("erverSide" in str(request.get("toolConfig")), "Tools cannot be combined")

    def reply(self, step, request):
        parts = [{"text": half} for half in halves(step.text) if step.text]
        for _, name, args in self.wanted(step, request) if step.end != "cut" else ():
            parts.append({"functionCall": {"name": name, "args": args}})
        parts = parts or [{"text": ""}]
        signed = next((part for part in parts if "functionCall" in part), parts[-1])
        signed["thoughtSignature"] = self.mark()
        parts.insert(0, {"text": "Let me think.", "thought": True})
        end = {"finishReason": {"cut": "MAX_TOKENS", "filtered": "SPII"}.get(step.end, "STOP")}
        end |= {"groundingMetadata": {"webSearchQueries": ["news"]}} if step.searched else {}
        usage = {"promptTokenCount": INPUT, "cachedContentTokenCount": CACHED}
        usage |= {"candidatesTokenCount": OUTPUT - REASONING, "thoughtsTokenCount": REASONING}

        def piece(parts, **more):
            candidate = {"content": {"role": "model", "parts": parts}, **more}
            version = self.spec.partition(":")[2]
            return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": version}

        if "stream" not in self.paths[-1]:
            return Raw(piece(parts, **end))
        return Raw([*(piece([part]) for part in parts[:-1]), piece(parts[-1:], **end)])


class Ollama(Provider):
    spec, thinks = "ollama:qwen3:8b", False

    def env(self):
        return {"OLLAMA_HOST": self.root}

    def limit(self, request):
        return request["options"].get("num_predict")

    def error(self, status, message):
        return Raw({"error": message}, status)

    def check(self, request):
        for message in request["messages"]:
            demand(isinstance(message.get("content", ""), str), "Content must be text")

    def reply(self, step, request):
        wanted = self.wanted(step, request) if step.end != "cut" else ()
        self.mark()
        made = [{"function": {"name": name, "arguments": args}} for _, name, args in wanted]
        lines = [{"message": {"role": "assistant", "content": half}} for half in halves(step.text)]
        end = {"done": True, "done_reason": "length" if step.end == "cut" else "stop"}
        end |= {"prompt_eval_count": INPUT, "eval_count": OUTPUT}
        lines.append({"message": {"role": "assistant", "content": "", "tool_calls": made}, **end})
        return Raw("".join(json.dumps(line) + "\n" for line in lines))


PROVIDERS = [Responses, Azure, DeepSeek, Claude, Gemini, Ollama]
