"""Reads how a reply ended and whether it was refused. Each provider has its own names for that."""

from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage

FinishReason = Literal["filtered", "paused", "cut", "calling", "broken", "stopped"]

FINISH_KEYS = ("finish_reason", "stop_reason", "done_reason", "stopReason")
_ENDINGS: dict[FinishReason, str] = {
    "filtered": "content_filter content_filtered refusal sensitive safety prohibited_content "
    "recitation guardrail_intervened",
    "paused": "pause_turn",
    "cut": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
    "calling": "tool_calls tool_call tool_use function_call malformed_function_call",
    "broken": "error failed cancelled incomplete other unexpected_tool_call too_many_tool_calls "
    "missing_thought_signature",
}
PROVIDER_CALLS = ("server_tool_use", "server_tool_call", "mcp_tool_use", "executable_code")
_OUR_CALLS = ("function_call", "tool_call", "invalid_tool_call", "custom_tool_call")


def blocks_of(message: BaseMessage) -> list[dict[str, Any]]:
    blocks = message.content if isinstance(message.content, list) else ()
    return [block for block in blocks if isinstance(block, dict)]


def answer_text(message: AIMessage) -> str:
    """The reply's text, without the parts that OpenAI marks as commentary."""
    if isinstance(message.content, str):
        return message.content
    kept = [b for b in message.content if isinstance(b, str) or b.get("phase") != "commentary"]
    return message.model_copy(update={"content": kept}).text


def ending_of(message: AIMessage) -> FinishReason | None:
    """How the reply ended, or None if the provider gave no reason."""
    metadata = message.response_metadata
    feedback = metadata.get("prompt_feedback")
    if isinstance(feedback, dict) and feedback.get("block_reason"):
        return "filtered"
    given = {str(metadata[key]).lower() for key in FINISH_KEYS if metadata.get(key)}
    # LangChain's "other" stands for any reason that it does not know, the harmless ones too.
    given |= {str(metadata.get("normalized_finish_reason", "other"))} - {"other"}
    for ending, reasons in _ENDINGS.items():
        if not given.isdisjoint(reasons.split()):
            return ending
    if message.text and not answer_text(message):
        return "paused"
    return "stopped" if given else None


def refusal_of(message: AIMessage) -> str | None:
    for holder in (message.additional_kwargs, *blocks_of(message)):
        if holder.get("refusal"):
            return str(holder["refusal"])
    filtered = ending_of(message) == "filtered"
    return "The provider's content filter stopped the reply." if filtered else None


def provider_calls(message: AIMessage) -> list[str]:
    """The name of the tool, for each call that the provider carried out itself."""
    names = []
    for block in blocks_of(message):
        kind = str(block.get("type"))
        if kind in PROVIDER_CALLS or (kind.endswith("_call") and kind not in _OUR_CALLS):
            names.append(str(block.get("name") or kind.removesuffix("_call")))
    grounding = grounding_of(message)
    if names or not (any(grounding.values()) or message.response_metadata.get("fetched_urls")):
        return names
    if grounding.get("web_search_queries") or grounding.get("search_entry_point"):
        return ["web_search"]
    sources = grounding.get("grounding_chunks") or ()
    return ["file_search" if any(s.get("retrieved_context") for s in sources) else "url_context"]


def grounding_of(message: AIMessage) -> dict[str, Any]:
    """What Gemini says of the searches and sources behind a reply."""
    grounding = message.response_metadata.get("grounding_metadata")
    return grounding if isinstance(grounding, dict) else {}
