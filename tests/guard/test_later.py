"""Calls whose result comes later: a question to the user, and a long job."""

import asyncio

import pytest
from langchain_core.tools import tool as langchain_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from support.agents import assert_valid, codes, lookup_tool, results, scripted
from support.lapses import expire_calls

from checkrein import CheckreinError, Later, NotOwner, Principal, ToolContext, ToolError, tool
from checkrein.evals import replay
from checkrein.testing import call
from checkrein.tools.builtin import ask_user

EXPORT = call("export", month=3)


class Office:
    def __init__(self, location):
        self.location, self.jobs = location, []

        @tool(effect="write", fields=["url"])
        def export(month: int, ctx: ToolContext) -> Later:
            """Start the export of one month's orders."""
            self.jobs.append(ctx.wait_id)
            return Later({"job": month}, expires_in=3600)

        self.tools = [export, ask_user, lookup_tool()]

    def agent(self, *script):
        agent, self.model = scripted(script, *self.tools, writes="allow", storage=self.location)
        return agent

    def heard(self):
        assert_valid(messages := self.model.requests[-1]["messages"])
        return [each.get("data") or each["error"]["code"] for each in results(messages)]


@pytest.fixture
def office(location):
    return Office(location)


def test_a_question_pauses_the_task_and_holds_the_calls_after_a_write(office):
    script = [[call("ask_user", question="哪个月？"), EXPORT]]
    paused = office.agent(*script).run("Export.", thread_id="t")
    [wait] = paused.waiting
    assert (paused.stop, wait.note, office.jobs) == ("awaiting_result", "哪个月？", [])
    agent = office.agent()
    assert agent.storage.waiting() == [wait]
    assert agent.resume("t").usage.attempts == paused.usage.attempts == 1
    again = office.agent(EXPORT).resume("t", results={wait.id: "三月"})
    assert (again.task_id, [each.id for each in again.waiting]) == (paused.task_id, office.jobs)
    done = office.agent("Done.").resume("t", results={office.jobs[0]: {"url": "u"}})
    assert (done.answer, office.heard()[::2], done.usage.steps) == (
        "Done.",
        ["三月", {"url": "u"}],
        3,
    )
    replay(agent, "t").check()


def test_the_history_shows_questions_and_their_answers_each_under_its_task(office):
    agent = office.agent(*(call("ask_user", question=q) for q in ("哪个月？", "Year?")), EXPORT)
    [wait] = agent.run("Export.", thread_id="t").waiting
    assert [message.text for message in agent.history("t")] == ["Export.", "哪个月？"]
    first = agent.resume("t", results={wait.id: "三月"}).task_id
    second = agent.run("2030.", thread_id="t").task_id
    assert [(m.type, m.text, m.response_metadata["task_id"]) for m in agent.history("t")] == [
        *[("human", "Export.", first), ("ai", "哪个月？", first), ("human", "三月", first)],
        *[("ai", "Year?", first), ("human", "2030.", second)],
    ]


def test_the_history_shows_each_question_of_a_sub_agent(office):
    child, _ = scripted([call("ask_user", question=q) for q in ("Month?", "Year?")], ask_user)
    office.tools = [child.as_tool(name="clerk", description="Hand a job to the clerk.")]
    agent = office.agent(call("clerk", task="Export."))
    [wait] = agent.run("Export.", thread_id="t").waiting
    agent.resume("t", results={wait.id: "March"})
    said = [message.text for message in agent.history("t")]
    assert said == ["Export.", "Month?", "March", "Year?"]


def test_the_next_message_takes_the_place_of_an_answer(office):
    [wait] = office.agent(call("ask_user", question="When?")).run("Go.", thread_id="t").waiting
    agent = office.agent("Fine.")
    agent.run("In March.", thread_id="t")
    assert office.heard()[0] == "In March." and agent.storage.waiting() == []
    with pytest.raises(CheckreinError, match="No call"):
        agent.resume("t", results={wait.id: "late"})
    replay(agent, "t").check()


