"""Erasing a person, and running with a key."""

from datetime import timedelta

import pytest
from conformance.hosts import HOSTS, able_hosts
from conformance.shop import ANN, BOSS, CY, OTHER_REFUND, REFUND, THREAD

from checkrein import CheckreinError, Principal, Quota, Storage

FORGETTING = {
    "erase": lambda storage: storage.erase(ANN),
    "prune": lambda storage: storage.prune(timedelta(0)),
}


@pytest.mark.parametrize("forget", FORGETTING)
def test_a_request_that_comes_again_after_its_thread_is_gone_writes_nothing(host, shop, forget):
    host.deploy({"quotas": [Quota("refunds", most=25, of="amount", per="principal")]})
    host.deliver_request("1", REFUND)
    FORGETTING[forget](host.storage)
    with pytest.raises(CheckreinError, match="erased"):
        host.deliver_request("1", REFUND)
    assert (shop.done, host.storage.export(ANN)["threads"]) == (["refund A"], [])
    host.deliver_request("2", OTHER_REFUND)
    assert shop.done == ["refund A", "refund B"]
    assert host.guard.quotas(ANN)["refunds"].used == 20


def test_an_erased_approver_can_neither_approve_their_edit_nor_vote_twice(host, shop):
    [action] = host.ask_approval(REFUND, quorum=2)
    host.answer(edit={action.id: {"order": "B"}}, approver=BOSS)
    host.answer(approve=[action.id], approver=CY)
    assert [host.storage.erase(each).decisions for each in (BOSS, CY)] == [1, 1]
    for erased, why in [(BOSS, "has edited"), (CY, "already approved")]:
        with pytest.raises(CheckreinError, match=why):
            host.answer(approve=[action.id], approver=erased)
    assert shop.done == []
    host.answer(approve=[action.id], approver=Principal("di", "north", ["supervisor"]))
    assert (shop.done, host.storage.action(action.id).votes) == (["refund B"], ["(erased)", "di"])


@pytest.mark.parametrize("name", able_hosts())
def test_with_a_key_a_write_is_approved_lost_and_settled(name, tmp_path):
    with Storage(tmp_path / "runs.db", key="a key of some length") as storage:
        host = HOSTS[name](storage)
        [action] = host.ask_approval(REFUND)
        host.shop.after.append(ConnectionResetError())
        host.answer(approve=[action.id], approver=BOSS)
        with pytest.raises(CheckreinError, match="not known"):
            storage.erase(ANN)
        storage.settle(action.id, done=True)
        host.go_on()
        assert (host.shop.done, storage.action(action.id).thread_id) == (["refund A"], THREAD)
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert not [word for word in (b"Request 1", b"supervisor", b'"north"') if word in stored]
