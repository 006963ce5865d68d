"""Results come back from the journal with their types."""

import enum
import sys
import threading
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    PrivateAttr,
    RootModel,
    SecretStr,
    create_model,
    field_validator,
)
from pydantic_ai import Agent, BinaryContent, ToolReturn

import agent_utilities
from agent_utilities import ConfigurationError, ExecutionBudget, load_run, resume_graph_sync, run_graph, run_graph_sync
from agent_utilities.store.history import load_opening
from agent_utilities.store.sql.address import address_of
from tests.databases import in_sqlite, sql
from tests.helpers import Chain, Scripted, chain, command, output, turns

pytestmark = pytest.mark.anyio

T = TypeVar("T")


class Colour(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    y: Decimal


@dataclass(frozen=True, slots=True)
class Line:
    cents: int
    tags: set = field(default_factory=set)

    def __post_init__(self):
        object.__setattr__(self, "cents", self.cents * 100)


class Invoice(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    number: str = Field(alias="no")
    lines: list[Line] = []
    link: HttpUrl | None = None
    key: SecretStr | None = Field(None)
    margin: float = Field(0, exclude=True)
    _seen: int = PrivateAttr(3)

    @field_validator("number")
    @classmethod
    def _prefixed(cls, number):
        return f"IN-{number}"


class Box(BaseModel, Generic[T]):
    item: T


class Names(RootModel[list[str]]):
    pass


@dataclass
class Declined(Exception):
    code: int


@dataclass
class Tags(set):
    owner: str


VALUES = [
    Declined(402),
    *(None, "é\0\udcff", 10**30, float("inf"), b"\xff", (1, (2,)), {1, 2}, frozenset("a"), range(3), deque([1], 2)),
    *({1: "a", (2, 3): None}, {"$": "bytes", "v": "x"}, OrderedDict(a=1), Counter("aab"), defaultdict(list, a=[1])),
    *(Decimal("1.10"), uuid.UUID(int=7), Path("a/b"), date(2026, 1, 2), time(3, 4), timedelta(1, 2, 3)),
    *(datetime(2026, 1, 2, tzinfo=ZoneInfo("Europe/Paris")), datetime(2026, 1, 2, tzinfo=UTC), datetime(2026, 1, 2)),
    *(Colour.RED, Point(1, Decimal(2)), Line(2, {"a"}), Box[Line](item=Line(1)), Names(["a"])),
    Invoice(no="7", lines=[Line(1)], link="https://example.com/a", key="hunter22", margin=0.5, note=date(2026, 1, 1)),
    datetime.max.replace(tzinfo=ZoneInfo("America/Lima"), fold=1),
    {"files": [BinaryContent(b"\xff", media_type="image/png")]},
]


async def echo(ctx):
    return ctx.inputs["first"]


async def after_a_resume(first, store, then=None):
    runs = Chain(chain(first=first, echo=echo), store)
    await runs.run(max_node_transitions=1)
    runs.graph = chain(first=then or first, echo=echo)
    return output(await runs.resume())


@pytest.mark.parametrize("value", VALUES, ids=lambda it: type(it).__name__)
async def test_a_result_comes_back_as_it_was(store, value):
    left = [value]
    restored = await after_a_resume(lambda ctx: left.pop(), store)
    assert restored == value
    assert repr(restored) == repr(value)


async def test_a_loaded_result_dumps_as_the_run_did(store):
    async def look(page: int):
        return VALUES[-2]

    agent = Agent(turns(("look", {"page": 1})).model, tools=[look])
    runs = Chain(chain(first=lambda ctx: VALUES, second=agent), store)
    for result in (await runs.run(max_model_requests=1), await runs.resume(max_model_requests=0), await runs.resume()):
        loaded = await load_run(result.metadata.run_id, store=store)
        assert loaded.model_dump_json() == result.model_dump_json()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
        lambda it: st.lists(it) | st.tuples(it, it) | st.dictionaries(st.sampled_from(["$", "v", "a", 1, None]), it),
        max_leaves=8,
    )
)
def test_so_does_any_nest_of_plain_values(tmp_path_factory, value):
    graph, store = chain(first=lambda ctx: left.pop(), echo=echo), tmp_path_factory.getbasetemp() / "values.db"
    left = [value]
    first = run_graph_sync(graph, "go", store=store, budget=ExecutionBudget(max_node_transitions=1))
    resumed = resume_graph_sync(graph, first.metadata.run_id, store=store, budget=ExecutionBudget())
    assert repr(output(resumed)) == repr(value)


async def test_an_agents_output_has_its_type(store):
    Total = create_model("Total", usd=Decimal)
    model = Scripted(lambda turn: [("final_result", {"usd": "1.50"})])
    assert await after_a_resume(Agent(model.model, output_type=Total), store) == Total(usd="1.50")


async def test_a_class_that_only_the_deps_know_has_its_type(store):
    runs = Chain(
        chain(first=eval("lambda ctx: ctx.deps(1)", {}), echo=eval("lambda ctx: ctx.inputs", {})), store, deps=Line
    )
    await runs.run(max_node_transitions=1)
    assert output(await runs.resume()) == {"first": Line(1)}


