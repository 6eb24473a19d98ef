"""When faults end, people work through their lists, and then everything must be finished."""

from checkrein.evals import replay
from machine.checks import PAUSES, View
from machine.moves import Decide, Deliver, Recover, Resume, Settle, Unhalt
from machine.world import DEPS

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
    for thread in {*scene.threads()} - scene.redeployed if scene.replays else ():
        replay(scene.worker(0).agent, thread, deps=DEPS).check()
        scene.tally["replays"] += 1


def _next_move(scene):
    for move in (Settle(), Decide(), Deliver()):
        if move.is_possible(scene):
            return move
    if View(scene).left_to_recover():
        return Recover()
    paused = [task for stop in PAUSES for task in scene.storage.threads(stop=stop)]
    return Resume(paused[0].thread_id) if paused else None
