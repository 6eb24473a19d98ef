"""The tables of the storage format. `{serial}` stands for a key that the database counts up.

Whatever people, models and tools wrote stands in columns that no query looks into: `pins`,
`overrides`, `ending`, `data`, `raw`, `body` and `note`. With a key, `cipher` seals the text in
every column.
"""

import re

FORMAT = 3

# The overview's sums have a column for each of these. A latency is a bucket's upper end in seconds.
STOPS = (
    *("answered", "awaiting_approval", "max_steps", "repeated_call", "max_calls", "max_attempts"),
    *("deadline", "max_tokens", "max_cost", "invalid_reply", "model_error", "outcome_unknown"),
    *("handoff", "refused", "halted", "awaiting_result", "cancelled", "spend_cap", "superseded"),
)
LAYERS = ("planning", "arguments", "tool", "context", "policy")
LATENCIES = (
    *(0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 45, 60, 90, 120),
    *(180, 300, 600, 3600),
)
FIGURES = (
    *("cost", "tasks", "asks", "violations", "irregular"),
    *(f"stop_{name}" for name in STOPS),
    *(f"layer_{name}" for name in LAYERS),
    *(f"latency_{index}" for index in range(len(LATENCIES))),
)
_SUMS = "tenant TEXT NOT NULL, release TEXT NOT NULL, " + ", ".join(
    f"{name} {'DOUBLE PRECISION' if name == 'cost' else 'INTEGER'} NOT NULL DEFAULT 0"
    for name in FIGURES
)
# A task that is due or suspended. The user's own graph never says when a running task is over.
IS_SUSPENDED = "latest = 1 AND stop IN ('halted', 'model_error', 'spend_cap')"
SHOULD_GO_ON = (
    f"parent IS NULL AND (due = 1 AND (host <> 'graph' OR stop IS NOT NULL) OR {IS_SUSPENDED})"
)

TABLES = {
    "rein_format": "version INTEGER PRIMARY KEY",
    # The data key, in an encrypted storage.
    "rein_key": "wrapped TEXT PRIMARY KEY",
    # Every event of a thread locks its row first. `holder` is the run that last took the thread.
    "rein_threads": """id TEXT PRIMARY KEY, owner TEXT NOT NULL, holder TEXT, outside TEXT,
        pins TEXT, roles TEXT""",
    # The authority: what happened, in order. A `key` can be recorded only once in a task.
    "rein_journal": """seq {serial}, task TEXT NOT NULL, step BIGINT NOT NULL, kind TEXT NOT NULL,
        key TEXT, at DOUBLE PRECISION NOT NULL, data TEXT, raw TEXT, UNIQUE (task, key)""",
    # The next two are projections, which change in the transaction that appends to the journal.
    "rein_tasks": """seq {serial}, id TEXT NOT NULL UNIQUE, thread TEXT NOT NULL,
        opening TEXT NOT NULL, place TEXT NOT NULL, sender TEXT NOT NULL, parent TEXT,
        host TEXT NOT NULL, agent TEXT NOT NULL, owner TEXT NOT NULL, tenant TEXT NOT NULL,
        roles TEXT NOT NULL, overrides TEXT, has_deps BIGINT NOT NULL, latest BIGINT NOT NULL,
        due BIGINT NOT NULL, unsaved BIGINT, stop TEXT, ending TEXT,
        steps BIGINT NOT NULL DEFAULT 0, calls BIGINT NOT NULL DEFAULT 0,
        attempts BIGINT NOT NULL DEFAULT 0, seconds DOUBLE PRECISION NOT NULL DEFAULT 0,
        input_tokens BIGINT NOT NULL DEFAULT 0, output_tokens BIGINT NOT NULL DEFAULT 0,
        cost DOUBLE PRECISION NOT NULL DEFAULT 0, cached_tokens BIGINT NOT NULL DEFAULT 0,
        reasoning_tokens BIGINT NOT NULL DEFAULT 0, updated DOUBLE PRECISION NOT NULL,
        created DOUBLE PRECISION, release TEXT NOT NULL DEFAULT '', counted TEXT,
        sent TEXT NOT NULL DEFAULT '',
        forbidden BIGINT NOT NULL DEFAULT 0, violation BIGINT NOT NULL DEFAULT 0,
        UNIQUE (thread, opening)""",
    "rein_calls": """seq {serial}, id TEXT NOT NULL UNIQUE, thread TEXT NOT NULL,
        task TEXT NOT NULL, step BIGINT NOT NULL, own_task TEXT NOT NULL, own_step BIGINT NOT NULL,
        tenant TEXT NOT NULL, tool TEXT NOT NULL, effect TEXT NOT NULL, asked BIGINT NOT NULL,
        fingerprint TEXT NOT NULL, status TEXT NOT NULL, claims BIGINT NOT NULL, holder TEXT,
        started BIGINT, moved BIGINT, queued BIGINT, approver TEXT, settled_by TEXT,
        created DOUBLE PRECISION NOT NULL, decided DOUBLE PRECISION,
        updated DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION, body TEXT NOT NULL""",
    "rein_counters": """name TEXT NOT NULL, item TEXT NOT NULL, thread TEXT, amount TEXT NOT NULL,
        expires DOUBLE PRECISION, PRIMARY KEY (name, item)""",
    "rein_halts": "tool TEXT PRIMARY KEY, reason TEXT NOT NULL",
    "rein_leases": """name TEXT PRIMARY KEY, holder TEXT NOT NULL,
        expires DOUBLE PRECISION NOT NULL, cancelled BIGINT NOT NULL DEFAULT 0""",
    # Contents that are too large for the messages, and the index of origins.
    "rein_results": """task TEXT NOT NULL, source TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (task, source)""",
    "rein_attachments": """thread TEXT NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (thread, id)""",
    "rein_words": """thread TEXT NOT NULL, name TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (thread, name)""",
    "rein_origins": """seq {serial}, thread TEXT NOT NULL, token TEXT NOT NULL, name TEXT NOT NULL,
        note TEXT, UNIQUE (thread, token, name)""",
    # The overview's sums, which `rollup` explains. They outlast the threads.
    "rein_figures": f"block BIGINT NOT NULL, {_SUMS}, PRIMARY KEY (block, tenant, release)",
    "rein_figures_new": f"""seq {{serial}}, slot BIGINT NOT NULL,
        taken BIGINT NOT NULL DEFAULT 0, {_SUMS}""",
    # The attempts to send each alert. `address` is a digest, and `due` is NULL once it has arrived.
    "rein_alerts": """kind TEXT NOT NULL, subject TEXT NOT NULL, version TEXT NOT NULL,
        address TEXT NOT NULL, task TEXT NOT NULL, attempts BIGINT NOT NULL, due DOUBLE PRECISION,
        PRIMARY KEY (kind, subject, version, address)""",
    # Private to the checkpoint saver.
    "rein_heads": """thread TEXT NOT NULL, namespace TEXT NOT NULL, checkpoint TEXT NOT NULL,
        PRIMARY KEY (thread, namespace)""",
    "rein_packs": """thread TEXT NOT NULL, namespace TEXT NOT NULL, checkpoint TEXT NOT NULL,
        previous TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (thread, namespace, checkpoint)""",
}

