"""Replay runs a stored thread through today's code, with no model, no tool and no effect.

`reading` makes a `recording` of the thread's journal, and `player` runs it again. The new run is
then read in the same way, and `comparing` finds the first difference between the two.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checkrein.agent import Agent
from checkrein.errors import UsageError
from checkrein.evals.playback.comparing import (
    Divergence,
    context_change,
    first_difference,
    pinned_changes,
)
from checkrein.evals.playback.files import from_text, to_text
from checkrein.evals.playback.player import Player
from checkrein.evals.playback.reading import load_recording
from checkrein.evals.playback.recording import Recording, Task
from checkrein.evals.playback.upgrade import page_of, upgraded
from checkrein.graph.config import AgentConfig
from checkrein.graph.delegation import AgentAsTool
from checkrein.redaction import Redactor, printable
from checkrein.runtime.textfiles import read_text
from checkrein.storage import Storage
from checkrein.trace.export import write_private

Numbered = dict[int, Task]  # by their place in the thread, from 1


@dataclass(frozen=True, repr=False)
class Replay:
    """The result of `replay`. It is true if today's code decides everything as recorded.

    Attributes:
        divergence: The first difference (`task`, `step`, `what`, `recorded`, `now`), or None.
        changed: The recorded value and today's, for each pinned version that differs.
        tasks: The number of recorded tasks.
        steps: The number of recorded steps.
    """

    divergence: Divergence | None
    changed: Mapping[str, tuple[Any, Any]]
    tasks: int
    steps: int
    _agent: Agent[Any] = field(compare=False)
    _recording: Recording = field(compare=False)
    _deps: Any = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return self.divergence is None

    def __repr__(self) -> str:
        same = f"Same as recorded: {self.tasks} task(s), {self.steps} step(s)."
        lines = [str(self.divergence or same)]
        for name, (then, now) in self.changed.items():
            how = "added" if then is None else "removed" if now is None else f"{then} -> {now}"
            lines.append(f"Changed: {name} ({how})")
        if self.divergence and not self.changed:
            lines.append("No pinned version changed, so look at rules, checks and options.")
        elif self and self.changed:
            lines.append("The replies are the recorded ones: a model may now reply differently.")
        return printable("\n".join(lines))

    def check(self) -> None:
        """Raise `AssertionError` with the whole report if the run diverged. Use it in tests."""
        __tracebackhide__ = True
        if self.divergence:
            raise AssertionError(repr(self))

    def save(self, path: str | os.PathLike[str], *, redact: bool = True) -> None:
        """Save the recorded run as a JSON file, which `replay` takes in place of a thread.

        Raises:
            CheckreinError: Redaction would change the run. Pass `redact=False` to save it as it is.
        """
        text = to_text(self._recording, self._agent._config.guard.redactor() if redact else None)
        if redact:
            found = _replay(self._agent, from_text(text, path), self._deps).divergence
            if _place(found) != _place(self.divergence):
                raise UsageError(
                    f"{path} was not saved, because the run depends on a value that redaction "
                    "masks. Record it with made-up data, or save it as it is with --unredacted "
                    f"(redact=False). Once redacted: {found or 'it no longer diverges.'}"
                )
        write_private(Path(path), text)


def replay(agent: Agent[Any], source: str | os.PathLike[str], *, deps: Any = None) -> Replay:
    """Run a recorded thread through today's code. No model is asked and no tool runs.

    It diverges at the first difference in a call, a verdict, a result, a pause, the stop or the
    answer. A changed prompt or tool is only listed in `changed`.

    Args:
        agent: The agent as it is today.
        source: A thread id in its storage, or a saved run: a `Path`, or a name ending in `.json`.
        deps: For rules and checks that need dependencies.
    """
    if is_file(source):
        path = Path(source).expanduser()
        return _replay(agent, from_text(read_text(path), path), deps)
    guard = agent._config.guard
    return _replay(agent, load_recording(guard.database, str(source), guard.name), deps)


def is_file(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, os.PathLike) or source.lower().endswith(".json")


def _replay(agent: Agent[Any], recording: Recording, deps: Any) -> Replay:
    recording = upgraded(recording)
    changed = {
        name: (then, now)
        for task in recording.tasks
        for name, then, now in pinned_changes(task.pinned, agent._config.guard.snapshot)
    }
    divergence, played = _play_all(agent._config, recording, agent._config.guard.redactor(), deps)
    # Masks change what fits the window, so a redacted recording's context is not compared.
    for number, now in () if recording.redacted else played.items():
        if step := context_change(recording.tasks[number - 1], now):
            changed.setdefault("context", ("as recorded", f"another selection from step {step}"))
    steps = sum(len(leg.turns) for task in recording.tasks for leg in task.legs)
    return Replay(divergence, changed, len(recording.tasks), steps, agent, recording, deps)


def _play_all(
    config: AgentConfig, recording: Recording, redact: Redactor, deps: Any
) -> tuple[Divergence | None, Numbered]:
    """Replay each lane of the thread, and then each sub-agent's task by itself."""
    config = replace(config, page=page_of(recording, config.page))
    redact.learn(
        [[c.args, c.data] for task in recording.tasks for leg in task.legs for c in leg.calls]
    )
    lanes, played, divergence = dict[int, Numbered](), Numbered(), None
    for number, task in enumerate(recording.tasks, 1):
        lanes.setdefault(task.lane, {})[number] = task
    for lane in lanes.values():
        with Storage(None) as scratch:
            divergence, now = _play(Player(config, scratch, deps), lane, redact)
        played |= now
        if divergence:
            break
    for number, task in enumerate(recording.tasks, 1):
        for child in task.children:
            sub_agent = config.toolbox.sub_agents.get(child.tool)
            if not divergence and isinstance(sub_agent, AgentAsTool):
                below = sub_agent.runner_for(config.guard).config
                found, _ = _play_all(below, Recording(tasks=[child]), redact, deps)
                what = found and f"{found.what}, in the sub-agent {child.tool}"
                divergence = found and replace(found, task=number, what=str(what))
    return divergence, played


def _play(player: Player, lane: Numbered, redact: Redactor) -> tuple[Divergence | None, Numbered]:
    played = Numbered()
    legs = [(n, task, i) for n, task in lane.items() for i in range(len(task.legs))]
    for number, task, index in sorted(legs, key=lambda each: each[1].legs[each[2]].order):
        try:
            now = player.play(number, task, task.legs[index])
        except UsageError as error:
            what = "a person's decision" if index else "the request"
            step, refusal = task.legs[index - 1].step if index else 0, redact(str(error))
            return Divergence(number, step, what, "accepted", printable(refusal)), played
        before = len(played[number].legs) if index else 0
        played[number] = now
        if found := first_difference(number, task, task.legs[index], now, before, redact):
            return found, played
    return None, played


def _place(divergence: Divergence | None) -> object:
    return divergence and (divergence.task, divergence.step, divergence.what)