async def test_a_tools_results_have_their_types_in_the_agents_messages(store):
    async def look(page: int):
        return ToolReturn(Line(page), metadata=date(2026, 1, page))

    runs = Chain(Agent(turns(("look", {"page": 1}), ("look", {"page": 2})).model, tools=[look]), store)
    await runs.run(max_model_requests=2)
    parts = [message.parts[0] for message in (await runs.resume()).new_messages()[2::2]]
    assert [(it.content, it.metadata) for it in parts] == [(Line(page), date(2026, 1, page)) for page in (1, 2)]


def giving(kind, value, *, annotated=True):
    def first(ctx):
        return kind(**value)

    first.__annotations__ = {"return": kind} if annotated else {}
    return first


@pytest.mark.parametrize(
    ("now", "difference"),
    [
        (create_model("Total", usd=int, tax=int), "Total now needs the field 'tax'"),
        (create_model("Total", eur=(int, 0)), "Total no longer has the field 'usd'"),
        (create_model("Total", usd=list[str]), "Total's field 'usd'"),
        (create_model("Sum", usd=int), "its class Total is neither named by the graph nor loaded"),
    ],
)
async def test_a_class_that_has_changed_is_refused(store, now, difference):
    with pytest.raises(ConfigurationError, match=f"step 'first' cannot be restored, since {difference}"):
        await after_a_resume(giving(create_model("Total", usd=int), {"usd": 1}), store, giving(now, {}))


async def test_a_class_that_cannot_be_rebuilt_is_refused_by_name(store):
    with pytest.raises(ConfigurationError, match="step 'first' cannot be restored, since Tags cannot be rebuilt"):
        await after_a_resume(lambda ctx: Tags("ann"), store)


async def test_a_class_may_gain_a_field_with_a_default(store):
    now = create_model("Total", usd=int, tax=(int, 5))
    before = giving(create_model("Total", usd=int), {"usd": 1}, annotated=False)
    assert await after_a_resume(before, store, giving(now, {}, annotated=False)) == now(usd=1)


async def test_a_specialist_that_now_gives_another_type_is_refused(store):
    with pytest.raises(ConfigurationError, match="it is a str, and 'first' now gives int"):
        await after_a_resume(giving(str, {}), store, giving(int, {}))


async def test_a_step_whose_result_cannot_be_stored_runs_again_if_it_is_still_needed(store):
    assert isinstance(await after_a_resume(lambda ctx: threading.Event(), store), threading.Event)

    left = [threading.Event()]
    runs = Chain(chain(first=lambda ctx: left.pop(), second=lambda ctx: 2, third=lambda ctx: 3), store)
    await runs.run(max_node_transitions=2)
    assert output(await runs.resume()) == 3


async def test_storing_a_result_leaves_it_usable(store):
    loop = []
    loop.append(loop)
    runs = Chain(chain(first=lambda ctx: (iter("ab"), loop), second=lambda ctx: list(ctx.inputs["first"][0])), store)
    assert output(await runs.run()) == ["a", "b"]


async def test_a_class_that_the_journal_names_is_not_imported(store):
    runs = Chain(chain(first=lambda ctx: Line(1), echo=echo), store)
    first = await runs.run(max_node_transitions=1)
    named = '"class":"Line","module":"tests.store.test_stored_values"', '"class":"NannyNag","module":"tabnanny"'
    sql(store, f"UPDATE journal SET data = replace(data, '{named[0]}', '{named[1]}')")
    with pytest.raises(ConfigurationError, match="NannyNag is neither named by the graph nor loaded"):
        await runs.resume()
    assert "tabnanny" not in sys.modules
    loaded = await load_run(first.metadata.run_id, store=store)
    assert loaded.results.partial_results["first"]["cents"] == 100


async def test_a_class_of_ours_is_restored_although_it_has_moved(store):
    runs = Chain(chain(first=lambda ctx: agent_utilities.Retry(attempts=7), echo=echo), store)
    await runs.run(max_node_transitions=1)
    moved = '"module":"agent_utilities.gateway.retries"', '"module":"agent_utilities.elsewhere"'
    assert sql(store, f"SELECT 1 FROM journal WHERE data LIKE '%{moved[0]}%'")
    sql(store, f"UPDATE journal SET data = replace(data, '{moved[0]}', '{moved[1]}')")
    assert output(await runs.resume()) == agent_utilities.Retry(attempts=7)


@in_sqlite
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE journal SET data = '{' WHERE kind = 'opening'",
        "DELETE FROM journal WHERE kind = 'opening'",
        "DELETE FROM journal",
    ],
)
async def test_every_reader_names_a_damaged_journal(store, damage):
    await run_graph(lambda ctx: 1, "go", store=store, run_id="one")
    sql(store, damage)
    sql(store, "UPDATE runs SET graph = NULL")  # As in an older format, whose statistics are in the journal.
    for words in (["show", "one"], ["stats"]):
        ended = command("runs", *words, "--store", store)
        assert ended.exit_code == 2
        assert "the journal of run 'one' is damaged" in ended.stderr
    with pytest.raises(ConfigurationError, match="the journal of run 'one' is damaged"):
        load_opening(address_of(store), "one")  # A client of the workers reads it so.
