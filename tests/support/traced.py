"""Runs whose traces hold something of everything."""

import time

from support.agents import scripted

from checkrein import Budget, Principal, TaskContract, ToolError, tool
from checkrein.testing import call

HOSTILE = (
    '</div></style><script>document.title="run"</script><img src=x onerror="document.title=1">'
    "\x1b[2J\x1b]0;title\x07\x9b31m\u202e[bold]{{ 7 * 7 }}"
)


def ticket(pace=0.0, **options):
    """An agent, and its result after parallel reads, a retry, a refusal and an approved write."""
    tries = []

    @tool(effect="read", outside=False, sensitive=["address"])
    def read_ticket(ticket: str) -> dict:
        """Read one support ticket, with its customer."""
        time.sleep(2 * pace)
        return {
            "text": "水壶用了三天就漏水，想退货",
            "phone": "13912345678",
            "address": "望京街9号",
        }

    @tool(effect="read", outside=False)
    def lookup_policy(query: str) -> str:
        """Search the returns policy for a clause."""
        time.sleep(5 * pace)
        return "第4.2条：质量问题可在三十天内退货，运费由商家承担。"

    @tool(effect="read", outside=False, authorize=lambda who, args: args["shop"] == who.tenant)
    def find_order(shop: str, number: int) -> dict:
        """Find an order of one shop by its number."""
        time.sleep(pace)
        tries.append(number)
        if len(tries) == 1:
            raise ToolError("unavailable", "The order service is restarting.")
        return {"item": "电热水壶", "paid": "199.00", "days_ago": 6}

    @tool(effect="write")
    def send_notice(ticket: str, text: str) -> str:
        """Send a notice to the ticket's customer."""
        time.sleep(3 * pace)
        return "sent"

    replies = iter(
        [
            [
                call("read_ticket", ticket="T-1024"),
                call("lookup_policy", query="质量问题 退货"),
                call("find_order", shop="shop-1", number=88),
                call("find_order", shop="shop-2", number=88),
            ],
            call("send_notice", ticket="T-1024", text="您的退货已受理，运费由我们承担。"),
            "订单在六天前付款 [S3]，符合第4.2条 [S2]，可以退货。已通知客户，取件地址是望京街9号。",
        ]
    )
    agent, _ = scripted(
        lambda _: time.sleep(6 * pace) or next(replies),
        *(read_ticket, lookup_policy, find_order, send_notice),
        writes="ask",
        contract=TaskContract(cite=True),
        budget=Budget(steps=8, calls=6, attempts=12, seconds=60, tokens=8000),
        principal=Principal("li", "shop-1"),
        **options,
    )
    paused = agent.run("处理工单 T-1024：判断能否退货，并通知客户。", thread_id="t")
    return agent, agent.resume("t", approve=[paused.pending[0].id], approver="王经理")


def echoing(texts, request="Go.", **options):
    """An agent, and its result after one call for each text."""

    @tool(effect="read", outside=False)
    def echo(text: str) -> str:
        """Say the same words back, unchanged."""
        return text

    script = [*(call("echo", text=text) for text in texts), texts[-1]]
    many = len(script)
    budget = Budget(steps=many, calls=many, attempts=many, repeats=many, seconds=3000)
    agent, _ = scripted(script, echo, budget=budget, **options)
    return agent, agent.run(request, thread_id="t")
