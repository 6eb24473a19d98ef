"""The state machine: Hypothesis draws moves and faults, and a `Scene` checks each step."""

import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from machine.ending import finish, replay_all
from machine.faults import Crash, Meanwhile, Outage
from machine.moves import MOVES, Idle, mostly
from machine.scene import WORKERS, Scene


def _any_of(weighted):
    return st.sampled_from(weighted).flatmap(lambda strategy: strategy)


# Hypothesis fills its first examples with the first choice, and shrinks towards it.
moves = _any_of([st.just(Idle()), *(strategy for _, strategy in MOVES)])
interruptions = _any_of([strategy for kind, strategy in MOVES if kind.interrupts])
points = st.sampled_from(
    [
        *range(12),
        *range(24),
        *range(24),
        *range(24, 64, 2),
        *["in a tool", "after an effect", "in the model"] * 8,
    ]
)
faults = _any_of(
    [
        *[st.none()] * 3,
        *[st.builds(Crash, points)] * 2,
        st.builds(Outage, points, st.sampled_from([1, 2, 1000])),
        *[st.builds(Meanwhile, points, interruptions, st.booleans())] * 2,
    ]
)


@contextmanager
def sqlite_file():
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/runs.db"


class Machine(RuleBasedStateMachine):
    """No draw depends on the state, so the steps that it prints mean the same in a `Scene`."""

    def __init__(self, new_location, tally):
        super().__init__()
        self._new_location, self._tally = new_location, tally
        self._stack, self._is_sound = ExitStack(), False

    @initialize(writes=mostly("allow", "ask"))
    def start(self, writes):
        location = self._stack.enter_context(self._new_location())
        self.scene = self._stack.enter_context(Scene(location, writes, self._tally))
        self.scene.tally["examples"] += 1

    def step(self, move, fault, worker):
        self._is_sound = False
        self.scene.step(move, fault, worker)
        self._is_sound = True

    def teardown(self):
        with self._stack:
            if self._is_sound:
                finish(self.scene)
                for replayed in replay_all(self.scene):
                    replayed.check()
                    self._tally["replayed"] += 1


def explore(
    examples,
    number,
    *,
    steps=30,
    new_location=sqlite_file,
    shrink=True,
    moves=moves,
    faults=faults,
):
    """Run the machine from the seed `number`. Raise what it finds, or return what it has done."""

    class Drawn(Machine):
        @rule(move=moves, fault=faults, worker=st.integers(0, WORKERS - 1))
        def step(self, move, fault, worker):
            super().step(move, fault, worker)

    tally = Counter()
    chosen = settings(
        max_examples=examples,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=[*HealthCheck],
        phases=[Phase.generate, *[Phase.shrink] * shrink],
    )
    make = seed(number)(lambda: Drawn(new_location, tally))
    run_state_machine_as_test(make, settings=chosen)
    return tally
