"""What a user defines: a graph, and the workers in its roles."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Concatenate, Generic, TypeAlias, get_origin

from pydantic_ai import Agent
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model
from typing_extensions import TypeForm

from agent_utilities.graph.arguments import Arguments, resolved
from agent_utilities.graph.checks import OutputType, problem_in
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.external import Effect
from agent_utilities.models.plan import DepsT, Plan, Step, StepContext, Verdict
from agent_utilities.models.result import OutputT
from agent_utilities.models.usage import ExecutionBudget

PLANNER, SYNTHESIZER, VERIFIER = "planner", "synthesizer", "verifier"
ONLY_STEP, WRAP_UP = "main", "wrap_up"

Worker: TypeAlias = AbstractAgent[DepsT, Any] | Callable[Concatenate[StepContext[DepsT], ...], Any]


@dataclass(frozen=True)
class Specialist(Generic[DepsT]):
    """An `Agent` or a function, with what the planner is told of it and the caps on each of its steps."""

    worker: Worker[DepsT]
    _: KW_ONLY
    description: str | None = None
    """What the planner is told of it. By default, the agent's description or the function's docstring."""
    budget: ExecutionBudget | None = None
    """The caps on each of its steps. Only the caps that were set on it apply; the run's budget applies as well."""
    effect: Effect | None = None
    """Whether its steps read or write.

    With "write", each is a side effect, and is ambiguous if it times out or is interrupted.
    """
    args: type[Any] | None = None
    """The pydantic model of an agent's arguments. A function's are its parameters after the first."""
    retries: int = 0
    """How many more times a step or an item is tried after an ordinary failure. Its tries share one `budget`."""

    arguments: Arguments = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not _is_worker(self.worker, has_arguments=True):
            raise ConfigurationError(
                f"A specialist must be an Agent or a function of one StepContext and its args, not {self.worker!r}."
            )
        if type(self.retries) is not int or self.retries < 0:
            raise ConfigurationError(f"retries must be a whole number of at least 0, not {self.retries!r}.")
        object.__setattr__(self, "arguments", self._arguments())
        if not isinstance(self.budget, ExecutionBudget | None):
            raise ConfigurationError(f"A specialist's budget must be an ExecutionBudget, not {self.budget!r}.")
        if self.effect not in (None, "read", "write"):
            raise ConfigurationError(f'A specialist\'s effect must be "read" or "write", not {self.effect!r}.')

    @cached_property
    def caps(self) -> ExecutionBudget | None:
        """`budget`, with every cap that was not set on it lifted."""
        if self.budget is None:
            return None
        lifted: dict[str, Any] = dict.fromkeys(ExecutionBudget.model_fields)
        return ExecutionBudget(**lifted | self.budget.model_dump(exclude_unset=True))

    def describe(self) -> str:
        """Return what the planner is told of this specialist."""
        worker = self.worker.func if isinstance(self.worker, partial) else self.worker
        own = worker.description if isinstance(worker, AbstractAgent) else inspect.getdoc(worker)
        return self.description or own or ""

    @cached_property
    def is_an_agent(self) -> bool:
        return isinstance(self.worker, AbstractAgent)

    @cached_property
    def is_async(self) -> bool:
        """Whether it is a function that can be awaited as it is, with no thread."""
        return inspect.iscoroutinefunction(self.worker)

    @cached_property
    def gives_a_list(self) -> bool | None:
        """Whether its output type or its return annotation is that of a list. None if that does not say."""
        worker = self.worker
        declared = output_type_of(worker) if isinstance(worker, AbstractAgent) else _return_type_of(worker)
        kind = get_origin(declared) or declared
        if not isinstance(kind, type) or kind.__module__ in ("typing", "types", "inspect"):  # Any, a union or nothing.
            return None
        if issubclass(kind, Sequence):
            return not issubclass(kind, str | bytes)
        return None if issubclass(list, kind) or issubclass(kind, Awaitable) else False

    def _arguments(self) -> Arguments:
        if isinstance(self.worker, AbstractAgent):
            return Arguments() if self.args is None else Arguments.of_type(self.args)
        if self.args is not None:
            raise ConfigurationError("args is for an agent. A function's parameters after ctx are its arguments.")
        return Arguments.of_function(self.worker)


