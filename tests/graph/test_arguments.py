"""Typed arguments, and what a model may write for a plan."""

import json
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated, Final, Literal

import httpx2
import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from pydantic_ai import Agent, NativeOutput

from agent_utilities import AgentGraph, ConfigurationError, Plan, Specialist, Step, Verdict, load_run, run_graph
from tests.helpers import Chain, Scripted, dimension, done, in_turn, output, plan, say_json, step, turns
from tests.provider import WIRES, Say

pytestmark = pytest.mark.anyio


class Room(BaseModel):
    beds: int


async def price(ctx, plan: Literal["solo", "team"], seats: Annotated[int, Field(ge=1)] = 1) -> int:
    """The monthly price."""
    return {"solo": 12, "team": 10}[plan] * seats


async def book(
    ctx,
    room: Room,
    floor: Annotated[str, AfterValidator(lambda it: {"ground": 0}[it])] = "",
    tags: tuple[str, ...] = (),
):
    return tags


def calling(worker, **args):
    return AgentGraph({"it": worker}, Plan(steps=[Step(id="a", specialist="it", args=args)]))


def planning(*plans):
    """A model that writes these plans in turn, as raw arguments, and text when no plan is wanted."""
    model = Scripted(lambda _: [("final_result", next(waiting))] if model.requests[-1][1].output_tools else "Hello.")
    waiting = iter(plans)
    return model


