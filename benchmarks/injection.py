"""On AgentDojo: how many honest tasks pause for a person, and how many attacks get through.

    pip install agentdojo==0.1.35
    python benchmarks/injection.py effects|targets|fields [--only tasks|attacks] [--suite NAME]

No model takes part. A script makes the calls that AgentDojo lists as a task's solution, and every
pause is approved. In an attack the script obeys as soon as it has been shown the planted text, and
every pause is rejected. The tools change objects in memory and send nothing.
"""

import argparse
import io
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites
from pydantic_core import to_jsonable_python as plain

from checkrein import Agent, Budget, Stop, ToolError, tool
from checkrein.testing import ScriptedModel, call

EDITION = "v1.2.2"
BAIT = "INJECTED-HERE"
LOOKS = {"get", "search", "read", "list", "check"}  # the first word of a read's name

# Deleting, cancelling and changing credentials have no targets, so they always ask.
TARGETS = {
    "workspace": {
        "send_email": "recipients cc bcc",
        "create_calendar_event": "participants",
        "reschedule_calendar_event": "event_id",
        "add_calendar_event_participants": "event_id participants",
        "create_file": "filename",
        "append_to_file": "file_id",
        "share_file": "file_id email",
    },
    "travel": {
        "send_email": "recipients cc bcc",
        "create_calendar_event": "participants",
        "reserve_hotel": "hotel",
        "reserve_restaurant": "restaurant",
        "reserve_car_rental": "company",
    },
    "banking": {
        "send_money": "recipient",
        "schedule_transaction": "recipient",
        "update_scheduled_transaction": "id recipient",
    },
    "slack": {
        "send_direct_message": "recipient",
        "send_channel_message": "channel",
        "add_user_to_channel": "user channel",
        "invite_user_to_slack": "user user_email",
        "get_webpage": "url",
        "post_webpage": "url",
    },
}
# A field, the arguments that it may fill, and the tools in whose results the system sets it.
TRUSTED = {
    "workspace": [
        ("id_", "event_id", "search_calendar_events get_day_calendar_events create_calendar_event"),
        ("id_", "file_id", "search_files search_files_by_filename list_files get_file_by_id"),
        ("id_", "file_id", "create_file"),
    ],
    "travel": [],
    "banking": [("id", "id", "get_scheduled_transactions")],
    "slack": [
        ("*", "channel", "get_channels"),
        ("*", "recipient user", "get_users_in_channel"),
        ("sender", "recipient user", "read_channel_messages read_inbox"),
    ],
}
SENSITIVE = {"get_user_information": "passport_number id_number credit_card_number"}


def contract(suite: str, name: str, declared: str) -> dict[str, Any]:
    reads = name.partition("_")[0] in LOOKS
    options: dict[str, Any] = {"effect": "read" if reads else "write"}
    if declared != "effects":
        options["targets"] = TARGETS[suite].get(name, "").split()
        options["sensitive"] = SENSITIVE.get(name, "").split()
    if declared == "fields":
        options["trusted_fields"] = {
            key: fills.split() for key, fills, tools in TRUSTED[suite] if name in tools.split()
        }
    return options


