"""The operator's kill switch."""

import json

from checkrein.state.budget import Stop, Stopped
from checkrein.state.database import Database, check_readable
from checkrein.state.principal import Principal, tenant_key

EVERYTHING = "*"


def name_of(tool: str | None, tenant: object = ...) -> str:
    """Return the name under which a halt is stored. With no `tenant`, it holds for them all."""
    return (tool or EVERYTHING) + ("" if tenant is ... else _only(tenant))


def _only(tenant: object) -> str:
    return f" in tenant {tenant_key(tenant)}"


def of_tenant(found: dict[str, str], tenant: object) -> dict[str, str]:
    """Return those of the halts `found` that hold for this tenant alone, by tool."""
    parts = ((name.partition(" "), reason) for name, reason in found.items())
    return {tool: reason for (tool, _, rest), reason in parts if f" {rest}" == _only(tenant)}


def halt(database: Database, tool: str, reason: str) -> None:
    with database.transaction():
        database.rows(
            "INSERT INTO rein_halts VALUES (?, ?) "
            "ON CONFLICT (tool) DO UPDATE SET reason = excluded.reason",
            (tool, reason),
        )
        check_readable(database)  # the statement may have waited for `encrypt` to end


def unhalt(database: Database, tool: str) -> None:
    database.rows("DELETE FROM rein_halts WHERE tool = ?", (tool,))


def known_tools(database: Database, wanted: str) -> set[str]:
    """Return the names of the newest tasks' tools, and `wanted` if it has ever been stored."""
    newest = "SELECT id FROM rein_tasks ORDER BY seq DESC LIMIT 1000"
    starts = database.rows(
        f"SELECT data FROM rein_journal WHERE key = 'start' AND task IN ({newest})"
    )
    known = {name for (data,) in starts for name in json.loads(data)["pinned"]["tools"]}
    query = "SELECT tool FROM rein_calls WHERE tool = ? LIMIT 1"
    return known if wanted in known else known | {t for (t,) in database.rows(query, (wanted,))}


def known_tenants(database: Database, wanted: str) -> set[str]:
    """Return `wanted` if it has a thread, or else the newest tasks' tenants. All are keys."""
    if database.rows("SELECT 1 FROM rein_tasks WHERE tenant = ? AND latest = 1 LIMIT 1", (wanted,)):
        return {wanted}
    return {
        t for (t,) in database.rows("SELECT tenant FROM rein_tasks ORDER BY seq DESC LIMIT 1000")
    }


def halts(database: Database) -> dict[str, str]:
    return dict(database.rows("SELECT tool, reason FROM rein_halts"))


def check_halt(database: Database, principal: Principal, tool: str = EVERYTHING) -> None:
    """Stop the task if an operator has halted all work, or this tool."""
    found = halts(database)
    found |= of_tenant(found, principal.tenant)
    for name in (EVERYTHING, tool):
        if name in found:
            raise Stopped(Stop.halted, f"{_said(name)} {found[name]}".strip())


def is_lifted(found: dict[str, str], principal: Principal, detail: str) -> bool:
    """Return whether none of the halts `found` holds up a task that was halted with `detail`."""
    found = found | of_tenant(found, principal.tenant)
    return EVERYTHING not in found and not any(_said(name) in detail for name in found)


def _said(name: str) -> str:
    return f"An operator has halted {'all work' if name == EVERYTHING else f'the tool {name}'}."
