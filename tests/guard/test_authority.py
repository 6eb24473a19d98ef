import logging

import pytest
from support.agents import codes, lookup_tool, results, scripted

from checkrein import NotOwner, Principal, tool
from checkrein.testing import call

ANN = Principal("ann", "shop-a", ["clerk"])


def test_a_tool_that_roles_hide_is_not_offered_and_cannot_run():
    seen = []
    agent, model = scripted([call("lookup", key="a"), "ok"] * 2, lookup_tool(seen, roles=["admin"]))
    assert codes(agent.run("go", principal=ANN)) == ["forbidden"]
    assert (model.requests[0]["tools"], seen) == ([], [])
    assert codes(agent.run("go", principal=Principal("root", roles="admin"))) == [None]


async def async_no(principal, args):
    return False


@pytest.mark.parametrize(
    "authorize",
    [
        lambda who, args: args["key"] == who.tenant,
        lambda who, args: args["typo"],
        async_no,
        lambda who, args: "That is another shop.",
    ],
)
def test_authorize_refuses_by_saying_no_or_by_raising(authorize):
    seen = []
    agent, _ = scripted(
        [call("lookup", key="shop-b"), "ok"], lookup_tool(seen, authorize=authorize)
    )
    assert (codes(agent.run("go", principal=ANN)), seen) == (["forbidden"], [])


def test_a_rule_refuses_with_what_to_change():
    seen = []
    limited = lookup_tool(
        seen, rule=lambda args: "Ask for 50 rows or fewer." if args["limit"] > 50 else None
    )
    result = scripted([call("lookup", key="a", limit=51), call("lookup", key="b"), "ok"], limited)[
        0
    ].run("go")
    assert results(result)[0]["error"]["message"] == "Ask for 50 rows or fewer."
    assert seen == ["b"]


@pytest.mark.parametrize("stranger", [None, Principal("bob", "shop-a"), Principal("ann", "shop-b")])
def test_a_thread_belongs_to_its_principal(stranger):
    agent, _ = scripted(["a", "b"])
    agent.run("go", thread_id="t", principal=ANN)
    with pytest.raises(NotOwner):
        agent.run("mine now", thread_id="t", principal=stranger)
    with pytest.raises(NotOwner):
        agent.resume("t", principal=stranger)
    promoted = Principal("ann", "shop-a", ["admin"])
    assert len(agent.run("more", thread_id="t", principal=promoted).messages) == 4


def test_an_exceptions_text_reaches_only_the_log_and_redacted(tmp_path, caplog):
    @tool(effect="read", outside=False)
    def orders() -> str:
        """List the orders of the day."""
        raise RuntimeError("table gone at postgresql://app:hunter22@db/orders")

    agent, model = scripted([call("orders"), "sorry"], orders, storage=tmp_path / "db")
    with caplog.at_level(logging.DEBUG, "checkrein"):
        result = agent.run("go")
    agent.close()
    assert results(result)[0]["error"] == {
        "code": "internal",
        "message": "The tool failed unexpectedly.",
        "retryable": False,
    }
    assert "RuntimeError: table gone" in caplog.text and "hunter22" not in caplog.text
    assert "table gone" not in str(model.requests)
    assert b"hunter22" not in (tmp_path / "db").read_bytes()
