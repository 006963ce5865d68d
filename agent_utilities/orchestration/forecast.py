"""Estimates what the rest of a plan needs of each cap, from what its steps have used so far."""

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
from agent_utilities.graph.definition import PLANNER, ModelRole, Role
from agent_utilities.graph.state import GraphState
from agent_utilities.metering.conversation import tariff_for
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
_RESULTS_SAMPLED, _MOST_BYTES_MEASURED = 8, 200_000

Needs = dict[Cap, float]


class Forecast:
    """What a stopped run's unfinished steps, and the roles after them, are likely to need."""

    def __init__(self, state: GraphState, run: Run) -> None:
        self._state, self._run, self._used = state, run, state.used_by_step()
        self._steps = [it for it in state.plan.steps if it.id not in state.finished]
        self._stop = state.ledger.stop
        self._guessed: set[str] = set()

    def needs(self) -> Needs:
        """Return the amount of each cap, with a margin and with room for the last request's hold."""
        steps, by_specialist = self._steps, defaultdict(list)
        for step in {**{it.id: it for it in steps}, **self._state.finished}.values():
            by_specialist[step.specialist].append(step)
        of_one = {name: self._of_one_step(name, by_specialist[name]) for name in {it.specialist for it in steps}}
        needs = _sum(of_one[it.specialist] for it in steps)
        chain = _longest_chain(steps, {it.id: of_one[it.specialist]["duration"] for it in steps})
        needs["duration"] = (needs["duration"] - chain) / self._state.graph.max_concurrency + chain
        return _sum([needs, self._of_the_last_hold(of_one), *map(self._of_a_role, self._roles())])

    def _of_one_step(self, specialist: str, steps: Sequence[Step]) -> Needs:
        """Return the mean of a specialist's finished steps, with a margin, or else a guess."""
        finished = self._state.finished
        if done := [self._used[it.id] for it in steps if it.id in finished and it.id in self._used]:
            means = {cap: _MARGIN * statistics.fmean(float(use_of(it, cap)) for it in done) for cap in CAPS}
            has_nested_runs = any(it.node_transitions > 1 for it in done)
            return means if has_nested_runs else means | {"node_transitions": 1}
        self._guessed.add(specialist)
        return _most(self._guesses(specialist, steps)) | {"node_transitions": 1}

    def _guesses(self, name: str, steps: Sequence[Step]) -> Iterator[Needs]:
        """Yield amounts that a step is likely to need at least, when none of its specialist's has finished."""
        used, specialist = self._used, self._state.graph.team[name]
        yield from (_needs_of(used[id]) for id in self._state.finished if id in used)
        for so_far in (_needs_of(used[it.id]) for it in steps if it.id in used):
            yield _sum([so_far, so_far, self._denied()])  # It is taken to have been half done.
        yield {"side_effects": specialist.effect == "write"}
        if _asks_a_model(specialist.worker):
            prompt = _MARGIN * self._prompt_bytes(max(len(it.needs) for it in steps)) / BYTES_PER_TOKEN
            yield self._of_a_request(specialist.worker, prompt, _UNSEEN_REPLY_TOKENS)
            yield {"model_requests": _UNSEEN_REQUESTS, "duration": _UNSEEN_SECONDS}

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
        if not _asks_a_model(role):
            return {"node_transitions": 1}
        request = self._of_a_request(
            role, self._prompt_bytes(len(self._state.finished) + len(self._steps)), USEFUL_OUTPUT
        )
        return request | {"node_transitions": 1, "model_requests": _ROLES_REQUESTS, "duration": _ROLES_SECONDS}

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

    def _prompt_bytes(self, results: int) -> float:
        """Return the size of a prompt with this many results, going by the latest, and as it would be cut."""
        guards, size = self._run.guards, results * (self._result_bytes + _TITLE_BYTES)
        if limit := guards.per_request_input_tokens_limit:
            size = min(size, BYTES_PER_TOKEN * limit)
        return size + byte_length(self._state.request.query) + _FRAMING_BYTES

    @cached_property
    def _result_bytes(self) -> float:
        """The mean size of the latest results, as a model would be shown them."""
        most = self._run.guards.max_payload_bytes or _MOST_BYTES_MEASURED
        sizes = [_size_of(it, most) for it in list(self._state.results.values())[-_RESULTS_SAMPLED:]]
        return statistics.fmean(sizes or [_UNSEEN_REPLY_TOKENS * BYTES_PER_TOKEN])

    def _denied(self) -> Needs:
        stop = self._stop
        return {stop.dimension: float(stop.needed)} if stop and stop.dimension in CAPS else {}


def _size_of(result: object, most: int) -> int:
    """Return a result's bytes as text, up to `most`. A large one is not written out, since the deadline may be past."""
    try:
        small = result[:most] if isinstance(result, str) else copy_of(result, lambda size: size > most)
    except CopyAbandoned:
        return most
    return min(byte_length(as_text(without_files(small)[0])), most)


def _asks_a_model(worker: Role) -> bool:
    return isinstance(worker, ModelRole | AbstractAgent)


def _sum(parts: Iterable[Needs]) -> Needs:
    listed = list(parts)
    return {cap: sum(it.get(cap, 0) for it in listed) for cap in CAPS}


def _most(parts: Iterable[Needs]) -> Needs:
    listed = list(parts)
    return {cap: max((it.get(cap, 0) for it in listed), default=0) for cap in CAPS}


def _needs_of(usage: Usage) -> Needs:
    return {cap: float(use_of(usage, cap)) for cap in CAPS}


def _longest_chain(steps: Sequence[Step], seconds: Mapping[str, float]) -> float:
    """Return the time of the longest chain of steps that each need the one before."""
    needs, ends = {it.id: it.needs for it in steps}, dict[str, float]()
    for id in TopologicalSorter(needs).static_order():
        ends[id] = seconds.get(id, 0) + max((ends[it] for it in needs.get(id, ())), default=0)
    return max(ends.values(), default=0)
