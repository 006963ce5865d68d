"""Estimates what the rest of a plan needs of each cap, from what its steps have used so far."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from graphlib import TopologicalSorter

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model

from agent_utilities.budget.claim import PICOS_PER_USD, USEFUL_OUTPUT
from agent_utilities.budget.prices import PriceTerms, Rates
from agent_utilities.context import Run
from agent_utilities.graph.definition import PLANNER, ModelRole, Role, asks_a_model
from agent_utilities.graph.items import is_a_list
from agent_utilities.graph.state import GraphState
from agent_utilities.metering.conversation import ASSUMED_CONTEXT_WINDOW, tariff_for
from agent_utilities.metering.underlying import underlying_models
from agent_utilities.models.caps import CAPS, Cap
from agent_utilities.models.copies import CopyAbandoned, copy_of
from agent_utilities.models.plan import Step
from agent_utilities.models.text import BYTES_PER_TOKEN, as_text, byte_length, without_files
from agent_utilities.models.usage import Usage, use_of

_MARGIN = 1.5
_UNSEEN_REPLY_TOKENS, _UNSEEN_REQUESTS, _UNSEEN_SECONDS = 1_000, 2, 10
_ROLES_SECONDS, _ROLES_REQUESTS = 60, 3
_FRAMING_BYTES, _TITLE_BYTES = 1_000, 100
_RESULTS_SAMPLED, _MOST_BYTES_MEASURED, _MOST_RESULTS_MEASURED = 8, 200_000, 16
_UNSEEN_ITEMS, _LABEL_BYTES = 20, 60
_DENSE_BYTES_PER_TOKEN = 2

Needs = dict[Cap, float]


class Forecast:
    """What a stopped run's unfinished steps, and the roles after them, are likely to need."""

    def __init__(self, state: GraphState, run: Run) -> None:
        self._state, self._run, self._used = state, run, state.used_by_step()
        steps = {it.id: it for it in (*state.resumed.reopened, *state.plan.steps)}
        self._steps = [it for it in steps.values() if it.id not in state.finished]
        self._stop = state.ledger.stop
        self._guessed: set[str] = set()
        self._by_id = {**{it.id: it for it in self._steps}, **state.finished}
        self._sizes: dict[str, float] = {}

    def needs(self) -> Needs:
        """Return the amount of each cap, with a margin and with room for the last request's hold."""
        steps, by_specialist, at_once = self._steps, defaultdict(list), self._state.graph.max_concurrency
        for step in self._by_id.values():
            by_specialist[step.specialist].append(step)
        of_one = {name: self._of_one_start(name, by_specialist[name]) for name in {it.specialist for it in steps}}
        starts = {it.id: self._starts_left(it) for it in steps}
        needs = _sum(_times(of_one[it.specialist], starts[it.id]) for it in steps)
        seconds = {it.id: of_one[it.specialist]["duration"] * min(starts[it.id], 1) for it in steps}
        chain = _longest_chain(steps, seconds)
        needs["duration"] = (needs["duration"] - chain) / at_once + chain
        for cap in ("side_effects", "external_attempts"):  # Each is likely to be followed by a write.
            needs[cap] = max(needs[cap], self._state.outside.approvals_awaited())
        team = self._state.graph.team
        notes = (
            _times(self._of_notes(team[it.specialist].worker, it.inputs), starts[it.id]) for it in steps if it.inputs
        )
        return _sum([needs, *notes, self._of_the_last_hold(of_one), *map(self._of_a_role, self._roles())])

    def _starts_left(self, step: Step) -> int:
        """Return how often a step has yet to start: once, or once for each item that has no result."""
        if step.over is None:
            return 1
        items = self._state.items.get(step.id)
        return max(self._length_of(step.over) - (items.finished if items else 0), 0)

    def _length_of(self, id: str) -> int:
        """Return the length of a step's list, or a guess if it has yet to give one."""
        while id not in self._state.results and (over := self._by_id[id].over if id in self._by_id else None):
            id = over
        return len(result) if is_a_list(result := self._state.results.get(id)) else _UNSEEN_ITEMS

    def _of_one_start(self, specialist: str, steps: Sequence[Step]) -> Needs:
        """Return the mean of a specialist's finished steps and items, with a margin, or else a guess."""
        transitions: float = 1 + self._state.graph.team[specialist].retries  # Each try takes one.
        if done := [it for step in steps if (it := self._of_one_finished(step))]:
            means = {cap: _MARGIN * statistics.fmean(it[cap] for it in done) for cap in CAPS}
            if any(it["node_transitions"] > 1 for it in done):
                transitions = max(transitions, means["node_transitions"])
            return means | {"node_transitions": transitions}
        self._guessed.add(specialist)
        return _most(self._guesses(specialist, steps)) | {"node_transitions": transitions}

    def _of_one_finished(self, step: Step) -> Needs | None:
        """Return what a step used if it finished, or for a mapped step what each of its finished items did."""
        state = self._state
        count = state.items[step.id].finished if step.id in state.items else step.id in state.finished
        if not count or step.id not in self._used or (step.over is not None and step.id not in state.items):
            return None
        used = _needs_of(self._used[step.id])
        used["duration"] *= min(count, state.graph.max_concurrency)  # Its items ran side by side.
        return _times(used, 1 / count)

    def _guesses(self, name: str, steps: Sequence[Step]) -> Iterator[Needs]:
        """Yield amounts that a start is likely to need at least, when none of its specialist's has finished."""
        used, specialist = self._used, self._state.graph.team[name]
        yield from filter(None, map(self._of_one_finished, self._by_id.values()))
        for so_far in (_times(_needs_of(used[it.id]), 1 / self._at_once(it)) for it in steps if it.id in used):
            yield _sum([so_far, so_far, self._denied()])  # It is taken to have been half done.
        yield {"side_effects": specialist.effect == "write"}
        if asks_a_model(specialist.worker):
            prompt = _MARGIN * max(map(self._bytes_for, steps)) / BYTES_PER_TOKEN
            yield self._of_a_request(specialist.worker, prompt, _UNSEEN_REPLY_TOKENS)
            yield {"model_requests": _UNSEEN_REQUESTS, "duration": _UNSEEN_SECONDS}

    def _at_once(self, step: Step) -> int:
        """Return how many starts of a step that has finished none are behind what it has used."""
        return 1 if step.over is None else max(self._used[step.id].node_transitions, 1)

    def _of_the_last_hold(self, of_one: Mapping[str, Needs]) -> Needs:
        """Return room for a request that holds a token for each byte, or for the call that was denied."""
        team = self._state.graph.team
        holds = [
            self._of_a_request(team[name].worker, BYTES_PER_TOKEN * it["total_tokens"], 0)
            for name, it in of_one.items()
            if name not in self._guessed
        ]
        return _most([*holds, self._denied()] if holds else [])

    def _roles(self) -> list[Role]:
        """List the synthesizer and the verifier, and the planner if it is to be consulted again."""
        return [it for name, it in self._state.graph.roles.items() if name != PLANNER or not self._state.plan.final]

    def _of_a_role(self, role: Role) -> Needs:
        if not asks_a_model(role):
            return {"node_transitions": 1}
        request = self._of_a_request(role, self._prompt_bytes(self._input_bytes(self._by_id)), USEFUL_OUTPUT)
        request |= {"node_transitions": 1, "model_requests": _ROLES_REQUESTS, "duration": _ROLES_SECONDS}
        return _sum([request, self._of_notes(role, self._by_id)])

    def _of_notes(self, worker: Role, inputs: Iterable[str]) -> Needs:
        """Return what it takes to condense these steps' results, if they may not fit one request."""
        tokens = self._input_bytes(inputs) / _DENSE_BYTES_PER_TOKEN if asks_a_model(worker) else 0
        if tokens < (room := self._input_limit * 0.4) or self._run.guards.max_payload_bytes is None:
            return {}
        requests = math.ceil(_MARGIN * tokens / room)
        seconds = _ROLES_SECONDS * math.ceil(requests / self._state.graph.max_concurrency)
        needs = self._of_a_request(worker, tokens + requests * self._prompt_bytes(0), requests * USEFUL_OUTPUT)
        return needs | {"model_requests": requests, "duration": seconds}

    def _of_a_request(self, worker: Role, input_tokens: float, output_tokens: float) -> Needs:
        """Return tokens and their cost at the worker's model, or else at the dearest that the run knows."""
        model = worker.model if isinstance(worker, ModelRole | AbstractAgent) else None
        tariffs, rates = list(self._run.tariffs.values()), Rates()
        if isinstance(model, Model):
            tariffs = [tariff_for(it, self._run, needs_a_price=False) for it in underlying_models(model)]
        for tariff in tariffs:
            rates = rates.at_least(tariff.dearest(0, PriceTerms()))
        cost = input_tokens * rates.input_token + output_tokens * rates.output_token
        return {"total_tokens": input_tokens + output_tokens, "cost_usd": cost / PICOS_PER_USD}

    @property
    def _input_limit(self) -> int:
        return self._run.guards.per_request_input_tokens_limit or ASSUMED_CONTEXT_WINDOW

    def _bytes_for(self, step: Step) -> float:
        """Return the size of the prompt of a step, or of one of its items."""
        item = self._bytes_of(step.over) / max(self._length_of(step.over), 1) if step.over else 0
        return self._prompt_bytes(item + self._input_bytes(step.inputs))

    def _prompt_bytes(self, inputs: float) -> float:
        """Return the size of a prompt with this many bytes of inputs, once they are made to fit."""
        return (
            min(inputs, BYTES_PER_TOKEN * self._input_limit) + byte_length(self._state.request.query) + _FRAMING_BYTES
        )

    def _input_bytes(self, ids: Iterable[str]) -> float:
        return sum(self._bytes_of(id) + _TITLE_BYTES for id in ids)

    def _bytes_of(self, id: str) -> float:
        """Return the size of a step's result, going by a sample of what there is so far."""
        state, step = self._state, self._by_id.get(id)
        if id not in self._sizes:
            if step and step.over is not None:
                so_far = state.results.get(id) or (state.items[id].results.values() if id in state.items else ())
                self._sizes[id] = self._length_of(id) * (self._mean_size(so_far) + _LABEL_BYTES)
            elif id in state.results and len(self._sizes) < _MOST_RESULTS_MEASURED:
                self._sizes[id] = self._size_of(state.results[id])
        return self._sizes.get(id, self._result_bytes)

    @cached_property
    def _result_bytes(self) -> float:
        """The mean size of the latest results that are no lists."""
        return self._mean_size(it for it in reversed(self._state.results.values()) if not is_a_list(it))

    def _mean_size(self, values: Iterable[object]) -> float:
        most = self._run.guards.max_payload_bytes or _MOST_BYTES_MEASURED
        sizes = [_bytes_up_to(it, most) for it in itertools.islice(values, _RESULTS_SAMPLED)]
        return statistics.fmean(sizes or [_UNSEEN_REPLY_TOKENS * BYTES_PER_TOKEN])

    def _size_of(self, result: object) -> float:
        members = result.values() if isinstance(result, dict) else result if is_a_list(result) else [result]
        return len(members) * self._mean_size(members)

    def _denied(self) -> Needs:
        stop = self._stop
        return {stop.dimension: float(stop.needed)} if stop and stop.dimension in CAPS else {}