@dataclass(frozen=True, eq=False)
class ModelRole:
    """A role that was given as a bare model."""

    name: str
    model: Model | str

    @cached_property
    def agent(self) -> Agent[Any, Any]:
        """The agent that plays the role with that model."""
        # Made on first use, so that defining a graph needs no API key.
        return Agent(self.model, name=self.name, retries=2)


Role: TypeAlias = Worker[Any] | ModelRole


@dataclass(frozen=True, eq=False)
class AgentGraph(Generic[DepsT, OutputT]):
    """A planner and its specialists. It holds no state of a run, so runs can share it."""

    specialists: Mapping[str, Worker[DepsT] | Specialist[DepsT]]
    planner: Plan | Model | str | AbstractAgent[DepsT, Any] | Callable[[StepContext[DepsT]], Plan | Awaitable[Plan]]
    verifier: (
        Model | str | AbstractAgent[DepsT, Any] | Callable[[StepContext[DepsT]], Verdict | Awaitable[Verdict]] | None
    ) = None
    synthesizer: Model | str | Worker[DepsT] | None = None
    output_type: TypeForm[OutputT] | None = None
    max_concurrency: int = 8
    max_replans: int = 2
    wrap_up: bool | Model | str = False
    """Whether to hold a slice of the budget back, to write an answer from the partial results after a stop.

    Pass a model in place of True to choose which one writes it.
    """
    name: str = "graph"
    """The graph's name in traces, reports and `runs stats`."""

    team: Mapping[str, Specialist[DepsT]] = field(init=False, repr=False)
    """`specialists`, each as a `Specialist`."""
    output: OutputType = field(init=False, repr=False)
    roles: Mapping[str, Role] = field(init=False, repr=False)
    """The planner, the synthesizer and the verifier, by role. A fixed plan has no planner."""
    wrap_up_role: ModelRole | AbstractAgent[DepsT, Any] | None = field(init=False, repr=False)
    """The role or the agent whose model writes the wrap-up."""

    def __post_init__(self) -> None:
        for name, least in (("max_concurrency", 1), ("max_replans", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ConfigurationError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if not isinstance(self.name, str) or not self.name:
            raise ConfigurationError(f"name must be text, not {self.name!r}.")
        object.__setattr__(self, "team", MappingProxyType(self._team()))
        object.__setattr__(self, "output", OutputType(self.output_type))
        object.__setattr__(self, "roles", MappingProxyType(self._roles()))
        object.__setattr__(self, "wrap_up_role", self._wrap_up_role())
        if isinstance(self.planner, Plan):
            self._check_fixed_plan(self.planner)

    @classmethod
    def of_one(cls, worker: Worker[Any], task: str, name: str | None = None) -> "AgentGraph[Any, Any]":
        """Return a graph that runs a bare agent or function as its single step."""
        name = name or (worker.name if isinstance(worker, AbstractAgent) else getattr(worker, "__name__", None))
        plan = Plan(steps=[Step(id=ONLY_STEP, specialist=ONLY_STEP, task=task)])
        return cls({ONLY_STEP: worker}, plan, name=name or "graph")

    @property
    def reserved_ids(self) -> list[str]:
        """The ids that no step may have, since the graph's roles have them."""
        return [*self.roles, *([WRAP_UP] if self.wrap_up_role else [])]

    @property
    def can_map(self) -> bool:
        """Whether any specialist may give a list for a step to go over."""
        return any(it.gives_a_list is not False for it in self.team.values())

    def _team(self) -> dict[str, Specialist[DepsT]]:
        if not isinstance(self.specialists, Mapping) or not self.specialists:
            raise ConfigurationError('A graph needs specialists by name, as in specialists={"research": agent}.')
        team = {}
        for name, given in self.specialists.items():
            try:
                team[name] = given if isinstance(given, Specialist) else Specialist(given)
            except ConfigurationError as error:
                raise ConfigurationError(f"Specialist {name!r}: {error}") from None
        return team

    def _roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {}
        for name in (PLANNER, SYNTHESIZER, VERIFIER):
            given = getattr(self, name)
            if isinstance(given, Model | str):
                roles[name] = ModelRole(name, given)
            elif _is_worker(given):
                roles[name] = given
            elif not (isinstance(given, Plan) if name == PLANNER else given is None):
                kinds = "a Plan, a model" if name == PLANNER else "a model"
                raise ConfigurationError(
                    f"The {name} must be {kinds}, an Agent or a function of one StepContext, not {given!r}."
                )
        if self.output.can_be_written_by_a_model:
            if isinstance(self.planner, Model | str):
                roles.setdefault(SYNTHESIZER, ModelRole(SYNTHESIZER, self.planner))
        elif isinstance(roles.get(SYNTHESIZER), ModelRole):
            raise ConfigurationError(f"A model cannot write a {self.output_type!r}. Make the synthesizer a function.")
        return roles

    def _wrap_up_role(self) -> ModelRole | AbstractAgent[DepsT, Any] | None:
        if self.wrap_up is False:
            return None
        if not self.output.can_be_written_by_a_model:
            raise ConfigurationError(f"A model cannot write a {self.output_type!r}, so there can be no wrap-up.")
        if isinstance(self.wrap_up, Model | str):
            return ModelRole(WRAP_UP, self.wrap_up)
        if self.wrap_up is not True:
            raise ConfigurationError(f"wrap_up must be True, False or a model, not {self.wrap_up!r}.")
        for it in (*map(self.roles.get, (SYNTHESIZER, PLANNER)), *(it.worker for it in self.team.values())):
            if isinstance(it, ModelRole | AbstractAgent):
                return it
        raise ConfigurationError(
            'The graph has no model to write the wrap-up. Name one, as in wrap_up="openai:gpt-5.2".'
        )

    def _check_fixed_plan(self, plan: Plan) -> None:
        if not plan.steps:
            raise ConfigurationError("The fixed plan has no steps. Add one.")
        if not plan.final:
            raise ConfigurationError("A fixed plan cannot be consulted again. Drop final=False, or use a function.")
        if problem := problem_in(plan, specialists=self.team, reserved=self.reserved_ids):
            raise ConfigurationError(f"The fixed plan is invalid. {problem}")


def asks_a_model(worker: Role) -> bool:
    """Whether a worker is an agent or a model, rather than a function."""
    return isinstance(worker, AbstractAgent | ModelRole)


def _is_worker(candidate: object, *, has_arguments: bool = False) -> bool:
    if isinstance(candidate, AbstractAgent):
        return True
    if not callable(candidate) or inspect.isgeneratorfunction(candidate) or inspect.isasyncgenfunction(candidate):
        return False
    try:
        signature = inspect.signature(candidate)
        later = list(signature.parameters.values())[1:] if has_arguments else []
        signature.bind(
            None, **{it.name: None for it in later if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)}
        )
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-ins have no signature to check.
    return True


def _return_type_of(function: Callable[..., Any]) -> Any:
    try:
        return resolved(inspect.signature(function).return_annotation, function)
    except ValueError:
        return None


def output_type_of(agent: AbstractAgent[Any, Any]) -> Any:
    """Return an agent's output type, without any marker such as `NativeOutput` around it."""
    own = getattr(agent.output_type, "outputs", agent.output_type)  # Inside `NativeOutput` and the like.
    return getattr(own, "output", own)


def gives(agent: AbstractAgent[Any, Any], wanted: Any) -> bool:
    """Whether the agent's own output type is `wanted`, or no type is wanted."""
    return wanted is None or bool(output_type_of(agent) == wanted)
