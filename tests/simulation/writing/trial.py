"""Plays one program twice: undisturbed, and then through faults, stops and resumes."""

import asyncio
import uuid

from agent_utilities import ExecutionBudget, LoopGuards, load_run, resume_graph, run_graph
from tests.simulation.writing.actors import Cast
from tests.simulation.writing.person import LOST, NEEDLESS, Person
from tests.simulation.writing.script import CARELESS, Author
from tests.simulation.writing.server import Server

_MOST_RUNS, _MOST_STOPS = 10, 2
_NO_CAPS = dict.fromkeys(ExecutionBudget.model_fields)


async def play_program(seed, world, store):
    author = Author(seed)
    program, pick = author.program(), author.random
    calm = Cast(Server(lambda text: None))
    result = await run_graph(calm.graph(program.graph), "go", **_options(calm, {}))
    world.require("crash", result.metadata.outcome == "ok", f"undisturbed, the program ended with {result.error}")
    expected = calm.server.state()

    world.note(f"a program that {program.style}")
    cast = Cast(Server(world.note, program.faults))
    graph, person, last, reviewed = cast.graph(program.graph), Person(cast), None, set()
    store = store if pick.random() < 0.8 else None
    guards = LoopGuards(tool_timeout_seconds=pick.choice([None, None, 30]))
    for number in range(_MOST_RUNS if store else 1):
        decisions, id = {}, uuid.uuid4().hex
        options = _options(cast, _caps(pick) if store and number < _MOST_STOPS else {}) | {"guards": guards}
        for pending in last.handoff.pending if last else ():
            decisions = person.decide(pending)[0] | decisions
        world.note(f"run with {options['budget'].model_dump(exclude_none=True)} and {decisions}")
        if last:
            work = resume_graph(graph, last.metadata.run_id, store=store, new_run_id=id, decisions=decisions, **options)
        else:
            work = run_graph(graph, "go", store=store, run_id=id, **options)
        is_cancelled = store and number < _MOST_STOPS and pick.random() < 0.2
        last = await _ended(work, pick.uniform(0.01, 3) if is_cancelled else None) or await load_run(id, store=store)
        outcome, state = last.metadata.outcome, cast.server.state()
        world.note(f"ended {outcome}: {last.error}")

        doubled = [what for what in state - expected if not what.endswith(" held")]
        world.require("write", not doubled, f"the server has too much of {doubled}")
        is_only_listed = outcome == "needs_review" and not any(person.decide(it)[1] for it in last.handoff.pending)
        world.require("review", program.style == CARELESS or not is_only_listed, f"nothing is in doubt: {last.error}")
        if outcome == "ok":
            dropped = expected - state - cast.lost_within_the_limit
            world.require("ok", not dropped and not state - expected, f"the server has {state}, not {expected}")
            world.seen.update({(program.style, "ok"): 1, (program.style, "the limit"): state != expected})
            break
        for pending in (it for it in last.handoff.pending if it.id not in reviewed):
            if about := person.decide(pending)[1]:  # Otherwise it is only listed, and a resume needs no decision.
                reviewed.add(pending.id)
                is_avoidable = program.style != CARELESS and about != LOST
                world.seen[program.style, NEEDLESS if is_avoidable else about] += 1
                world.require("review", not is_avoidable, str(pending))
    world.seen += cast.seen
    world.seen.update({(program.style, "programs"): 1, (program.style, "runs"): number + 1})


def _options(cast, caps):
    return {"deps": cast, "gateway": cast.server.gateway, "budget": ExecutionBudget(**_NO_CAPS | caps)}


def _caps(pick):
    most = {
        "side_effects": 5,
        "external_attempts": 5,
        "node_transitions": 5,
        "model_requests": 3,
        "duration_seconds": 4,
    }
    return {f"max_{name}": pick.randint(1, most[name]) for name in pick.sample(list(most), pick.choice([0, 1, 1]))}


async def _ended(work, cancel_after):
    """Give the run's result, or None if it was cancelled."""
    task = asyncio.create_task(work)
    await asyncio.wait([task], timeout=cancel_after)
    task.cancel()
    await asyncio.wait([task])
    await asyncio.sleep(2_000)  # For whatever it may have left running.
    return None if task.cancelled() else task.result()
