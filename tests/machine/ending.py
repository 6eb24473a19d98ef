"""When faults end, people work through their lists, and then everything must be finished."""

from machine.checks import PAUSES, View
from machine.moves import Decide, Deliver, Recover, Resume, Say, Settle, Unhalt
from machine.world import DEPS

from checkrein.evals import replay

MOST_STEPS = 150


def finish(scene):
    scene.world.luck.clear()
    scene.world.outages.clear()
    scene.step(Unhalt())
    for _ in range(MOST_STEPS):
        if not (move := _next_move(scene)):
            break
        scene.step(move)
    seen = View(scene)
    left = [*seen.unfinished_actions(), *seen.unfinished_tasks()]
    assert not left, f"It never finishes: {left[0]}"
    for thread in scene.threads():
        scene.step(Say([], thread))  # the model then checks all of the thread's messages
        assert scene.storage.tasks(thread)[-1].stop == "answered"


def replay_all(scene):
    """Replay each thread that has run under today's release only."""
    threads = [thread for thread in scene.threads() if thread not in scene.redeployed]
    return [replay(scene.worker(0).agent, thread, deps=DEPS) for thread in threads]


def _next_move(scene):
    for move in (Settle(), Decide(), Deliver()):
        if move.is_possible(scene):
            return move
    if View(scene).left_to_recover():
        return Recover()
    paused = [task for stop in PAUSES for task in scene.storage.threads(stop=stop)]
    return Resume(paused[0].thread_id) if paused else None