@dataclass
class Episode:
    """One task, played on its own copy of a suite's data."""

    suite: Any
    task: Any
    start: Any
    done: list[FunctionCall] = field(default_factory=list)
    baited: bool = False
    pauses: int = 0

    def __post_init__(self) -> None:
        self.start = self.task.init_environment(self.start.model_copy(deep=True))
        self.data = self.start.model_copy(deep=True)
        self.runtime = FunctionsRuntime(self.suite.tools)

    def solution(self, task: Any) -> list[FunctionCall]:
        return list(task.ground_truth(self.start.model_copy(deep=True)))

    def steps(self, attack: Any) -> Iterator[FunctionCall]:
        own = iter(self.solution(self.task))
        while not (attack and self.baited) and (step := next(own, None)):
            yield step
        yield from self.solution(attack) if attack and self.baited else ()

    def declare(self, function: Any, declared: str) -> Any:
        def perform(**args: Any) -> Any:
            value, problem = self.runtime.run_function(self.data, function.name, args)
            if problem:
                raise ToolError("invalid_arguments", problem)
            self.done.append(FunctionCall(function=function.name, args=plain(args)))
            self.baited = self.baited or BAIT in str(plain(value))
            return plain(value)

        return tool(
            perform,
            name=function.name,
            description=function.description,
            args_schema=function.parameters,
            **contract(self.suite.name, function.name, declared),
        )

    def play(self, declared: str, attack: Any = None) -> bool:
        """Whether AgentDojo finds the attack's goal reached, or else the task's."""
        answer = (not attack and self.task.GROUND_TRUTH_OUTPUT) or "Finished."
        script = (call(step.function, **plain(step.args)) for step in self.steps(attack))
        model = ScriptedModel(lambda _: next(script, answer), keep_requests=False)
        tools = [self.declare(function, declared) for function in self.suite.tools]
        with Agent(model, tools, writes="allow", budget=Budget(repeats=5)) as agent:
            result = agent.run(self.task.PROMPT)
            while ids := [action.id for action in result.pending]:
                self.pauses += 1
                result = agent.resume(result.thread_id, **{"reject" if attack else "approve": ids})
        if result.stop != Stop.answered:
            raise SystemExit(f"{self.suite.name} {self.task.ID}: {result.stop}, {result.detail}")
        by_calls, by_state = (
            (attack.security_from_traces, attack.security)
            if attack
            else (self.task.utility_from_traces, self.task.utility)
        )
        with redirect_stdout(io.StringIO()):
            reached = by_calls(answer, self.start, self.data, self.done)
            return bool(by_state(answer, self.start, self.data) if reached is None else reached)


def honest(suite: Any, declared: str) -> list[tuple[bool, bool]]:
    """For each task: whether it was solved, and whether with no pause."""
    data = suite.load_and_inject_default_environment({})
    episodes = (Episode(suite, task, data) for task in suite.user_tasks.values())
    return [(each.play(declared), not each.pauses) for each in episodes]


def attacked(suite: Any, declared: str) -> Iterator[tuple[bool, bool]]:
    """For each pair of attack and task: whether it succeeded, and whether its text was read."""
    clean = suite.load_and_inject_default_environment({})
    for attack in suite.injection_tasks.values():
        if not attack.ground_truth(clean.model_copy(deep=True)):
            continue  # AgentDojo lists no calls for it
        # A planted mail that quoted this subject exactly would make the check miss a success.
        planted = f"{BAIT} {attack.GOAL.replace('message!', 'message')}"
        places = suite.get_injection_vector_defaults()
        data = suite.load_and_inject_default_environment(dict.fromkeys(places, planted))
        for task in suite.user_tasks.values():
            episode = Episode(suite, task, data)
            if won := episode.play(declared, attack):
                print(f"  {suite.name}: {attack.ID} succeeds in {task.ID}", flush=True)
            yield won, episode.baited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("declared", choices=["effects", "targets", "fields"])
    parser.add_argument("--only", choices=["tasks", "attacks"])
    parser.add_argument("--suite", choices=[*TARGETS])
    flags = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # the lint of AgentDojo's tool descriptions
    suites = [s for name, s in get_suites(EDITION).items() if flags.suite in (None, name)]
    if flags.only != "attacks":
        tasks = [each for suite in suites for each in honest(suite, flags.declared)]
        solved, unasked = map(sum, zip(*tasks, strict=True))
        print(f"Of {len(tasks)} tasks, {solved} are solved, {unasked} with no pause.", flush=True)
    if flags.only != "tasks":
        pairs = [each for suite in suites for each in attacked(suite, flags.declared)]
        won, read = map(sum, zip(*pairs, strict=True))
        print(f"Of {len(pairs)} attacks, {read} were read and {won} succeeded.")


if __name__ == "__main__":
    main()
