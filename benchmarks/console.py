"""Usage: python -m benchmarks.console [--actions N] [--streams N] [--postgres]

Stores many actions, and times the requests of each page of the console over loopback. Then it opens
many event streams, and counts the statements that the database gets while they are idle.
The actions are copies of real ones, made by SQL, four to a task and spread over 20 tenants.
With `--postgres`, it uses a new database on the server in $CHECKREIN_TEST_POSTGRES.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from fastapi import Request

from benchmarks import overview
from checkrein import Agent, Principal, Quota, Storage, tool
from checkrein.server import create_app
from checkrein.testing import ScriptedModel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.postgres import empty_database
from support.serving import serving

TENANT, DAYS, IDLE_SECONDS = "tenant-1", 30, 5
PEOPLE = {
    "user": Principal("ann", TENANT),
    "approver": Principal("nora", TENANT, ["finance"]),
    "lawyer": Principal("lex", TENANT, ["legal"]),
    "operator": Principal("otto", TENANT, ["operator"]),
    "root": Principal("root", roles=["operator"]),
}
OWNERS = """UPDATE rein_tasks SET owner = '[' || tenant || ', "user-' || (seq % 5000) || '"]'"""
COPIES = """INSERT INTO rein_calls (id, thread, task, step, own_task, own_step, tenant, tool,
        effect, asked, fingerprint, status, claims, approver, created, updated, body)
    SELECT 'action-' || t.seq || '-' || column1, t.thread, t.id, column1, t.id, column1, t.tenant,
        'refund', 'write', 1, '',
        CASE WHEN t.seq % 499 = 0 THEN 'pending' WHEN t.seq % 997 = 0 THEN 'unknown'
            WHEN t.seq % 13 = 0 THEN 'rejected' WHEN t.seq % 29 = 0 THEN 'not_done'
            WHEN t.seq % 31 = 0 THEN 'expired' ELSE 'done' END,
        1, 'nora', t.updated, t.updated, replace(?, 'ORDER', 'N-' || t.seq)
    FROM rein_tasks AS t CROSS JOIN (VALUES (1), (2), (3), (4)) AS four
    WHERE t.seq > ? AND t.seq <= ? ORDER BY t.seq"""


@tool(effect="write", approvers=["finance"], quotas=[Quota("refunds", most=10**6, of="amount")])
def refund(order: str, amount: int, reason: str) -> str:
    """Pay money back."""
    return "paid"


@tool(effect="write", approvers=["legal"])
def sign(contract: str) -> str:
    """Sign a contract. No stored action is of this tool."""
    return "signed"


def fill(agent: Agent[Any], actions: int) -> str:
    """Store the actions, and return the id of a real one."""
    database, tasks = agent.storage._database, actions // 4
    overview.fill(agent.storage, tasks, DAYS, 20)
    database.rows(OWNERS)
    args = {"order": "ORDER", "amount": 49, "reason": "The kettle arrived cracked."}
    [real] = agent.call("refund", args, principal=PEOPLE["user"]).pending
    [(body,)] = database.rows("SELECT body FROM rein_calls")
    database.rows("UPDATE rein_calls SET created = 0")  # it is the oldest
    for first in range(0, tasks, overview.BATCH):
        database.rows(COPIES, (body, first, min(first + overview.BATCH, tasks)))
    return real.id


def pages(action: str) -> dict[str, tuple[str, list[str]]]:
    """For each page: who opens it, and its requests."""
    ended = "&".join(f"status={each}" for each in ("done", "rejected", "not_done", "unknown"))
    inbox = ["/actions?status=pending", f"/actions?order=newest&limit=8&{ended}"]
    history, old = "/actions?order=newest", time.time() - (DAYS - 2) * 86_400
    return {
        "Inbox of an approver, 50 cards with quotas": ("approver", inbox),
        "Inbox of an approver who may decide none": ("lawyer", inbox),
        "Inbox of a user": ("user", inbox),
        "Needs attention, all tenants": ("root", ["/unsettled", "/stalled"]),
        "History, one tenant": ("operator", [history]),
        "History, all tenants": ("root", [history]),
        "History, a day four weeks ago": ("root", [f"{history}&since={old - 86_400}&until={old}"]),
        "History, a tool with no actions": ("root", [f"{history}&tool=sign"]),
        "History, a text that 1,000 actions lack": ("root", [f"{history}&q=nothing"]),
        "One action and its story": ("root", [f"/actions/{action}", f"/actions/{action}/story"]),
        "Overview of 30 days, all tenants": ("root", ["/overview?days=30", "/halts"]),
        "Overview by tenant": ("root", ["/overview?days=30", "/overview?days=30&by=tenant"]),
        "Try it, 20 threads": ("user", ["/threads"]),
    }


def time_pages(client: httpx.Client, action: str) -> None:
    print("| Page | Best, ms | Median, ms | CPU, ms |\n|---|--:|--:|--:|")
    for name, (who, paths) in pages(action).items():
        walls, cpus = [], []
        for _ in range(11):
            began, spent = time.perf_counter(), time.process_time()
            for path in paths:
                client.get(path, headers={"x-user": who}).raise_for_status()
            walls.append(1000 * (time.perf_counter() - began))
            cpus.append(1000 * (time.process_time() - spent))
        print(
            f"| {name} | {min(walls):.0f} | {median(walls):.0f} | {median(cpus):.0f} |", flush=True
        )


async def idle_streams(url: str, agent: Agent[Any], count: int) -> str:
    """Open streams, measure them at rest, and then see that one of them is told of a change."""
    database, statements = agent.storage._database, []
    limits, headers = httpx.Limits(max_connections=None), {"x-user": "user"}
    async with httpx.AsyncClient(
        base_url=url, headers=headers, limits=limits, timeout=120, trust_env=False
    ) as client:
        streams = []
        for number in range(count):
            request = client.build_request("GET", f"/threads/t{number}/events?follow=true")
            streams.append(
                (await client.send(request, stream=True)).raise_for_status().aiter_lines()
            )
            while await anext(streams[-1]) != "event: state":
                pass
        await asyncio.sleep(3)
        rows, spent = database.rows, time.process_time()
        database.rows = lambda *query: statements.append(query) or rows(*query)
        await asyncio.sleep(IDLE_SECONDS)
        database.rows, cpu = rows, (time.process_time() - spent) / IDLE_SECONDS
        await agent.arun(f"News {count}", thread_id="t0", principal=PEOPLE["user"])
        began = time.perf_counter()
        while f"News {count}" not in await anext(streams[0]):
            pass
        told = 1000 * (time.perf_counter() - began)
    return f"| {count} | {len(statements) / IDLE_SECONDS:.1f} | {cpu:.1%} | {told:.0f} |"


async def authenticate(request: Request) -> Principal:
    return PEOPLE[request.headers["x-user"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actions", type=int, default=1_000_000)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--postgres", action="store_true")
    given = parser.parse_args()
    with ExitStack() as stack:
        place = stack.enter_context(
            empty_database() if given.postgres else tempfile.TemporaryDirectory()
        )
        storage = stack.enter_context(Storage(place if given.postgres else Path(place, "runs.db")))
        model = ScriptedModel(lambda _: "Hello.", keep_requests=False)
        agent = Agent(model, [refund, sign], writes="allow", storage=storage)
        action = fill(agent, given.actions)
        if given.postgres:  # as its autovacuum would
            storage._database.rows("VACUUM ANALYZE")
        for number in range(given.streams):
            agent.run("Hello.", thread_id=f"t{number}", principal=PEOPLE["user"])
        url = stack.enter_context(serving(create_app(agent, authenticate=authenticate, every=3600)))
        time_pages(
            stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60)), action
        )
        print("\n| Streams | Statements a second | CPU | A change arrives, ms |\n|--:|--:|--:|--:|")
        for count in (1, given.streams):
            print(asyncio.run(idle_streams(url, agent, count)), flush=True)


if __name__ == "__main__":
    main()
