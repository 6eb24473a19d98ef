import json
import sqlite3
from contextlib import closing
from dataclasses import asdict, replace
from datetime import timedelta

import pytest
from langchain_core.messages import HumanMessage
from support.command import invoke
from support.marked import ANN, ANNS, BO, BOS, CY, DEE, DI, KEY, PHOTO, Bank, ask, found_in
from support.notices import notifier

from checkrein import CheckreinError, Principal, Storage, ThreadBusy
from checkrein.evals import replay
from checkrein.state.lease import Lease

on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


def test_nothing_of_an_erased_customer_is_left_and_others_keep_all(bank, location):
    storage, dees = bank.storage, bank.storage.export(DEE)
    assert found_in(location, ANNS) == ANNS
    receipt = storage.erase(ANN)
    assert (receipt.threads, receipt.tasks, receipt.actions, receipt.decisions) == (8, 9, 6, 0)
    assert "6 request(s)" in receipt.kept[0] and "annsword" not in repr(receipt)
    assert found_in(location, ANNS) == []
    assert storage.export(DEE) == dees
    assert storage.export(ANN)["threads"] == [] and storage.erase(ANN).kept == ()


def test_erasing_refills_nothing_and_repeats_nothing(bank, location):
    agent, effects = bank.agent, bank.effects[:]
    [spent] = agent.spending(ANN)
    bank.storage.erase(ANN)
    bank.storage.prune(timedelta(0))
    with pytest.raises(CheckreinError, match="has since been erased"):
        bank.redeliver(ANN, "annsword")
    assert found_in(location, ANNS) == []  # the refusal has not brought her back
    assert agent.quotas(ANN)["refunds"].used == 30
    assert agent.spending(ANN) == [spent] and spent.spent > 0
    again = agent.call("refund", {"order": "annsword-3", "amount": 1}, principal=ANN)
    assert "already been done" in again.detail and bank.effects == effects


def test_nothing_of_an_erased_approver_is_left_and_the_threads_go_on(bank, location):
    agent, storage, action = bank.agent, bank.storage, bank.pending_of(DEE)
    dees = storage.export(DEE)
    assert found_in(location, BOS) == BOS
    receipt = storage.erase(BO)
    assert (receipt.threads, receipt.decisions) == (0, 6)
    assert found_in(location, BOS) == []
    assert storage.export(DEE) == dees
    assert storage.action(action.id).votes == ["(erased)"]
    with pytest.raises(CheckreinError, match="already approved"):
        agent.decide(action.id, approve=True, approver=BO)
    assert agent.decide(action.id, approve=True, approver=CY).status == "done"
    assert agent.resume(action.thread_id, principal=DEE).stop == "answered"
    assert agent.run("Hello.", thread_id="deesword-graph", principal=DEE).stop == "answered"
    for thread in (action.thread_id, "deesword-graph"):
        assert replay(agent, thread)


@on_sqlite
def test_the_last_approver_of_an_action_is_erased_too(bank, location):
    bank.storage.erase(DI)
    assert found_in(location, [DI.id, CY.id]) == [CY.id]


def test_erasing_reaches_what_is_encrypted(location):
    with Storage(location, key=KEY) as storage:
        bank = Bank(storage)
        bank.as_customer(DEE, "deesword")
        assert BO.id in repr(bank.contents()[0])
        assert storage.erase(BO).decisions == 3
        assert [word for word in BOS if word in repr(bank.contents()[:-1])] == []
        assert storage.erase(DEE).threads == 8
        for table in ("checkpoints", "rein_threads", "rein_journal", "rein_origins", "rein_packs"):
            assert storage._database.rows(f"SELECT 1 FROM {table}") == []


@on_sqlite
def test_a_namesake_in_another_tenant_or_in_none_is_another_person(bank):
    assert bank.storage.erase(replace(BO, tenant="south")).decisions == 0
    assert bank.storage.erase(replace(ANN, tenant=None)).threads == 0
    # A settlement has only a name, and that may be an operator's, who has no tenant.
    assert bank.storage.erase(replace(BO, tenant=None)).decisions == 2
    assert bank.pending_of(ANN).votes == [BO.id]


def test_an_argument_and_another_approvers_remark_are_not_changed():
    with Storage(None) as storage:
        bank = Bank(storage)
        [action] = bank.agent.run(ask("wire_money", to=BO.id), principal=DEE).pending
        bank.agent.decide(action.id, approve=True, approver=BO, reason="Fine.")
        bank.agent.decide(action.id, approve=True, approver=CY, reason="Fine.")
        storage.erase(BO)
        left, records = storage.action(action.id), storage.trace(action.task_id).of("approval")
        assert (left.args, left.reason) == ({"to": BO.id}, "Fine.")
        assert [each.data["reason"] for each in records] == ["(erased)", "Fine."]


@on_sqlite
def test_a_rejection_loses_its_name_and_keeps_its_reason(bank, location):
    action = bank.pending_of(DEE)
    bank.agent.decide(action.id, approve=False, approver=DI, reason="Too much.")
    bank.agent.resume(action.thread_id, principal=DEE)
    assert "rejection stays" in bank.storage.erase(DI).kept[0]
    left = bank.storage.action(action.id)
    assert (left.approver, left.reason, found_in(location, [DI.id])) == (
        "(erased)",
        "Too much.",
        [],
    )


