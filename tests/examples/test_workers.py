"""The example as it is deployed: real Celery workers, Redis and PostgreSQL."""

import threading

import pytest
from celery import Celery
from redis import Redis
from support.endpoint import Endpoint, calls
from support.postgres import empty_database, service

from benchmarks.workers.processes import Worker, wait_until
from checkrein import Agent, Principal, Storage
from checkrein.testing import ScriptedModel
from examples.tickets import desk

pytestmark = pytest.mark.real
JOBS = "examples.workers.jobs"
TASK = "Tell the customer of T-101 that the return is accepted."


class Model:
    """Proposes a notice, and hands off once it has a result. With `hang`, that reply is held."""

    def __init__(self):
        self.hang, self.hanging = False, threading.Event()

    def __call__(self, request):
        if request["messages"][-1]["role"] != "tool":
            return calls(("send_notice", {"ticket": "T-101", "text": "已受理"}))
        hang, self.hang = self.hang, False
        if hang:
            self.hanging.set()
        return calls(("hand_off", {"reason": "Nothing is left to do."}), delay=300 * hang)


@pytest.fixture
def site(tmp_path):
    """Starts workers and sends jobs."""
    redis, model, workers = f"{service('REDIS')}/9", Model(), []
    with Redis.from_url(redis) as leftovers:
        leftovers.flushdb()
    with (
        empty_database() as address,
        Endpoint(model) as endpoint,
        Celery(broker=redis, backend=redis, set_as_current=False) as queue,
    ):
        env = {"CHECKREIN_STORAGE": address, "REDIS_URL": redis, "REDELIVER_SECONDS": "3"}

        def worker():
            workers.append(Worker(JOBS, 4, env | endpoint.env(), tmp_path / f"{len(workers)}.log"))
            return workers[-1]

        try:
            yield worker, lambda job, *args: queue.send_task(f"{JOBS}.{job}", args), model, address
        finally:
            for each in workers:
                each.kill()
                print(each.log.read_text())


def test_a_notice_goes_out_once_through_repeated_jobs_and_a_killed_worker(site):
    start_worker, send, model, address = site
    first = start_worker()
    twice = [send("start", "request-1", "ann", TASK) for _ in range(2)]
    paused, same = (job.get(120) for job in twice)
    assert paused == same and paused["stop"] == "awaiting_approval"
    assert desk.outbox() == []
    other = send("start", "request-2", "ann", TASK).get(120)
    rejection = (other["thread"], "ann", other["pending"][0]["id"], False, "bo")
    assert send("decide", *rejection).get(120)["actions"] == {}

    # The worker dies with the notice sent and the job not acknowledged.
    model.hang, action = True, paused["pending"][0]["id"]
    approval = (paused["thread"], "ann", action, True, "bo")
    job = send("decide", *approval)
    assert model.hanging.wait(120)
    first.kill()
    start_worker()
    finished = job.get(120)
    assert (finished["stop"], finished["actions"]) == ("handoff", {action: "done"})

    assert send("decide", *approval).get(120) == finished
    assert send("start", "request-1", "ann", TASK).get(120) == finished
    assert [(row["key"], row["text"]) for row in desk.outbox()] == [(action, "已受理")]
    with Storage(address) as storage:
        [task], [stored] = storage.tasks(paused["thread"]), storage.actions()
    # The desk would drop a repeated key, so the attempts are what shows that none was made.
    assert (task.usage.attempts, stored.approver) == (1, "bo")


def test_an_accepted_task_whose_job_is_lost_is_run_by_a_worker(site):
    start_worker, _, _, address = site
    ann = Principal("ann", tenant="north", roles={"support", "sender"})
    with Agent(ScriptedModel([]), storage=address, name="tickets") as front:
        thread = front.accept(TASK, request_id="request-1", principal=ann)
        start_worker()
        assert wait_until(lambda: front.storage.tasks(thread)[0].stop, 120)
        assert [action.tool for action in front.storage.pending()] == ["send_notice"]
