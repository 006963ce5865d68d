"""What the roles hand to one another."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic

from pydantic import ConfigDict, Field, TypeAdapter, field_validator, model_validator
from pydantic_ai.messages import ModelMessage, UserContent
from pydantic_core import from_json
from typing_extensions import TypeVar

from agent_utilities.models.documented import Documented

DepsT = TypeVar("DepsT", default=Any)


class _WrittenByAModel(Documented):
    """The base of what a model writes. It takes the loose spellings whose meaning is clear."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Take null for a field's default."""
        if not isinstance(given := parsed(given), dict):
            return given
        fields = cls.model_fields
        return {
            key: it for key, it in given.items() if it is not None or key not in fields or fields[key].is_required()
        }


def parsed(value: Any) -> Any:
    """Return the list or the object that `value` spells out as JSON text, or else `value` itself."""
    if isinstance(value, str):
        with suppress(ValueError):
            return data if isinstance(data := from_json(value), list | dict) else value
    return value


def _as_data(value: Any) -> Any:
    """Return `value` as JSON data, or raise `ValueError` if it could not be made again from that."""
    if isinstance(value, dict):
        return {key if isinstance(key, str) else str(_as_data(key)): _as_data(it) for key, it in value.items()}
    if isinstance(value, set | frozenset):  # Its own order changes from one process to the next.
        return sorted(map(_as_data, value), key=json.dumps)
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return list(map(_as_data, value))
    if value is None or type(value) in (str, int, float, bool):
        return value
    with suppress(Exception):
        adapter = TypeAdapter(type(value))
        if adapter.validate_json(text := adapter.dump_json(value, by_alias=True)) == value:
            return from_json(text)
    raise ValueError(f"a {type(value).__name__} does not come back whole from JSON. Give plain data, or use deps")


# Models read the docstrings of the next three classes, as part of their output schema.


class Step(_WrittenByAModel):
    """One task for one specialist."""

    model_config = ConfigDict(extra="forbid")

    id: str = Field(min_length=1)
    """A short name, unique in the run."""
    specialist: str
    task: str = ""
    """What the specialist is to do."""
    # These two are dumped only if they are set, so that a stored run still knows a nested run by its plan's digest.
    args: dict[str, Any] = Field(default={}, exclude_if=lambda it: not it)
    """The specialist's arguments, if it takes any."""
    over: str | None = Field(default=None, exclude_if=lambda it: it is None)
    """The id of a step whose result is a list, to run the specialist once for each item of it."""
    needs: list[str] = []
    """Ids of the steps whose results this one needs."""
    optional: bool = False
    """If true, the run goes on without this step should it fail."""

    @property
    def inputs(self) -> list[str]:
        """The ids of the steps whose whole results it is given. Of the one that it goes over, it gets an item."""
        return self.needs if self.over is None else [it for it in self.needs if it != self.over]

    @property
    def waits_for(self) -> list[str]:
        """The ids of the steps that have to end before it starts."""
        return self.needs if self.over is None else [self.over, *self.inputs]

    @property
    def summary(self) -> str:
        """Its task, its arguments and what it goes over, in one line for a person."""
        args = json.dumps(self.args, ensure_ascii=False) if self.args else ""
        return " ".join(filter(None, [self.task, args, self.over and f"(for each of {self.over})"]))

    @field_validator("args", mode="before")
    @classmethod
    def _as_json_data(cls, args: Any) -> Any:
        """Keep arguments as JSON data, so that a resumed run has the very same."""
        return _as_data(parsed(args or {}))

    @field_validator("over", mode="before")
    @classmethod
    def _as_one_id(cls, over: Any) -> Any:
        if isinstance(over, list) and len(over) <= 1:
            over = over[0] if over else None
        return None if over == "" else over

    @field_validator("needs", mode="before")
    @classmethod
    def _as_a_list(cls, needs: Any) -> Any:
        needs = [] if needs == "" else parsed(needs)
        return [needs] if isinstance(needs, str | int) else needs


class Plan(_WrittenByAModel):
    """Steps to run. Each starts as soon as the steps that it needs are done."""

    model_config = ConfigDict(extra="forbid")

    steps: list[Step]
    final: bool = True
    """False asks for the planner to be consulted again with the results."""

    @field_validator("steps", mode="before")
    @classmethod
    def _as_a_list(cls, steps: Any) -> Any:
        steps = [] if steps is None else parsed(steps)
        return [steps] if isinstance(steps, dict) else steps


class Verdict(_WrittenByAModel):
    """Whether an answer is good enough."""

    ok: bool
    feedback: str = ""
    """What must change, if the answer is not ok."""


@dataclass(kw_only=True)
class StepContext(Generic[DepsT]):
    """The first argument of a function that acts as a specialist, planner, synthesizer or verifier."""

    query: str
    """The text of the run's query."""
    task: str
    """The step's task. For the other roles, the query."""
    deps: DepsT
    """The `deps` that the run was given."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """Results by step id: those of a step's `needs`, or of every finished step for the other roles."""
    feedback: str | None = None
    """What went wrong so far: failed steps, or the verifier's objection."""
    output: Any = None
    """The draft answer: for the verifier to judge, and for the planner and the synthesizer after it objected."""
    attachments: list[UserContent] = field(default_factory=list)
    """The images and files of the run's query."""
    message_history: list[ModelMessage] = field(default_factory=list)
    """The earlier messages of the chat, as the run was given them."""
    item: Any = None
    """The item that this start is for, in a step that goes `over` a list."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each optional step or item that is missing from `inputs` has no result, by its id, such as "each[3]"."""