@on_sqlite
def test_the_receipt_says_when_a_reader_keeps_old_copies(location, monkeypatch):
    monkeypatch.setattr("checkrein.state.sqlite.BUSY_SECONDS", 0.05)
    with notifier(location, []) as agent, closing(sqlite3.connect(location)) as reader:
        agent.run("hello", principal=ANN)
        reader.execute("BEGIN").execute("SELECT * FROM rein_calls").fetchall()
        assert "Erase again" in agent.storage.erase(ANN).kept[-1]
        reader.rollback()
        assert (agent.storage.erase(ANN).kept, found_in(location, [ANN.id])) == ((), [])


def test_an_empty_id_does_not_erase_all_anonymous_threads():
    (agent := notifier(":memory:", [])).run("hello")
    with pytest.raises(ValueError, match="nothing was erased"):
        agent.storage.erase(Principal(""))
    assert agent.storage.threads()


@on_sqlite
def test_a_write_in_doubt_or_a_run_refuses_the_whole_erasure(bank):
    storage = bank.storage
    [lost] = bank.agent.run(ask("mail", to="x@nowhere.example"), principal=ANN).actions
    before = storage.export(ANN)
    with pytest.raises(CheckreinError, match=f"{lost.id}.*nothing was erased"):
        storage.erase(ANN)
    storage.settle(lost.id, done=True)
    held = Lease(storage._database, "annsword-graph").take()
    for person in (ANN, BO):
        with pytest.raises(ThreadBusy):
            storage.erase(person)
    assert len(storage.export(ANN)["threads"]) == len(before["threads"])
    assert bank.pending_of(DEE).votes == [BO.id]
    held.release()
    assert storage.erase(ANN).threads == 9


@on_sqlite
def test_an_export_holds_all_that_a_person_said_and_nothing_of_others(bank):
    exported = bank.storage.export(ANN)
    text = json.dumps(exported)
    assert json.loads(text) == exported
    own = ["annsword-P123", "annsword note 299", "annsword is loyal", "I heard: Thanks."]
    own += ["annsword-2", "annsword-44", "annsword-6", "annsword has it", PHOTO["base64"]]
    own += ["Be kind to annsword"]
    assert [word for word in own if word not in text] == []
    assert [word for word in ("deesword", CY.id, *BOS) if word in text] == []

    decided = bank.storage.export(BO)
    assert {(each["decision"], each["reason"]) for each in decided["decisions"]} == {
        ("done", None),
        ("edit", "bos-remark two"),
        ("approve", "bos-remark one"),
    }
    assert "annsword" not in json.dumps(decided)


def test_only_a_thread_with_an_effect_leaves_marks_and_only_for_its_owner():
    sent, storage = [], Storage(None)
    asking, agent = notifier(storage, sent, writes="ask"), notifier(storage, sent)
    same = {"thread_id": "t", "request_id": "1"}
    asking.run("one", principal=ANN, **same)
    assert not any("request(s)" in each for each in storage.erase(ANN).kept)
    agent.run("two", principal=ANN, **same)
    storage.delete("t")
    agent.run("three", principal=DEE, **same)
    assert sent == ["two", "three"]


def test_a_refused_message_is_not_left_in_the_thread_for_the_model_to_find():
    agent, config = notifier(":memory:", sent := []), {"configurable": {"thread_id": "t"}}
    for message in ("hello", HumanMessage("pay", id="1")):
        agent.graph.invoke({"messages": [message]}, config)
    agent.storage.delete("t")
    agent.graph.invoke({"messages": ["hello"]}, config)  # with no id, it is a new request
    with pytest.raises(CheckreinError, match="erased"):
        agent.graph.invoke({"messages": [HumanMessage("pay", id="1")]}, config)
    assert sent == ["hello", "pay", "hello"]
    assert "pay" not in repr(agent.graph.get_state(config))


@on_sqlite
def test_counters_that_have_expired_go_with_the_next_pruning(bank):
    database = bank.storage._database
    query = "SELECT count(*) FROM rein_counters WHERE expires IS NOT NULL"
    bank.storage.prune(timedelta(days=1))
    assert database.rows(query) != [(0,)]
    database.rows("UPDATE rein_counters SET expires = 1 WHERE expires IS NOT NULL")
    bank.storage.prune(timedelta(days=1))
    assert database.rows(query) == [(0,)]


@pytest.mark.parametrize("method", ["erase", "export"])
def test_a_bare_id_is_refused(method):
    with pytest.raises(ValueError, match="principal"):
        getattr(Storage(None), method)("ann")


@on_sqlite
def test_the_commands_export_and_erase(bank, location):
    def run(*words):
        return invoke(*words, "--storage", location)

    who = [ANN.id, "--tenant", ANN.tenant]
    assert json.loads(run("export", *who).stdout) == bank.storage.export(ANN)
    assert "Check the id, --tenant" in run("erase", ANN.id).stderr
    said = run("erase", *who).stdout
    assert "Removed 8 thread(s)" in said and "Kept: A digest" in said
    empty = asdict(bank.storage.erase(Principal("nobody"))) | {"kept": []}
    assert json.loads(run("erase", *who, "--json").stdout) == empty
