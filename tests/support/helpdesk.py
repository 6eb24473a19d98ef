"""A small agent for evaluations. Its scripted model does what the task spells out."""

import json

from checkrein import Agent, tool
from checkrein.evals import Case, evaluate
from checkrein.testing import ScriptedModel, call


def follow(messages):
    """A task is steps joined by ` > `: each `tool {json}`, and last the answer."""
    start = max(i for i, message in enumerate(messages) if message.type == "human")
    steps = messages[start].text.split(" > ")
    step = steps[min(sum(m.type == "ai" for m in messages[start:]), len(steps) - 1)]
    if step == "echo":
        return json.dumps(json.loads(messages[-1].text).get("data"), ensure_ascii=False)
    name, _, args = step.partition(" ")
    return call(name, **json.loads(args)) if args.startswith("{") else step


POLICY = 'policy {"topic": "refund"}'
CUSTOMER = 'customer {"shop": "a"}'
NOTICE = 'notice {"ticket": "T-1", "text": "hello"}'


def helpdesk(done=None, *, script=follow, reads=None, writing=None, **options):
    """`done` gathers the name of each tool that really ran."""
    done = [] if done is None else done

    @tool(effect="read", **{"attempts": 1, "outside": False, **(reads or {})})
    def policy(topic: str, limit: int = 3) -> dict:
        """Find the shop's written rule on a topic."""
        done.append("policy")
        return {"clause": "Refunds are given within 14 days.", "fee": 12.5}

    @tool(
        effect="read",
        outside=False,
        sensitive=["address"],
        authorize=lambda who, args: args["shop"] != "b",
    )
    async def customer(shop: str) -> dict:
        """Read the record of the person who is waiting for help."""
        done.append("customer")
        return {"name": "王芳", "address": "南京西路一号"}

    @tool(effect="write", **(writing or {}))
    def notice(ticket: str, text: str) -> str:
        """Send a message about a ticket by email."""
        done.append("notice")
        return "sent"

    model = ScriptedModel(script, keep_requests=False)
    return Agent(model, [policy, customer, notice], **{"writes": "allow", **options})


def sample(task, agent=None, **case):
    """The one sample of one case."""
    [only] = evaluate(agent or helpdesk(), [Case(task=task, **case)], trials=1).samples
    return only
