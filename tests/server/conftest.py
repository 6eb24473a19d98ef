from contextlib import ExitStack

import httpx
import pytest
from fastapi.testclient import TestClient
from support.serving import serving

from checkrein import Agent, Later, Principal, Quota, ToolContext, ToolError, tool
from checkrein.server import create_app
from checkrein.testing import ScriptedModel
from checkrein.tools.builtin import ask_user

PEOPLE = {
    "ann": Principal("ann", "north"),
    "ben": Principal("ben", "north"),
    "nora": Principal("nora", "north", ["finance"]),
    "sam": Principal("sam", "north", ["finance"]),
    "lex": Principal("lex", "north", ["legal"]),
    "otto": Principal("otto", "north", ["operator"]),
    "namesake": Principal("ann", "south"),
    "wang": Principal("wang", "south", ["finance", "operator"]),
    "root": Principal("root", roles=["operator"]),
}


@tool(
    effect="write",
    approvers=["finance"],
    quotas=[Quota("refunds", most=500, of="amount")],
    undo=lambda action, ctx: ctx.deps.append(-action.args["amount"]),
)
def refund(order: str, amount: int, ctx: ToolContext) -> str:
    """Pay money back."""
    ctx.deps.append(amount)
    return "receipt 7"


@tool(effect="write", approvers=["legal"])
def sign(text: str) -> str:
    """Sign a contract."""
    return "signed"


@tool(effect="write", attempts=1)
def wire(account: int, ctx: ToolContext) -> str:
    """Wire money. The first answer is lost."""
    ctx.deps.append("wire")
    if ctx.deps.count("wire") == 1:
        raise ToolError("timeout")
    return "wired"


@tool(effect="write", approval=True)
def note(text: str) -> str:
    """Keep a note."""
    return "kept"


@tool(effect="write")
def export() -> Later:
    """Start an export."""
    return Later("An export")


class Site:
    """An agent on its server. `site.ann` is a client that is signed in as Ann."""

    people = PEOPLE
    tools = (refund, sign, wire, note, export, ask_user)

    def __init__(self, stack, agent, bank, **options):
        self.stack, self.agent, self.bank, self.url = stack, agent, bank, None
        self.app = create_app(
            agent,
            authenticate=lambda request: PEOPLE.get(request.headers.get("x-user")),
            deps_for=lambda principal: bank,
            **options,
        )

    def __getattr__(self, name):
        if self.url:
            client = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
            self.stack.callback(client.close)
        else:
            client = TestClient(self.app)
        client.headers["x-user"] = name
        setattr(self, name, client)
        return client

    def listen(self):
        """Serve on loopback, with the app's lifespan."""
        self.url = self.stack.enter_context(serving(self.app))
        return self

    def says(self, text="Help me.", thread="t", who="ann", **more):
        """Send a message, and return the thread once it has stopped."""
        client, path = getattr(self, who), f"/threads/{thread}"
        sent = client.post(f"{path}/messages", json={"text": text, **more})
        assert sent.status_code == 202, sent.text
        return [*self.agent.attach(thread, principal=PEOPLE[who])] and client.get(path).json()

    def calls(self, tool, who="ann", **args):
        """Ask for an action with no model, and return its id."""
        result = self.agent.call(tool, args, principal=PEOPLE[who], deps=self.bank)
        return [*result.pending, *result.actions][0].id


@pytest.fixture
def site(tmp_path, no_backoff):
    with ExitStack() as stack:

        def serve(
            script=(), *, storage=tmp_path / "runs.db", tools=Site.tools, agent=None, **options
        ):
            agent = agent or Agent(ScriptedModel(script), tools, writes="allow", storage=storage)
            return Site(stack, stack.enter_context(agent), [], **options)

        yield serve