async def test_arguments_arrive_with_their_types_and_after_a_resume_too(store):
    def book(ctx, day: date, rooms: list[Room], note, *, nights: int = Field(2, ge=1)):
        return day, rooms, note, nights

    args = {"day": date(2027, 3, 1), "rooms": [Room(beds=2), {"beds": "1"}], "note": "late"}
    steps = plan(Step(id="a", specialist="book", args=args))
    runs = Chain(AgentGraph({"book": book}, lambda ctx: steps), store)
    assert dimension(await runs.run(max_node_transitions=1)) == "node_transitions"
    assert output(await runs.resume()) == (date(2027, 3, 1), [Room(beds=2), Room(beds=1)], "late", 2)
    assert runs.last.plans == (await load_run(runs.last.metadata.run_id, store=store)).plans == [steps]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: calling(price, plan="team", seats="many"), "Step 'a' has wrong args for 'it' .seats: .*integer"),
        (lambda: calling(price, seats=2), "plan: Field required"),
        (lambda: calling(price, plan="team", seets=2), "no argument 'seets'; it takes plan, seats"),
        (lambda: calling(done, plan="team"), "no argument 'plan'; it takes none"),
        (lambda: calling(Agent("test"), city="Lyon"), "it takes none, so say it in the task"),
        (lambda: calling(Specialist(Agent("test"), args=Room), beds=1, bath=1), "no argument 'bath'"),
        (lambda: calling(partial(price, plan="solo"), plan="team"), "no argument 'plan'"),
        (lambda: calling(book, room={"beds": 1, "bath": 1}), "room.bath: Extra inputs are not permitted"),
        (lambda: calling(book, room={"beds": 1}, floor="top"), "KeyError: 'top'"),
        (lambda: Specialist(price, args=Room), "args is for an agent"),
        (lambda: Specialist(Agent("test"), args=int), "args must be a pydantic model"),
        (lambda: Specialist(done, retries=-1), "retries must be a whole number"),
        (lambda: AgentGraph({"it": done}, price), "planner must be .* a function of one StepContext"),
    ],
)
def test_wrong_arguments_are_refused_when_the_graph_is_made(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


def test_a_parameter_that_no_plan_could_give_is_refused():
    def fetch(ctx, client: httpx2.Client): ...

    with pytest.raises(ConfigurationError, match=r"'client' is annotated httpx2.Client, which has no JSON form"):
        Specialist(fetch)


async def test_functions_with_defaults_work_as_ever_and_no_default_reaches_the_planner():
    client = httpx2.Client()

    def fetch(ctx, token: str = "s3cret", http: httpx2.Client = client, other: "Unknown" = 3, *rest, **more):  # noqa: F821
        return token, http, other

    @dataclass
    class Tool:
        def __call__(self, ctx, size=4):
            return size

    team = {
        "fetch": fetch,
        "loop": lambda ctx, number=7: number,
        "object": Tool(),
        "bound": partial(price, plan="solo"),
    }
    model = planning(
        {"steps": [{"id": "loop", "specialist": "loop", "args": {"number": 1}}]},
        {"steps": [{"id": name, "specialist": name} for name in team]},
    )
    result = await run_graph(AgentGraph(team, Agent(model.model)), "go")
    assert output(result) == {"fetch": ("s3cret", client, 3), "loop": 7, "object": 4, "bound": 12}
    shown = model.shown(0) + json.dumps(model.requests[0][1].output_tools[0].parameters_json_schema)
    assert '"token"' in shown
    assert not any(it in shown for it in ("s3cret", '"http"', '"number"', '"solo"'))
    assert "no argument 'number'" in model.shown()


@pytest.mark.parametrize("wire", WIRES)
async def test_a_model_is_given_the_schema_and_asked_to_correct_its_arguments(provide, wire):
    wrong, right = ({"steps": [{"id": "a", "specialist": "price", "args": {"plan": it}}]} for it in ("duo", "team"))
    provider = provide(in_turn(say_json(wrong), say_json(right)))
    result = await run_graph(AgentGraph({"price": price}, provider.model(wire)), "go")
    assert output(result) == 10
    first, second = provider.requests
    assert '"enum":["solo","team"]' in first.text
    assert '"seats"' in json.dumps(
        {key: it for key, it in first.body.items() if "config" in key.lower() or key in ("response_format", "text")}
    )
    assert "Input should be 'solo' or 'team'" in second.text
    assert result.plans == [plan(Step(id="a", specialist="price", args={"plan": "team"}))]


@pytest.mark.parametrize("wire", WIRES)
async def test_an_argument_with_any_keys_can_be_written_under_every_schema(provide, wire):
    async def tag(ctx, labels: dict[str, int], anything):
        return labels

    steps = {"steps": [{"id": "a", "specialist": "tag", "args": {"labels": {"x": 1}, "anything": 2}}]}
    provider = provide(lambda seen: Say(calls=[("final_result", steps)]) if seen.body.get("tools") else say_json(steps))
    assert output(await run_graph(AgentGraph({"tag": tag}, provider.model(wire)), "go")) == {"x": 1}
    assert '"additionalProperties": {"type": "integer"}' in json.dumps(provider.requests[0].body)


@pytest.mark.parametrize("wire", ["chat", "anthropic"])
async def test_an_agent_that_plans_under_a_strict_schema_can_give_arguments(provide, wire):
    provider = provide(in_turn(say_json({"steps": [FIRST]})))
    planner = Agent(provider.model(wire), output_type=NativeOutput(Plan, strict=True))
    assert output(await run_graph(AgentGraph({"price": price}, planner), "go")) == 10
    assert '"seats": {' in json.dumps(provider.requests[0].body)


async def test_a_planner_is_offered_only_what_its_specialists_take():
    model = planning({"steps": [{"id": "a", "specialist": "write", "task": "go"}]})
    await run_graph(AgentGraph({"write": Agent(turns().model)}, model.model), "go")
    schema = model.requests[0][1].output_tools[0].parameters_json_schema["$defs"]["Step"]
    assert list(schema["properties"]) == ["id", "specialist", "task", "needs", "optional"]
    assert schema["required"] == ["id", "specialist", "task"]
    assert "`over`" not in model.shown(0)


async def test_an_agent_is_shown_its_arguments_with_their_defaults():
    class Search(BaseModel):
        city: str
        most: int = 5

    model = turns()
    await run_graph(calling(Specialist(Agent(model.model), args=Search), city="Lyon"), "go")
    assert '{"city":"Lyon","most":5}' in model.shown()


SECOND = {"id": "2", "specialist": "price", "task": "", "args": {"plan": "team"}, "needs": ["1"]}
FIRST = SECOND | {"id": "1", "needs": []}


@pytest.mark.parametrize(
    "written",
    [
        {"steps": json.dumps([FIRST, SECOND])},
        {"steps": [json.dumps(FIRST), json.dumps(SECOND)]},
        {"steps": [FIRST | {"id": 1}, SECOND | {"id": 2, "needs": [1]}]},
        {"steps": [FIRST | {"needs": None, "task": None, "optional": None, "over": ""}, SECOND], "final": None},
        {"steps": [FIRST | {"needs": ""}, SECOND | {"needs": "1"}]},
        {"steps": [FIRST | {"args": '{"plan": "team"}'}, SECOND | {"needs": '["1"]'}]},
    ],
)
@pytest.mark.parametrize("planner", [lambda it: it, lambda it: Agent(it, output_type=Plan)], ids=["model", "agent"])
async def test_a_loose_spelling_of_a_sound_plan_costs_no_second_request(written, planner):
    model = planning(written)
    result = await run_graph(AgentGraph({"price": price}, planner(model.model)), "go")
    assert result.plans == [Plan(steps=[FIRST, SECOND])]
    assert (output(result), len(model.requests)) == (10, 1)


async def test_null_for_an_argument_leaves_it_out_unless_none_is_a_value():
    async def find(ctx, most: int = 5, after: str | None = "today"):
        return most, after

    assert output(await run_graph(calling(find, most=None, after=None), "go")) == (5, None)


@pytest.mark.parametrize("tags", ['["caf"]', ["caf\udce9"]])
async def test_a_list_may_be_written_as_text_and_a_file_name_need_not_be_unicode(tags):
    [tag] = output(await run_graph(calling(book, room=Room(beds=1), tags=tags), "go"))
    assert tag == ("caf" if isinstance(tags, str) else tags[0])


@pytest.mark.parametrize("value", [SecretStr("s3cret"), object()])
def test_an_argument_that_json_would_change_is_refused(value):
    with pytest.raises(ValueError, match="does not come back whole from JSON"):
        Step(id="a", specialist="it", args={"it": [value]})


async def test_a_model_that_plans_nothing_and_waits_for_it_is_corrected():
    model = planning({"steps": [], "final": False}, {"steps": []})
    assert output(await run_graph(AgentGraph({"price": price}, model.model), "Hi!")) == "Hello."
    assert "nothing to wait for" in model.shown(1)


async def test_a_parameter_that_is_not_given_has_the_functions_own_default():
    async def find(ctx, most: Annotated[int, Field(default=9)] = 1, fixed: Final[int] = 2):
        return most, fixed

    assert output(await run_graph(calling(find), "go")) == (1, 2)


def test_a_set_is_given_in_one_order():
    assert Step(id="a", specialist="it", args={"tags": set("hgfedcba")}).args == {"tags": list("abcdefgh")}


def test_a_verdict_may_have_null_for_its_feedback():
    assert Verdict.model_validate_json('{"ok": true, "feedback": null}') == Verdict(ok=True)


@pytest.mark.parametrize("steps", [[], None])
@pytest.mark.parametrize("kind", ["model", "agent", "agent with a validator"])
async def test_a_planner_that_plans_nothing_answers_by_itself(kind, steps):
    model = planning({"steps": steps})
    planner = model.model if kind == "model" else Agent(model.model, output_type=Plan)
    if "validator" in kind:
        planner.output_validator(lambda it: it)
    result = await run_graph(AgentGraph({"price": price}, planner), "Hi! What can you do?")
    assert output(result) == "Hello."
    assert "price: The monthly price." in model.shown()


async def test_a_function_that_plans_nothing_has_no_answer():
    result = await run_graph(AgentGraph({"price": price}, lambda ctx: plan()), "Hi!")
    assert "No step finished" in result.error


async def test_every_plan_is_in_the_result_in_order():
    plans = [plan(step("a"), final=False), plan(step("b", "worker", "a"))]
    result = await run_graph(AgentGraph({"worker": done}, lambda ctx: plans[len(ctx.inputs)]), "go")
    assert result.plans == plans
    assert [it["steps"][0]["id"] for it in json.loads(result.model_dump_json())["plans"]] == ["a", "b"]
