"""PostgreSQL behind a real PgBouncer in transaction mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.agents import scripted
from support.postgres import pooled, sql

from checkrein import tool
from checkrein.state.database import open_database
from checkrein.testing import call

pytestmark = pytest.mark.real
SETTINGS = """SELECT current_setting('transaction_isolation'),
    current_setting('synchronous_commit'), current_setting('lock_timeout')"""


def set_default(address, setting):
    sql(address, f"ALTER DATABASE {address.rpartition('/')[2]} SET {setting}")


@pytest.mark.parametrize("default", ["lock_timeout = '8s'", "synchronous_commit = off"])
def test_workers_set_up_at_once_pause_and_write_once(address, default):
    set_default(address, default)
    sent = []

    @tool(effect="write")
    def send(order: str) -> str:
        """Send the customer of an order a notice."""
        sent.append(order)
        return "sent"

    def reply(messages):
        return "Done." if messages[-1].type == "tool" else call("send", order=messages[-1].text)

    def work(number):
        with scripted(reply, send, writes="ask", storage=pooled(address))[0] as agent:
            paused = [agent.run(f"{number}-{n}") for n in range(4)]
            return [agent.resume(r.thread_id, approve=[r.pending[0].id]).answer for r in paused]

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(work, range(3))] == [["Done."] * 4] * 3
    assert len(sent) == len({*sent}) == 12


def test_our_settings_hold_for_us_and_are_left_in_no_session(address):
    set_default(address, "synchronous_commit = off")
    set_default(address, "default_transaction_isolation = serializable")
    database = open_database(pooled(address))
    for _ in range(8):
        assert database.rows(SETTINGS) == [("read committed", "on", "8s")]
        assert sql(pooled(address), SETTINGS) == [("serializable", "off", "0")]
    database.close()


@pytest.mark.parametrize("through", [pooled, str])
def test_locks_last_until_they_are_given_up_and_hold_up_no_vacuum(address, through):
    holder, other = open_database(through(address)), open_database(through(address))
    busy = "SELECT backend_xmin, backend_xid FROM pg_stat_activity WHERE state LIKE 'idle in%'"
    busy += " AND datname = current_database()"
    first, second = holder.lock("a'1"), holder.lock("b")
    assert sql(address, busy) == [(None, None)]
    first()
    for database in (holder, other) * 4:
        assert (database.is_locked("a'1"), database.is_locked("b")) == (False, True)
    second()
    assert not other.is_locked("b") and sql(address, busy) == []
    holder.close()
    other.close()
