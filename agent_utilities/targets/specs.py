"""The keys of a graph file. Editors show these docstrings, by way of its JSON Schema."""

import importlib
import unicodedata
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_ai import AgentSpec, ModelSettings
from pydantic_handlebars import HandlebarsError
from typing_extensions import is_typeddict

from agent_utilities.gateway.definition import Gateway
from agent_utilities.models.external import Effect
from agent_utilities.models.settings import NUMBER, Count
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.targets.mcp import McpServerSpec
from agent_utilities.targets.problems import UnknownKey

_STRICT = ConfigDict(extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


_Name = Annotated[str, AfterValidator(partial(unicodedata.normalize, "NFC"))]  # An accent can be typed in two ways.


class _Spec(BaseModel):
    model_config = _STRICT


class ToolSpec(_Spec):
    function: str
    """A function, a Tool or a toolset, as module:name or file.py:name."""
    effect: Effect | None = None
    """A write counts as a side effect, and is never made twice."""
    requires_approval: bool = False


class AgentEntry(AgentSpec, BaseModel):
    """A pydantic-ai agent spec, with its tools."""

    model_config = _STRICT

    tools: Annotated[
        list[Annotated[ToolSpec, BeforeValidator(lambda it: {"function": it} if isinstance(it, str) else it)]],
        BeforeValidator(_as_list),
    ] = []
    mcp_servers: dict[str, McpServerSpec] = {}
    """By name. The name is put before each of its tools' names."""
    gateway_tools: bool = False
    """Offer http_fetch, http_request and http_poll, within the gateway's scope."""

    @field_validator("instructions", "description", mode="wrap")
    @classmethod
    def _check_template(cls, text: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(text)
        except HandlebarsError as error:
            raise ValueError(
                f"text with {{{{ is a template, and this is none ({error}). Write {{ {{ to avoid that"
            ) from None

    @field_validator("model_settings")
    @classmethod
    def _check_settings(cls, settings: dict[str, Any] | None) -> dict[str, Any] | None:
        """Refuse unknown model settings: pydantic-ai would ignore them, and `max_tokens` is a cap."""
        if settings is None:
            return None
        for key in settings:
            if key not in (known := _settings_like(key)):
                raise UnknownKey(key, known)
        return settings | dict(_MODEL_SETTINGS.validate_python((settings,))[0])


# In a tuple, since pydantic takes no config for a TypedDict.
_MODEL_SETTINGS = TypeAdapter(tuple[ModelSettings], config=ConfigDict(arbitrary_types_allowed=True))


def _settings_like(key: str) -> set[str]:
    """Return the names of every model's settings, and of those of the provider that `key` starts with."""
    known = set(ModelSettings.__annotations__)
    if key not in known:
        with suppress(ImportError):
            module = importlib.import_module(f"pydantic_ai.models.{key.partition('_')[0].replace('gemini', 'google')}")
            kinds = (it for name, it in vars(module).items() if name.endswith("Settings") and is_typeddict(it))
            known.update(name for kind in kinds for name in kind.__annotations__)
    return known


class FunctionEntry(_Spec):
    function: str
    """A function that takes a StepContext, or an Agent, as module:name or file.py:name."""


class _Limits(_Spec):
    budget: ExecutionBudget | None = None
    """Caps on each of its steps. Only those that are set apply."""
    effect: Effect | None = None
    """With write, each of its steps is a side effect."""


class AgentSpecialist(_Limits, AgentEntry):
    """A pydantic-ai agent spec, with its tools and its limits."""

    args: str | None = None
    """The pydantic model of its arguments, as module:name or file.py:name."""
    step_retries: Count = 0
    """More tries at a step after an ordinary failure. An agent's `retries` are pydantic-ai's, within one try."""


class FunctionSpecialist(_Limits, FunctionEntry):
    description: str | None = None
    """What the planner is told of it. By default, its docstring."""
    args: str | None = None
    """For an Agent, the pydantic model of its arguments. A function's are its parameters after the first."""
    step_retries: Count = Field(default=0, alias="retries")
    """More tries at a step after an ordinary failure."""


class StepSpec(_Spec):
    id: _Name = Field(min_length=1)
    specialist: _Name
    task: str = ""
    args: dict[str, Any] = {}
    """The specialist's arguments."""
    over: _Name | None = None
    """A step that gives a list. The specialist runs once for each item."""
    needs: Annotated[list[_Name], BeforeValidator(_as_list)] = []
    """The steps whose results it gets."""
    optional: bool = False
    """The run goes on without it, should it fail."""


class PlanSpec(_Spec):
    steps: list[StepSpec]


def _kind_of(value: Any) -> str:
    if not isinstance(value, dict):
        return "a model"
    return "a plan" if "steps" in value else "a function" if "function" in value else "an agent"


def _kind_of_role(value: Any) -> str:
    return _kind_of(value).replace("a plan", "an agent")


_Model = Annotated[str, Tag("a model")]
_Agent = Annotated[AgentEntry, Tag("an agent")]
_Function = Annotated[FunctionEntry, Tag("a function")]
RoleSpec = Annotated[_Model | _Agent | _Function, Discriminator(_kind_of_role)]
_Specialist = Annotated[
    Annotated[AgentSpecialist, Tag("an agent")] | Annotated[FunctionSpecialist, Tag("a function")],
    Discriminator(lambda it: "a function" if isinstance(it, dict) and "function" in it else "an agent"),
]


class GraphFile(_Spec):
    """A planner, its specialists, and the budget that a run of them cannot pass."""

    json_schema: str | None = Field(default=None, alias="$schema")
    name: str | None = None
    """For traces, reports and statistics. By default, the file's."""
    planner: Annotated[_Model | _Agent | _Function | Annotated[PlanSpec, Tag("a plan")], Discriminator(_kind_of)]
    """A model's name, an agent, a function, or fixed steps."""
    specialists: dict[_Name, _Specialist] = Field(min_length=1)
    synthesizer: RoleSpec | None = None
    """Writes the answer from the steps' results."""
    verifier: RoleSpec | None = None
    """Judges the answer."""
    output_type: str | None = None
    """The answer's type, as module:name or file.py:name."""
    max_concurrency: Annotated[int, Field(ge=1), NUMBER] = 8
    max_replans: Count = 2
    wrap_up: Annotated[bool | str, Field(union_mode="left_to_right")] = False
    """Hold a slice of the budget back, to write an answer after a stop. It can name the model."""
    budget: ExecutionBudget = ExecutionBudget()
    guards: LoopGuards | None = None
    prices: dict[str, Price] = {}
    """By the model's name, in USD per million tokens."""
    gateway: Gateway | None = None
    deps: Any = None
    """Plain data for every agent and function."""