INDEXES = {
    "rein_journal_steps": "rein_journal (task, step)",
    "rein_tasks_thread": "rein_tasks (thread, seq)",
    "rein_tasks_parent": "rein_tasks (parent) WHERE parent IS NOT NULL",
    "rein_tasks_due": "rein_tasks (agent) WHERE due = 1",
    "rein_tasks_stalled": f"rein_tasks (seq) WHERE {SHOULD_GO_ON}",
    "rein_alerts_task": "rein_alerts (task)",
    **{
        f"rein_latest_{'_'.join(key)}": f"rein_tasks ({', '.join(key)}) WHERE latest = 1"
        for whose in ((), ("owner",), ("tenant",))
        for key in ((*whose, "seq"), (*whose, "stop", "seq"))
    },
    "rein_calls_thread": "rein_calls (thread, status)",
    "rein_calls_alike": "rein_calls (thread, fingerprint)",
    "rein_calls_task": "rein_calls (task, step)",
    "rein_calls_status": "rein_calls (status, seq)",
    "rein_calls_tenant": "rein_calls (tenant, status, seq)",
    # The expression keeps the queries of one thread off these two.
    "rein_calls_tool": "rein_calls (status, (tool || ''), seq)",
    "rein_calls_tenant_tool": "rein_calls (tenant, status, (tool || ''), seq)",
    "rein_calls_created": "rein_calls (created)",
    "rein_counters_thread": "rein_counters (thread) WHERE thread IS NOT NULL",
    "rein_leases_holder": "rein_leases (holder)",
    "rein_origins_order": "rein_origins (thread, token, seq)",
}


def definitions(serial: str) -> list[str]:
    """Return the statements that create whichever tables and indexes are missing."""
    return [
        *(
            f"CREATE TABLE IF NOT EXISTS {name} ({columns.format(serial=serial)})"
            for name, columns in TABLES.items()
        ),
        *(f"CREATE INDEX IF NOT EXISTS {name} ON {target}" for name, target in INDEXES.items()),
    ]


def columns(table: str) -> list[str]:
    """Return the names of a table's columns, without the one that the database counts up."""
    return re.findall(r"(\w+) (?:TEXT|BIGINT|INTEGER|DOUBLE)\b", TABLES[table])


def primary_key(table: str) -> list[str]:
    key = r"(\w+) (?:\{serial\}|\w+ PRIMARY KEY)|PRIMARY KEY \(([^)]+)\)"
    [found] = re.findall(key, TABLES[table])
    return re.findall(r"\w+", "".join(found))
