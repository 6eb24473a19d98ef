"""Workers with an empty database, an empty queue and a service that counts their effects."""

import secrets
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Any, Self

import psycopg
from celery import Celery
from redis import Redis

from benchmarks.crash.service import Effect, Service
from benchmarks.workers.processes import Servers, Worker, wait_until
from checkrein import Agent, Principal, StorageError, ThreadBusy
from checkrein.testing import ScriptedModel

REDELIVER_SECONDS = 15
_JOB = "examples.workers.jobs.start"


class Fleet:
    """`rate` is the writes a second that all workers together may start; 0 sets no limit."""

    def __init__(
        self, servers: Servers, world: Service, workers: int, threads: int, rate: int = 0
    ) -> None:
        self._name = f"run_{secrets.token_hex(4)}"
        with psycopg.connect(servers.postgres, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {self._name}")
        self.address = f"{servers.postgres.rpartition('/')[0]}/{self._name}"
        self._storage = f"{servers.for_workers.rpartition('/')[0]}/{self._name}"
        self.effects: list[Effect] = world.effects[self._name]
        self._redis = Redis.from_url(servers.redis)
        self._redis.flushall()
        self._queue = Celery(broker=servers.redis, backend=servers.redis, set_as_current=False)
        self._folder, self._threads = servers.folder, threads
        self._env = {
            "CHECKREIN_STORAGE": self._storage,
            "REDIS_URL": servers.redis,
            "REDELIVER_SECONDS": str(REDELIVER_SECONDS),
            "WORLD_PORT": str(world.port),
            "WORLD_BOOK": self._name,
            "WORLD_RATE": str(rate),
        }
        self._started: list[Worker] = []
        self.workers = [self._start() for _ in range(workers)]

    def _start(self) -> Worker:
        log = self._folder / f"{self._name}-{len(self._started)}.log"
        self._started.append(Worker("benchmarks.workers.app", self._threads, self._env, log))
        return self._started[-1]

    def kill_and_replace(self, worker: Worker) -> None:
        worker.kill()
        self.workers[self.workers.index(worker)] = self._start()

    def await_workers(self) -> None:
        if not wait_until(lambda: all(worker.is_ready() for worker in self.workers), 180):
            raise RuntimeError(f"The workers did not start:\n{self.logs()}")

    def submit(self, orders: Iterable[str], rate: float, dropped: Container[str]) -> None:
        """As a web service would. The `dropped` are accepted, but their jobs are never sent."""
        ann = Principal("ann", tenant="north")
        with Agent(ScriptedModel([]), storage=self._storage, name="notices") as front:
            for order in orders:
                while True:
                    time.sleep(1 / rate)
                    with suppress(StorageError, ThreadBusy):
                        front.accept(order, request_id=order, principal=ann)
                        break
                self.send([] if order in dropped else [order])

    def send(self, orders: Iterable[str]) -> None:
        for order in orders:
            self._queue.send_task(_JOB, [order, "ann", order], task_id=order)

    def unanswered(self, orders: Iterable[str]) -> list[str]:
        """Those whose jobs have neither returned nor failed."""
        return [order for order in orders if not self._queue.AsyncResult(order).ready()]

    def is_idle(self) -> bool:
        """Whether every job has been acknowledged. These are the keys of Celery's transport."""
        for _ in range(2):  # a job that is being fetched is under neither for a moment
            if self._redis.exists("celery", "unacked"):
                return False
            time.sleep(1)
        return True

    def sql(self, query: str) -> list[Any]:
        with psycopg.connect(self.address) as connection:
            return connection.execute(query).fetchall()

    def logs(self) -> str:
        return "".join(worker.log.read_text() for worker in self._started)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.kill()
        self._queue.close()
        self._redis.close()
