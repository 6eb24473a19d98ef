"""One reply of the embedded model, from the conversation to its last chunk."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata

from checkrein.models.listing import BoundTools
from checkrein.models.local.engine import Ask
from checkrein.models.local.grammar import grammar
from checkrein.models.local.process import WorkerEvent
from checkrein.models.local.prompt import Prompt, own_prompt
from checkrein.models.local.steering import steered
from checkrein.models.local.template import ChatTemplate
from checkrein.models.protocol import OPEN, Holdback, call_chunks, read_calls

# A grammar may end a reply with one of these. The engine stops only at the end of a turn, and
# would repeat them until its tokens run out.
_ENDS = ("<|endoftext|>", "<|end_of_text|>")


def write_reply(
    messages: Sequence[BaseMessage],
    offer: BoundTools,
    sampling: dict[str, Any],
    template: ChatTemplate,
    ask: Ask,
    report: Callable[[AIMessageChunk], None],
) -> None:
    """Report prose as it is written, and calls only once they are whole."""
    endings: list[WorkerEvent] = []
    stops = [*(sampling["stop_seqs"] or ()), *(end for end in _ENDS if end in template.tokens)]

    def generate(prompt: Prompt) -> str:
        """Run one prompt and report its prose. Return what was held back: calls, or a draft."""
        gate, draft = Holdback(prose=not prompt.tools), []

        def on_event(event: WorkerEvent) -> None:
            draft.append(event["text"])
            report(AIMessageChunk(content="" if prompt.draft else gate.feed(event["text"])))

        ending = ask(
            "generate",
            on_event,
            text=template.render(prompt.chat, prompt.tools if prompt.native else ()),
            grammar=grammar(prompt, template.tokens) if prompt.tools or prompt.prose else None,
            lean={OPEN[0]: prompt.lean} if prompt.tools and prompt.lean else {},
            **{**sampling, "stop_seqs": stops or None},
        )
        endings.append(ending)
        return "".join(draft) if prompt.draft else gate.held

    if template.is_smollm2:
        held = steered(messages, offer, generate)
        calls = read_calls(held)
    else:
        prompt = own_prompt(messages, offer, template)
        calls = prompt.calls(held := generate(prompt))

    # Callers size their next prompt by `input_tokens`, so the conversation is counted once.
    read, written = endings[0]["input_tokens"], sum(end["output_tokens"] for end in endings)
    finish = "tool_calls" if calls else endings[-1]["finish_reason"]
    last = AIMessageChunk(
        content="" if calls else held,
        tool_call_chunks=call_chunks(calls),
        usage_metadata=UsageMetadata(
            input_tokens=read, output_tokens=written, total_tokens=read + written
        ),
        response_metadata={"finish_reason": finish},
        chunk_position="last",
    )
    report(last)
