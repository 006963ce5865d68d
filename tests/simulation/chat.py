"""Plays a chat. Its turns are stopped, resumed after later ones and run at once, and each is a chain of its own."""

import asyncio
import re
import uuid
from operator import attrgetter
from typing import NamedTuple

from agent_utilities import LoopGuards, load_conversation
from tests.simulation.chain import Chain, come_to_rest
from tests.simulation.script import Writer
from tests.simulation.world import World

_MOST_ROUNDS = 7
_LONG_QUERY_BYTES, _LOW_INPUT_LIMIT = 6_000, 4_000


class Answer(NamedTuple):
    at: float
    turn: str
    text: str


class Turn:
    def __init__(self, id, chat):
        self.id, self.world, self.results = id, World(4), []
        self.began_at = self.last_began_at = None
        self.wrote_at = None
        """When the first of its runs that made a write ended."""
        writer = chat.writer
        script = writer.bare_agent() if writer.random.random() < 0.75 else writer.graph(most_steps=2)
        query = f"{id} {'and so on ' * (_LONG_QUERY_BYTES // 10 if chat.is_long else 1)}"
        self.chain = Chain(script, self.world, chat.store, query, chat.id)

    @property
    def is_over(self):
        return self.results[-1].metadata.outcome in ("ok", "unverified")


class Chat:
    def __init__(self, seed, world, store):
        self.writer, self.store, self.id = Writer(f"chat {seed}", has_inner_caps=False), store, uuid.uuid4().hex
        self.is_long = self.writer.random.random() < 0.4
        self._world, self._turns, self._answers = world, [], []
        self._guards = LoopGuards(per_request_input_tokens_limit=_LOW_INPUT_LIMIT) if self.is_long else None

    async def play(self):
        pick, count = self.writer.random, self.writer.random.randint(3, 5)
        waiting = [Turn(f"turn{number}", self) for number in range(count)]
        for _ in range(_MOST_ROUNDS):
            ready = [*waiting[:2], *(it for it in self._turns if not it.is_over)]
            turns = pick.sample(ready, min(len(ready), pick.choice([1, 1, 2])))
            waiting = [it for it in waiting if it not in turns]
            self._world.seen["turns at once"] += 2 * (len(turns) == 2)
            # Two runs that used the store in the same instant would race in its threads.
            await asyncio.gather(*(self._run(it, after_seconds=pick.uniform(0, 1)) for it in turns))
            await come_to_rest(self._world)
            for turn in turns:
                await self._check(turn)
        await self._check_stored()
        for turn in self._turns:
            self._world.absorb(turn.world)

    async def _run(self, turn, after_seconds):
        pick, world = self.writer.random, self._world
        caps = self.writer.caps() if not turn.results and pick.random() < 0.5 else {}
        cancellation = (pick.randint(1, 4), pick.randint(0, 6)) if pick.random() < 0.15 else None
        await asyncio.sleep(after_seconds)
        world.note(f"{turn.id} is resumed" if turn.results else f"{turn.id} begins")
        world.seen["turns resumed" if turn.results else "turns"] += 1
        turn.last_began_at = world.now
        if not turn.results:
            turn.began_at = world.now
            self._turns.append(turn)
        await turn.chain.run_to_its_end(caps, self._guards, cancellation)

    async def _check(self, turn):
        """Check a run that has ended, and the history that its model was shown."""
        world, result = self._world, await turn.chain.checked_result()
        turn.results.append(result)
        if result.results.output is not None:
            self._answers.append(Answer(turn.chain.ended_at, turn.id, result.results.output))
        earlier = {it.id for it in self._turns if it.began_at < turn.began_at}
        latest = {id: text for id, text in self._answered(before=turn.last_began_at).items() if id in earlier}
        wrote = [it.id for it in self._turns if it.wrote_at is not None and it.wrote_at < turn.began_at]
        dropped = max(it.results.dropped_turns for it in turn.results)
        world.seen["runs without their oldest turns"] += bool(result.results.dropped_turns)
        for messages in turn.world.shown:
            *shown, (own, _) = _turns_in(messages)
            ids, owed = [id for id, _ in shown], {*self._answered(before=turn.began_at), *wrote}
            # A resume may also see a turn that was still running when its own began.
            before = {id: text for id, text in latest.items() if id in owed or id in ids}
            answered, missing = [(id, text) for id, text in shown if id in before], len(owed - {*ids})
            is_right = answered == list(before.items())[len(before) - len(answered) :] and missing <= dropped
            is_each_once = own == turn.id and len({*ids, own}) == len(ids) + 1
            world.require("turn", is_right and is_each_once, f"{turn.id} was shown {shown}, after {before} and {wrote}")
            world.seen.update(
                {"requests with a history": bool(shown), "unfinished turns shown": len(ids) - len(answered)}
            )
        turn.world.shown.clear()
        if turn.wrote_at is None and turn.world.applied.total():
            turn.wrote_at = turn.chain.ended_at

    async def _check_stored(self):
        stored = await load_conversation(self._turns[0].chain.graph, self.id, store=self.store)
        found = [(it.query.partition(" ")[0], it.output) for it in stored]
        is_each_once = sorted(id for id, _ in found) == sorted(it.id for it in self._turns)
        is_in_order = [it for it in found if it[1] is not None] == list(self._answered().items())
        self._world.require("turn", is_each_once and is_in_order, f"the store has {found}, after {self._answers}")

    def _answered(self, before=float("inf")):
        """Return the last answer of each turn that had one by then, in the order that those came."""
        latest = {it.turn: it for it in self._answers if it.at < before}
        return {it.turn: it.text for it in sorted(latest.values(), key=attrgetter("at"))}


def _turns_in(messages):
    """List the turns in a request, each with the first reply that was text."""
    turns = []
    for part in (part for message in messages for part in message.parts):
        if part.part_kind == "user-prompt" and (id := re.search(r"turn\d+", str(part.content))):
            turns.append((id[0], None))
        elif part.part_kind == "text" and turns[-1][1] is None:
            turns[-1] = turns[-1][0], part.content
    return turns