def _bytes_up_to(result: object, most: int) -> int:
    """Return a result's bytes as text, up to `most`. A large one is not written out, since the deadline may be past."""
    try:
        small = result[:most] if isinstance(result, str) else copy_of(result, lambda size: size > most)
    except CopyAbandoned:
        return most
    return min(byte_length(as_text(without_files(small)[0])), most)


def _sum(parts: Iterable[Needs]) -> Needs:
    listed = list(parts)
    return {cap: sum(it.get(cap, 0) for it in listed) for cap in CAPS}


def _times(needs: Needs, factor: float) -> Needs:
    return {cap: amount * factor for cap, amount in needs.items()}


def _most(parts: Iterable[Needs]) -> Needs:
    listed = list(parts)
    return {cap: max((it.get(cap, 0) for it in listed), default=0) for cap in CAPS}


def _needs_of(usage: Usage) -> Needs:
    return {cap: float(use_of(usage, cap)) for cap in CAPS}


def _longest_chain(steps: Sequence[Step], seconds: Mapping[str, float]) -> float:
    """Return the time of the longest chain of steps that each need the one before."""
    needs, ends = {it.id: it.waits_for for it in steps}, dict[str, float]()
    for id in TopologicalSorter(needs).static_order():
        ends[id] = seconds.get(id, 0) + max((ends[it] for it in needs.get(id, ())), default=0)
    return max(ends.values(), default=0)
