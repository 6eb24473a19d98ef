"""Reads a redacted ticket, classifies it, cites a policy clause and drafts a reply."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from checkrein import Agent, Budget, Principal, TaskContract, ToolContext, tool
from checkrein.models import default_model
from checkrein.redaction import redact_text
from checkrein.tools.builtin import calculator
from examples.tickets import desk

Ticket = Annotated[str, Field(pattern=r"^T-\d+$")]
Words = Annotated[str, Field(description="The customer's whole message.")]


class Draft(BaseModel):
    clause: str = Field(description="The policy clause's number.")
    quote: str = Field(min_length=10, description="The clause's exact words.")
    source: str = Field(description="The id of the result that holds the clause.")
    category: Literal["return", "delivery", "warranty"]
    reply: str = Field(description='One sentence to the customer, starting "Dear customer".')

    @model_validator(mode="after")
    def quotes_the_policy(self) -> Self:
        if self.quote not in desk.POLICY.get(self.clause, ""):
            raise ValueError("Quote a clause exactly as lookup_policy gives it")
        return self


def own_shop(principal: Principal, args: dict[str, Any]) -> bool:
    return desk.ticket(args["ticket"]).get("shop", "") == principal.tenant


@tool(effect="read", roles="support", authorize=own_shop, outside=True)
def read_ticket(ticket: Ticket) -> dict[str, str]:
    """Read what the customer wrote in a support ticket."""
    text = redact_text(desk.ticket(ticket)["text"])
    return {"customer_wrote": text, "next_step": "lookup_policy"}  # or a small model reads again


@tool(effect="read", outside=False, timeout=5, attempts=2)
def lookup_policy(query: Words) -> list[dict[str, str]]:
    """Find the shop's policy clauses for a customer's problem, in English or Chinese."""
    return desk.clauses(query)


@tool(effect="write", roles="sender", authorize=own_shop, honours_key=True)
def send_notice(ticket: Ticket, text: str, ctx: ToolContext) -> str:
    """Send a notice to a ticket's customer. Only when the user asks to send one."""
    return desk.post(ticket, text, key=ctx.idempotency_key)


agent = Agent(
    default_model(),
    tools=[read_ticket, lookup_policy, calculator, send_notice],
    instructions=(
        "You work at a shop's help desk. To draft a reply, call read_ticket, "
        "then lookup_policy with the customer's problem, then final_answer."
    ),
    tool_choice="required",
    output=Draft,
    contract=TaskContract(cite=True, on_empty="handoff", empty_tries=2),
    budget=Budget(steps=6, calls=8, seconds=300),
    writes="ask",
    principal=Principal("demo", tenant="north", roles={"support", "sender"}),
)
graph = agent.server_graph