@pytest.mark.parametrize("moved_on", [False, True])
def test_a_jobs_result_is_heard_once_however_often_it_comes(office, moved_on):
    paused = office.agent(EXPORT).run("Export.", thread_id="t")
    assert [action.status for action in paused.actions] == ["started"]
    if moved_on:
        office.agent(EXPORT, "Not yet.").run("Is it ready?", thread_id="t")
        assert office.heard() == ["pending", "pending"]
    agent, [job] = office.agent("Ready."), office.jobs
    assert agent.storage.unsettled() == []
    with pytest.raises(NotOwner):
        agent.resume("t", results={job: "forged"}, principal=Principal("eve"))
    with pytest.raises(CheckreinError, match="No call"):
        agent.resume("t", results={"guessed": "forged"})
    done = asyncio.run(agent.aresume("t", results={job: {"url": "u", "secret": 1}}))
    twice = agent.resume("t", results={job: {"url": "other"}})
    assert (done.answer, twice.task_id, office.heard()[-1]) == (
        "Ready.",
        done.task_id,
        {"url": "u"},
    )
    assert [(a.status, a.result) for a in agent.storage.actions()] == [("done", {"url": "u"})]
    assert (len(office.model.requests), len(office.jobs), agent.storage.waiting()) == (1, 1, [])
    replay(agent, "t").check()


@pytest.mark.parametrize(
    ("code", "status", "stop"),
    [("rejected", "not_done", "answered"), ("timeout", "unknown", "outcome_unknown")],
)
def test_a_job_can_fail(office, code, status, stop):
    office.agent(EXPORT).run("Export.", thread_id="t")
    agent = office.agent("It failed.")
    done = agent.resume("t", results={office.jobs[0]: ToolError(code, "No orders.")})
    assert (done.stop, [action.status for action in done.actions]) == (stop, [status])
    replay(agent, "t").check()


def test_a_write_whose_result_never_came_is_in_doubt_and_not_repeated(office):
    office.agent(EXPORT).run("Export.", thread_id="t")
    agent = office.agent(EXPORT)
    expire_calls(agent.storage)
    with pytest.raises(CheckreinError, match="expired"):
        agent.resume("t", results={office.jobs[0]: "late"})
    assert agent.resume("t").stop == "outcome_unknown"
    assert agent.run("Again.", thread_id="t").stop == "outcome_unknown"
    assert [action.id for action in agent.storage.unsettled()] == office.jobs
    replay(agent, "t").check()


@pytest.mark.parametrize("is_async", [False, True])
def test_langgraphs_interrupt_pauses_and_its_tool_gets_each_answer(location, is_async):
    sent = []

    def send(to: str) -> str:
        """Send a letter once a person has worded it."""
        sent.append((to, interrupt("Subject?"), interrupt({"ask": "Body?"})))
        return "sent"

    async def asend(to: str) -> str:
        """Send a letter once a person has worded it."""
        return send(to)

    def agent(*script):
        sending = langchain_tool("send")(asend if is_async else send)
        return scripted(script, sending, writes="allow", storage=location)[0]

    [first] = agent(call("send", to="bo")).run("Send.", thread_id="t").waiting
    [second] = agent().resume("t", results={first.id: None}).waiting
    assert (first.note, second.note) == ("Subject?", {"ask": "Body?"})
    assert agent().resume("t", results={first.id: "again"}).waiting == [second]
    done = agent("Sent.").resume("t", results={second.id: "Hello"})
    assert (sent, [action.status for action in done.actions]) == ([("bo", None, "Hello")], ["done"])
    replay(agent(), "t").check()


def test_a_graph_inside_a_tool_cannot_pause_since_it_would_start_over(caplog):
    inner = StateGraph(MessagesState).add_node("ask", lambda state: interrupt("Sure?"))
    inner = inner.add_edge(START, "ask").compile()

    @tool(effect="read", outside=False)
    def nested() -> str:
        """Run another graph that wants to pause."""
        return str(inner.invoke({"messages": []}))

    agent, _ = scripted([call("nested"), "It failed."], nested)
    assert codes(agent.run("Go.")) == ["internal"]
    assert "as_tool" in caplog.text
