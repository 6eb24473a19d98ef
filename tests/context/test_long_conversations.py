"""What the model still knows, and is still offered, after a thread has outgrown its window."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from support.agents import assert_valid, scripted

from checkrein import Budget, ContextPolicy, tool
from checkrein.evals import replay
from checkrein.runtime.tokens import estimate_tokens
from checkrein.testing import call

RULE = "Never send parcels by night."
CHATTER = "There is little to add to that. " * 22
SUMMARISE = {"window": 2500, "context": ContextPolicy(summarise=True)}
OUTAGE = RuntimeError("The provider is down.")
FILTERED = AIMessage("", response_metadata={"finish_reason": "content_filter"})


@tool(effect="write")
def refund(order: str, euros: int) -> str:
    """Refund one order."""
    return "ok"


class Clerk:
    """A script that chats, refunds when it is asked to, and keeps the rule in its summaries."""

    def __init__(self, failure=lambda number, material: None):
        self.failure, self.materials, self.summarised = failure, [], []

    def __call__(self, messages):
        if messages[0].type == "system":
            wanted = messages[-1].text == "Refund my last order."
            return call("refund", order="K-204", euros=315) if wanted else CHATTER
        self.materials.append(material := json.loads(messages[0].text.partition("\n")[2]))
        if (failure := self.failure(len(self.materials), material)) is not None:
            return failure
        self.summarised += material["messages"]
        return RULE if RULE in str(material) else "Small talk."


def chat(agent, turns, **options):
    for turn in range(turns):
        result = agent.run(f"Remark {turn}. " + "It goes on. " * 12, thread_id="t", **options)
        assert result.answer == CHATTER.strip()
    return result


def steps(model):
    sent = (request["messages"] for request in model.requests)
    return ["\n".join(m.text for m in each) for each in sent if each[0].type == "system"]


def assert_all_fit(model):
    for request in model.requests:
        assert estimate_tokens("".join(m.text for m in request["messages"])) <= 2500


@pytest.mark.parametrize(("failure", "times"), [(OUTAGE, 1), (OUTAGE, 3), ("", 1), (FILTERED, 1)])
def test_a_failed_summary_is_made_later_and_no_request_lacks_the_users_words(failure, times):
    clerk = Clerk(lambda number, _: failure if number <= times else None)
    agent, model = scripted(clerk, **SUMMARISE)
    agent.run(RULE, thread_id="t")
    result = chat(agent, 17)
    assert all(RULE in step for step in steps(model))
    said = [line["text"][:9] for line in clerk.summarised if line["role"] == "user"]
    assert said[:4] == [RULE[:9], "Remark 0.", "Remark 1.", "Remark 2."]
    assert len(said) == len({*said}) and "backlog" not in result.context[-1]
    assert_all_fit(model)


def test_what_can_never_be_summarised_costs_few_steps_and_holds_up_nothing_else():
    clerk = Clerk(lambda _, material: FILTERED if RULE in str(material) else None)
    agent, model = scripted(clerk, refund, writes="allow", **SUMMARISE)
    agent.run(RULE, thread_id="t")
    agent.run("Refund my last order.", thread_id="t")
    chat(agent, 28)
    assert RULE in steps(model)[-1] and "K-204" in steps(model)[-1]
    assert clerk.summarised and len(clerk.materials) < 14
    assert_all_fit(model)
    replay(agent, "t").check()


def test_a_task_with_no_step_to_spare_leaves_the_summary_to_the_next():
    agent, model = scripted(clerk := Clerk(), **SUMMARISE)
    agent.run(RULE, thread_id="t")
    assert chat(agent, 12, budget=Budget(steps=1)).context[-1]["spans"] and not clerk.materials
    chat(agent, 1)
    assert {"role": "user", "text": RULE} in clerk.summarised
    assert_all_fit(model)


def test_a_history_that_is_longer_than_the_window_is_summarised_in_parts():
    agent, model = scripted(clerk := Clerk(), **SUMMARISE)
    history = [HumanMessage(RULE), AIMessage(f"First {CHATTER * 30} last.")]
    history += [kind(CHATTER) for _ in range(8) for kind in (HumanMessage, AIMessage)]
    agent.run("Hello.", thread_id="t", history=history)
    assert "backlog" not in chat(agent, 5).context[-1]
    assert all(RULE in step for step in steps(model))
    assert clerk.summarised[1]["text"].startswith("First")
    assert clerk.summarised[1]["text"].endswith("last.")
    assert_all_fit(model)


@pytest.mark.parametrize("euros", [315, 20])
def test_the_summary_is_told_who_spoke_and_what_was_really_written(euros):
    agent, _ = scripted(clerk := Clerk(), refund, writes="ask", **SUMMARISE)
    [pending] = agent.run("Refund my last order.", thread_id="t").pending
    arguments = {"order": "K-204", "euros": euros}
    decision = {"edit": {pending.id: arguments}} if euros == 20 else {"approve": [pending.id]}
    agent.resume("t", **decision)
    chat(agent, 12)
    asked, written, answered = clerk.summarised[:3]
    assert asked == {"role": "user", "text": "Refund my last order."}
    assert (written["tool"], written["write"], written["arguments"]) == (
        "refund",
        "done",
        arguments,
    )
    assert answered["role"] == "assistant"


NAMES = ["Aldous", "Brenner", "Castro", "Dunne", "Eriksen", "Foley", "Gupta", "Haas", "Ito"]
NAMES += ["朝阳仓库", "浦东门店", "Jensen", "Kovac", "Lund", "Moreau", "Novak"]


@tool(effect="read", outside=False)
def lease(tenant: str) -> str:
    """Read the lease of one tenant."""
    extra = "Parking is included. " if tenant == "Castro" else ""
    return f"Lease of {tenant}. {extra}" + "The rent is due monthly. " * 40


def whole(request):
    assert_valid(request["messages"])
    return [
        name for name in NAMES if any(f"Lease of {name}" in m.text for m in request["messages"])
    ]


@pytest.mark.parametrize(
    ("task", "names"),
    [
        ("Does any lease have a higher rent than Brenner's?", {"Brenner"}),
        ("Who else has parking?", {"Castro"}),
        ("Compare the rest with Aldous and Dunne.", {"Aldous", "Dunne"}),
        ("其他租约和朝阳仓库的比怎么样？", {"朝阳仓库"}),
        ("When is the rent due?", set()),
    ],
)
def test_the_result_that_the_task_asks_about_outlasts_newer_ones(task, names):
    order = sorted(NAMES, key=lambda name: name not in names)
    agent, model = scripted([*(call("lease", tenant=n) for n in order), "ok"], lease, window=2500)
    result = agent.run(task)
    assert {*whole(model.requests[-1])} - {*order[-7:]} == names
    assert all(step["tokens"] <= 2500 for step in result.context)


def test_a_yes_keeps_the_result_that_its_question_was_about():
    first, rest = ([call("lease", tenant=n) for n in part] for part in (NAMES[:3], NAMES[3:]))
    script = [*first, "Shall I compare Brenner with the others?", *rest, "ok"]
    agent, model = scripted(script, lease, window=2500)
    agent.run("Read three leases.", thread_id="t")
    agent.run("Yes.", thread_id="t")
    assert {*whole(model.requests[-1])} & {*NAMES[:8]} == {"Brenner"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("description", "said"),
    [
        ("Extend a warranty.", ["It broke.", "Shall I extend the warranty?", "Go ahead"]),
        ("Extend a warranty.", ["Extend my warranty.", "For which printer?", "Number 7"]),
        ("Extend a warranty.", ["Extend my warranty.", "Now?", "Yes", "Are you sure?", "Yes"]),
        ("Extend a warranty.", ["It broke.", f"{CHATTER * 9} Shall I extend the warranty?", "Ok"]),
        ("延长产品的保修期。", ["打印机坏了。", "需要我帮您延长保修吗？", "好的"]),
        ("延长产品的保修期。", ["我想延长保修", "确定吗？", "是的，麻烦了"]),
    ],
)
def test_a_follow_up_is_offered_the_tool_that_the_conversation_is_about(description, said):
    def made(name, text):
        return tool(lambda: "ok", effect="read", outside=False, name=name, description=text)

    tools = [made(f"meter_{n}", f"Read meter number {n}. 读取电表。") for n in range(40)]
    agent, model = scripted([*said[1::2], "Done."], *tools, made("prolong", description))
    for text in said[::2]:
        agent.run(text, thread_id="t")
    assert "prolong" in model.requests[-1]["tools"] and len(model.requests[-1]["tools"]) <= 21


@pytest.mark.parametrize("summarise", [False, True])
def test_a_write_that_has_left_the_window_is_not_repeated_unasked(summarise):
    options = {"window": 2500, "context": ContextPolicy(summarise=summarise), "writes": "allow"}
    agent, _ = scripted(Clerk(), refund, **options)
    for _ in range(2):  # the model can see the first, and so means the second
        assert agent.run("Refund my last order.", thread_id="t").stop == "answered"
    chat(agent, 16)
    [action] = agent.run("Refund my last order.", thread_id="t").pending
    assert "cannot see that refund was called" in action.reason
    replay(agent, "t").check()


def test_a_long_task_goes_on_with_other_writes_and_is_asked_about_an_old_one_later():
    script = [*(call("refund", order=f"K-{n}", euros=5) for n in range(60)), "Done."]
    script += [call("refund", order="K-0", euros=5)]
    options = {"window": 1200, "writes": "allow", "budget": Budget(steps=99, calls=99, attempts=99)}
    agent, model = scripted(script, refund, **options)
    assert len(agent.run("Refund them all.", thread_id="t").actions) == 60
    assert "'K-0'" not in str(model.requests[-1]["messages"])
    assert agent.run("And the first?", thread_id="t").stop == "awaiting_approval"


def test_a_summary_that_was_cut_off_counts_as_failed():
    cut = AIMessage("The user first said", response_metadata={"finish_reason": "length"})
    agent, model = scripted(Clerk(lambda number, _: cut if number == 1 else None), **SUMMARISE)
    agent.run(RULE, thread_id="t")
    chat(agent, 20)
    assert RULE in steps(model)[-1] and cut.text not in "".join(steps(model))
