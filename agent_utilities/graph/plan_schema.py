"""The schema under which a model writes a plan. It has only what the graph offers, to hold decoding to that."""

from functools import cache, lru_cache
from typing import Annotated, Any, NotRequired, Union

from pydantic import BeforeValidator, Field, create_model

from agent_utilities.graph.arguments import typed_dict
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.plan import Plan, Step


def plan_type(graph: AgentGraph[Any, Any]) -> type[Plan]:
    """Return a `Plan` whose schema lists a graph's specialists, each with its own arguments."""
    team = tuple((name, it.arguments.offered, it.is_an_agent) for name, it in graph.team.items())
    return _plan_type(team, can_map=graph.can_map)


@lru_cache(maxsize=128)
def _plan_type(team: tuple[tuple[str, Any, bool], ...], *, can_map: bool) -> type[Plan]:
    plain = [name for name, args, _ in team if not args]
    kinds: list[dict[str, Any]] = [{"specialist": _one_of(plain), "task": str}] if plain else []
    kinds += (
        {"specialist": _one_of([name]), "task": str if is_an_agent else NotRequired[str], "args": args}
        for name, args, is_an_agent in team
        if args
    )
    rest = {"over": str | None} if can_map else {}
    optional = {name: NotRequired[kind] for name, kind in {**rest, "needs": list[str], "optional": bool}.items()}
    steps = [_step_type(number, {"id": str, **fields, **optional}) for number, fields in enumerate(kinds)]
    # Steps are only described so. They are read as any `Step` is, and then checked with the whole plan.
    described = BeforeValidator(lambda it: it, json_schema_input_type=Union[tuple(steps)])  # noqa: UP007
    step: Any = Annotated[Step, described]
    return create_model("Plan", __base__=Plan, __doc__=Plan.__doc__, steps=(list[step], ...))


def _one_of(names: list[str]) -> Any:
    return Annotated[str, Field(json_schema_extra={"enum": list(names)})]


def _step_type(number: int, fields: dict[str, Any]) -> Any:
    """Return one kind of step. Only the first explains the fields, since each request pays for that."""
    if number:
        return typed_dict(f"Step{number + 1}", fields)
    return typed_dict(
        "Step", {name: Annotated[kind, Field(description=_meanings().get(name))] for name, kind in fields.items()}
    )


@cache
def _meanings() -> dict[str, str | None]:
    return {name: it.get("description") for name, it in Step.model_json_schema()["properties"].items()}
