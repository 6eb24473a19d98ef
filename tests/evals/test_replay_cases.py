"""Saved cases, and the `replay` command."""

import json
import sqlite3
from contextlib import closing

import pytest
from pydantic import Field
from support.agents import lookup_tool, scripted
from support.command import invoke
from support.endpoint import Endpoint, calls
from support.processes import checkrein

from checkrein import Agent, CheckreinError, Principal, tool
from checkrein.evals import replay, without_model
from checkrein.testing import call

ANN, BO, KEY = "ann@corp.cn", "bo@corp.cn", "sk-abcdefghijklmnopqrstuvwx123456"
AGENT = '''
import os
from checkrein import Agent, tool

@tool(effect="write", rule=lambda args: args["amount"] <= int(os.getenv("MOST", 100)))
def refund(email: str, amount: int) -> str:
    """Refund an amount to the customer with this address."""
    if os.getenv("DIE"):
        os._exit(9)
    print(email, file=open(__file__ + ".sent", "a"))
    return "退款完成"

agent = Agent("openai:test-model", [refund], writes="allow", instructions=os.getenv("SAY", ""))
'''


@tool(
    effect="read",
    outside=False,
    sensitive=["name"],
    authorize=lambda who, args: args["asker"] == who.id,
)
def customer(
    asker: str,
    email: str = Field(pattern=r"^\w+@\w+\.\w+$"),
    phone: str = Field("13900001111", pattern=r"^1\d{10}$"),
) -> dict:
    """Fetch the record of the customer with this address."""
    return {"name": "张三丰", "note": f"工单T-1234，密钥{KEY}", "email": email}


@pytest.fixture
def agent():
    asks = [call("customer", asker=ANN, email=to, phone="13912345678") for to in (ANN, BO, BO)]
    agent, _ = scripted(
        [*asks, f"张三丰的邮箱是{BO}"], customer, redact=lambda text: text.replace("T-1234", "T-?")
    )
    assert agent.run(f"查一下{BO}", thread_id="t", principal=Principal(ANN)).stop == "answered"
    return agent


@pytest.fixture
def case(agent, tmp_path):
    replay(agent, "t").save(tmp_path / "cases" / "one.json")
    return tmp_path / "cases" / "one.json"


def test_a_saved_case_holds_no_secret_and_still_passes_schemas_and_checks(agent, case):
    text = case.read_text()
    assert not [s for s in (ANN, BO, KEY, "张三丰", "13912345678", "T-1234") if s in text]
    assert json.loads(text)["format"] == 2 and "查一下" in text
    elsewhere = agent.replace(storage=None)
    assert replay(elsewhere, case) and replay(elsewhere, str(case))
    closed = tool(customer, effect="read", outside=False, authorize=lambda who, args: False)
    assert replay(agent.replace(tools=[closed]), case).divergence.step == 1


def test_a_case_is_found_under_the_home_folder_where_it_was_saved(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    replay(agent, "t").save("~/one.json")
    assert replay(agent, "~/one.json")


def test_a_divergence_is_reported_redacted(agent):
    fewer = tool(customer, effect="read", outside=False, fields=["name"])
    report = repr(replay(agent.replace(tools=[fewer], storage=agent.storage), "t"))
    assert "the result of call S1" in report
    assert not [s for s in (ANN, KEY, "张三丰", "T-1234") if s in report]


def test_a_run_that_depends_on_a_masked_value_is_saved_only_on_demand(tmp_path):
    checked = lookup_tool(sensitive=["key"], rule=lambda args: args["key"] == "open sesame")
    agent, _ = scripted([call("lookup", key="open sesame"), "Done."], checked)
    agent.run("Go.", thread_id="t")
    path = tmp_path / "case.json"
    with pytest.raises(CheckreinError, match="--unredacted"):
        replay(agent, "t").save(path)
    assert not path.exists()
    replay(agent, "t").save(path, redact=False)
    assert replay(agent, path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_a_case_reads_however_an_editor_saved_it(agent, case, encoding):
    case.write_bytes(case.read_text().replace("\n", "\r\n").encode(encoding))
    assert replay(agent, case)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "is not JSON.*line"),
        (lambda text: "[" * 100_000, "is not JSON"),
        (lambda text: "[]", "not a saved run"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "format 3.*Upgrade"),
        (lambda text: text.replace('"S1"', '"x"', 1), r"tasks\.0\.legs\.0\.calls\.0\.source"),
        (lambda text: text.replace('"args"', '"argz"', 1), "damaged"),
    ],
)
def test_a_damaged_case_names_its_fault(agent, case, damage, message):
    case.write_text(damage(case.read_text()))
    with pytest.raises(CheckreinError, match=message):
        replay(agent, case)


def test_an_agent_builds_with_no_key_and_no_embedded_model(monkeypatch):
    monkeypatch.setattr("checkrein.models.local.chat.find_spec", lambda name: None)
    recorded, _ = scripted(["Hello."])
    recorded.run("Hi.", thread_id="t")
    for model in ("local", "openai:gpt-4o-mini"):
        with without_model():
            agent = Agent(model, storage=recorded.storage)
        assert "model.name" in replay(agent, "t").changed
        with pytest.raises(CheckreinError):
            Agent(model)


@pytest.mark.slow
def test_the_command_replays_a_killed_run_and_saves_it_with_no_key(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(AGENT)
    store, case = tmp_path / "runs.db", tmp_path / "refund.json"
    flags = ["--agent", tmp_path / "shop.py", "--storage", store]
    with Endpoint(calls(("refund", {"email": ANN, "amount": 80})), "已退款") as model:
        env = model.env()
        died = checkrein("run", "退款", "--thread", "t", *flags, env={**env, "DIE": "1"})
        assert died.returncode == 9
        assert invoke("replay", "t", *flags).exit_code == 0
        with closing(sqlite3.connect(store, isolation_level=None)) as database:
            [(action,)] = database.execute("SELECT id FROM rein_calls").fetchall()
            database.execute("DELETE FROM rein_leases")  # rather than wait for it to lapse
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            assert invoke("resume", "t", *flags).exit_code == 1
            invoke("settle", action, "--done", "--storage", store)
            assert invoke("resume", "t", *flags).stdout == "已退款\n"
    saved = invoke("replay", "t", *flags, "--save", case)
    assert (saved.exit_code, saved.stdout) == (0, "Same as recorded: 1 task(s), 2 step(s).\n")
    assert ANN not in case.read_text() and not (tmp_path / "shop.py.sent").exists()

    monkeypatch.setenv("SAY", "Be kind.")
    assert "Changed: prompt" in invoke("replay", case, *flags[:2]).stdout
    assert invoke("replay", case, *flags[:2], "--strict").exit_code == 1
    monkeypatch.setenv("MOST", "50")
    stricter = invoke("replay", case, *flags[:2], "--json")
    assert stricter.exit_code == 1
    assert json.loads(stricter.stdout)["divergence"]["now"] == "invalid_arguments at the rules gate"

    assert invoke("replay", "t", *flags[:3], tmp_path / "typo.db").exit_code == 2
    assert invoke("replay", "t", *flags, "--save", store).exit_code == 2
    assert "Add --save" in invoke("replay", "t", *flags, "--unredacted").stderr
    assert not (tmp_path / "typo.db").exists()
