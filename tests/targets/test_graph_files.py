"""Graph files: what they can say, how people save them, and what a mistake in one is told."""

import json
import sys
import textwrap
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from agent_utilities import ConfigurationError, ExecutionBudget, LoopGuards, Price, load_setup, run_graph
from tests.helpers import command, dimension, in_turn, output, plan, say_json, search_forever, statuses, step
from tests.provider import Say
from tests.site import Page

pytestmark = pytest.mark.anyio

CODE = '''
    from pydantic import BaseModel
    from agent_utilities import Verdict

    class Advice(BaseModel):
        plan: str

    def search(page: int) -> str:
        return f"page {page}"

    def echo(ctx):
        """Repeats its task."""
        return ctx.task

    def judge(ctx):
        return Verdict(ok=ctx.output.plan == ctx.deps["wanted"])

    def say_yes(request):
        return True
'''
SMALL = """\
planner:
  steps:
    - {id: 1, specialist: café, task: Réserver à Zürich pour 5 €}
specialists:
  café:
    function: helpers.py:echo
budget:
  max_cost_usd: 0.10
  max_tool_calls: 10
"""
WHOLE = """
    name: advisor
    planner:
      model: &model openai-chat:gpt-4o
      instructions: Plan briefly.
    specialists:
      research:
        model: *model
        description: Finds prices
        model_settings: {max_tokens: "700", openai_user: me}
        tools:
          - helpers.py:search
        gateway_tools: true
        budget: {max_tool_calls: 3}
      echo: {function: helpers.py:echo, effect: read}
    synthesizer: *model
    verifier: {function: helpers.py:judge}
    output_type: helpers.py:Advice
    deps: {wanted: team}
    wrap_up: true
    max_replans: 0
    budget: {max_cost_usd: "${CAP:-0.25}", max_total_tokens: null}
    guards: {max_repeats: 3}
    prices:
      gpt-4o: {input_mtok: 1, output_mtok: 2}
    gateway:
      read: ["${SITE}"]
      approve: [{url: "${SITE}/private", methods: [GET]}]
      approver: helpers.py:say_yes
      credentials:
        shop: {url: "${SITE}", headers: {Authorization: "Bearer ${SHOP_KEY}"}}
"""


@pytest.fixture(autouse=True)
def helpers(write):
    write("helpers.py", CODE)


def with_agent(entry):
    specialist = textwrap.indent(textwrap.dedent(entry).strip(), "    ")
    return f"planner: {{steps: [{{id: a, specialist: worker, task: Work.}}]}}\nspecialists:\n  worker:\n{specialist}\n"


async def run(file, query="go"):
    setup = load_setup(file)
    return await run_graph(setup.graph, query, **setup.options)


async def test_every_key_takes_effect(write, provide_as_openai, serve, monkeypatch):
    site = serve(Page(200))
    calls = Say(calls=[("search", {"page": 1}), ("http_fetch", {"url": f"{site.url}/private"})])
    script = in_turn(say_json(plan(step("a", "research"))), calls, Say("Found."), say_json({"plan": "team"}))
    provider = provide_as_openai(lambda it: as_output_call(it, script(it)))
    monkeypatch.setenv("SITE", site.url)
    monkeypatch.setenv("SHOP_KEY", "key-of-the-shop")
    setup = load_setup(write("g.yaml", WHOLE))
    result = await run_graph(setup.graph, "go", **setup.options)

    assert output(result).plan == "team"
    assert statuses(result) == ["ok", "ok"]
    assert site.hits[0].headers["authorization"] == "Bearer key-of-the-shop"
    assert "Plan briefly." in provider.requests[0].text
    assert "Finds prices" in provider.requests[0].text
    assert "Repeats its task." in provider.requests[0].text
    research_request = provider.requests[1]
    assert research_request.cap == 700
    assert research_request.body["user"] == "me"
    assert float(result.metadata.usage.cost_usd) == pytest.approx(provider.usd(1, 2))
    assert setup.budget == ExecutionBudget(max_cost_usd=Decimal("0.25"), max_total_tokens=None)
    assert setup.guards == LoopGuards(max_repeats=3)
    assert setup.prices["gpt-4o"] == Price(input_mtok=1, output_mtok=2)
    graph = setup.graph
    assert graph.name == "advisor"
    assert graph.wrap_up is True
    assert graph.max_replans == 0
    assert graph.team["research"].caps.max_tool_calls == 3
    assert graph.team["echo"].effect == "read"


def as_output_call(seen, say):
    return Say(calls=[("final_result", say.text)]) if "final_result" in seen.tools else say


async def test_a_tool_can_be_declared_a_write_that_needs_approval(write, provide_as_openai):
    provide_as_openai(search_forever)
    agent = "model: openai-chat:gpt-4o\ntools: [{function: helpers.py:search, effect: write, requires_approval: true}]"
    unapproved = await run(write("g.yaml", with_agent(agent)))
    assert unapproved.metadata.outcome == "needs_review"
    rest = "gateway: {approver: helpers.py:say_yes}\nbudget: {max_side_effects: 2}"
    approved = await run(write("g.yaml", with_agent(agent) + rest))
    assert dimension(approved) == "side_effects"


async def test_an_mcp_server_is_started_in_the_files_folder(write, provide_as_openai):
    provide_as_openai(in_turn(Say(calls=[("pages_search", {"page": 7})]), Say("Found.")))
    server = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "mcp_server.py"), "pid", 0]}
    agent = f"model: openai-chat:gpt-4o\nmcp_servers: {{pages: {json.dumps(server)}}}"
    setup = load_setup(write("inner/g.yaml", with_agent(agent)))
    result = await run_graph(setup.graph, "go")
    toolset = setup.graph.team["worker"].worker.toolsets[-1].wrapped
    await toolset.client.close()
    assert result.tool_calls[0].result_preview.startswith("7 word")
    assert Path("inner/pid").exists()


async def test_python_files_are_found_beside_the_graph_file_and_imported_once(write):
    write("inner/helpers.py", "import neighbour\ndef echo(ctx):\n    return neighbour.NAME")
    write("inner/neighbour.py", "NAME = 'inner'")
    assert output(await run(write("outer.yaml", SMALL))) == "Réserver à Zürich pour 5 €"
    assert output(await run(write("inner/g.yaml", SMALL))) == "inner"
    assert load_setup("helpers.py:echo").graph is load_setup("outer.yaml").graph.team["café"].worker


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + SMALL.encode(),
        SMALL.replace("\n", "\r\n").encode(),
        SMALL.replace("\n", "\r\n").encode("utf-16"),
        SMALL.encode("cp1252"),
        SMALL.replace("café:", "cafe\u0301:").encode(),
        SMALL.replace("0.10", '"0.10"').replace(": 10", ": '10'").encode(),
        SMALL.replace(": 10", ": 010").replace("0.10", "1e-1").encode(),
        f"# A comment\n---\n{SMALL}guards:\n\n\n".replace("\n", "  \n").encode(),
        json.dumps(YAML().load(SMALL), indent="\t").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "cp1252", "decomposed", "quoted", "other-numerals", "untidy", "json"],
)
async def test_a_file_as_people_save_it_reads_like_a_clean_one(write, saved):
    setup = load_setup(write("g.yaml", saved))
    assert setup.budget == ExecutionBudget(max_cost_usd=Decimal("0.1"), max_tool_calls=10)
    result = await run("g.yaml")
    assert result.results.partial_results == {"1": "Réserver à Zürich pour 5 €"}


MISTAKES = [
    (SMALL + "  <<: {max_side_effects: 1}\n  max_cost_usd: 9", 'line 11: the key "max_cost_usd" is there twice'),
    (SMALL + "  <<: {max_side_effects: }", "line 10: budget.<<.max_side_effects: it has no value"),
    (SMALL + "? [a]\n: b", "it has a key that is not text"),
    (SMALL + "guards: {repeats:2}", "line 10: guards.repeats:2: put a space after the colon"),
    (SMALL + "prices: {m: {input_mtok: 2, output_mtok: 0,75}}", "prices.m.75: it has no value. Inside {...}, a comma"),
    (SMALL + "budgt:", "line 10: budgt: it has no value"),
    (with_agent("model: test\ntools:\n- function: helpers.py:search\n  requires_approval:"), "it has no value"),
    (
        with_agent("model: test\ninstructions: 'Like {{\"a\": 1}}'"),
        "line 5: specialists.worker.instructions: text with {{",
    ),
    (
        SMALL.replace("max_cost_usd", "max_cost"),
        "line 8: budget.max_cost: there is no such key here. Did you mean max_cost_usd?",
    ),
    (SMALL.replace("budget", "bugdet"), "line 7: bugdet: there is no such key here. Did you mean budget?"),
    (SMALL.replace("  max_tool", "max_tool"), "line 9: max_tool_calls: there is no such key here"),
    (SMALL.replace("task:", "tsak:"), "line 3: planner.steps[0].tsak: there is no such key here. Did you mean task?"),
    (SMALL.replace("steps:", "step:"), "line 2: planner.step: there is no such key here. Did you mean steps?"),
    (SMALL.replace(" 0.10", ""), "line 8: budget.max_cost_usd: it has no value"),
    (SMALL.replace("0.10", "$0.10"), "line 8: budget.max_cost_usd: it should be a number, such as 0.50, not '$0.10'"),
    (SMALL.replace("0.10", "0,10"), "line 8: budget.max_cost_usd: it should be a number"),
    (SMALL.replace(": 10", ": -1"), "line 9: budget.max_tool_calls: it should be greater than or equal to 0, not -1"),
    (SMALL.replace(": 10", ": true"), "line 9: budget.max_tool_calls: a number is needed"),
    (SMALL + "budget: {}", 'line 10: the key "budget" is there twice'),
    (SMALL + "  max_cost_usd: 9", 'line 10: the key "max_cost_usd" is there twice'),
    (SMALL + "---\nbudget: {}", "line 10: this is not YAML"),
    (
        SMALL + "guards: {max_repeat: 2}",
        "line 10: guards.max_repeat: there is no such key here. Did you mean max_repeats?",
    ),
    (SMALL + "prices: {m: {input_mtok: 1}}", "line 10: prices.m.output_mtok: this key is required"),
    (
        SMALL + "gateway:\n  read:\n  - {url: 'https://a.test', method: GET}",
        "line 12: gateway.read[0].method: there is no",
    ),
    (SMALL + "gateway: {read: [nowhere]}", "line 10: gateway.read[0]: "),
    (
        SMALL + "gateway: {read_retry: {attempt: 1}}",
        "gateway.read_retry.attempt: there is no such key here. Did you mean",
    ),
    (
        SMALL.replace("0.10", "${NO_SUCH_CAP}"),
        "line 8: budget.max_cost_usd: the environment variable NO_SUCH_CAP is not",
    ),
    (SMALL.replace("  max_tool", "\tmax_tool"), "line 9: YAML is indented with spaces"),
    (SMALL.replace("specialist: café", "specialist: cafe"), "line 2: planner.steps: The fixed plan is invalid"),
    (SMALL.replace(":echo", ":eco"), "line 6: specialists.café.function: helpers.py has no eco. Did you mean echo?"),
    (SMALL.replace("helpers.py", "absent"), "line 6: specialists.café.function: There is no module 'absent'"),
    (
        with_agent("model: test\ninstruction: Hi"),
        "line 5: specialists.worker.instruction: there is no such key here. Did",
    ),
    (
        with_agent("model: test\nbudget: {max_calls: 1}"),
        "line 5: specialists.worker.budget.max_calls: there is no such",
    ),
    (
        with_agent("model: test\nmodel_settings:\n  max_token: 9"),
        "line 6: specialists.worker.model_settings.max_token: the",
    ),
    (
        with_agent("model: test\nmodel_settings: {max_tokens: many}"),
        "model_settings.max_tokens: it should be a valid integer",
    ),
    (
        with_agent("model: test\nretries: {tool: 1}"),
        "line 5: specialists.worker.retries.tool: there is no such key here",
    ),
    (with_agent("model: test\ncapabilities: [{Thinking: {efort: low}}]"), "efort"),
    (
        with_agent("model: test\nmcp_servers: {a: {comand: x}}"),
        "mcp_servers.a.comand: there is no such key here. Did you",
    ),
    (
        with_agent("model: test\ntools: [helpers.py:Advice.model_fields]"),
        "line 5: specialists.worker.tools[0]: It is a dict",
    ),
    (with_agent("description: No model"), "line 3: specialists.worker: it needs a model"),
    (with_agent("model: nobody:nothing"), "line 3: specialists.worker: Unknown"),
    (with_agent("model: openai:gpt-4o"), "OPENAI_API_KEY"),
    ("", "needs the keys planner and specialists"),
    ("- a list", "needs the keys planner and specialists"),
    ("planner: test", "specialists: this key is required"),
    ("planner: !!python/object/apply:os.getcwd []", "line 1: this is not YAML"),
    ("planner: &a [*a]", "an alias is inside itself"),
    (
        "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "aliases come to more than",
    ),
    ("planner: &a {<<: *a}", "line 1: an alias is inside itself"),
    (
        "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(18)),
        "line 16: this and its aliases come to more than 100,000 values",
    ),
    (f"a: &a {'x' * 5_000}\nb: &b [{'*a,' * 50}]\nc: [{'*b,' * 50}]", "line 3: this and its aliases come to more than"),
    ("a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(110)), "line 101: this is nested more"),
    ("- " * 2_000, "nested more than 100 levels"),
    ("#" * 1_000_001, "over the limit of 1,000,000 bytes"),
    (b"\x89PNG\r\n\x1a\n\0\0\x81\x8d\xff", "g.yaml is not"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_one_error_that_names_its_place(write, text, message):
    ended = command("run", write("g.yaml", text), "go")
    [line] = ended.stderr.splitlines()
    assert ended.exit_code == 2
    assert ended.stdout == ""
    assert line.startswith("Error: g.yaml")
    assert message in line


def test_entries_can_share_keys_by_a_merge(write):
    shared = "<<: &base {model: test, tools: , budget: {max_tool_calls: 2}}"
    team = load_setup(write("g.yaml", with_agent(shared) + "  01: {<<: *base, effect: read}")).graph.team
    assert {name: it.caps.max_tool_calls for name, it in team.items()} == {"worker": 2, "01": 2}


def test_a_secret_in_the_wrong_place_is_not_shown(write, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2-hunter2")
    with pytest.raises(ConfigurationError, match=r"not '\*\*\*'"):
        load_setup(write("g.yaml", SMALL.replace("0.10", "${KEY}")))


async def test_a_variable_is_text_and_can_be_escaped(write, monkeypatch):
    monkeypatch.setenv("WORDS", "x\nbudget: null ${HOME}")
    file = write("g.yaml", SMALL.replace("Réserver à Zürich pour 5 €", "'${WORDS} $${WORDS} $5'"))
    assert output(await run(file)) == "x\nbudget: null ${HOME} ${WORDS} $5"


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(command("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_schema_passes_good_files_and_marks_misspelt_keys(editor):
    examples = [path.read_text() for path in Path(__file__).parents[2].glob("examples/**/*.yaml")]
    for text in [SMALL.replace("id: 1", "id: a"), textwrap.dedent(WHOLE), *examples]:
        editor.validate(YAML(typ="safe").load(text))
    for wrong in ("max_replan:", "max_tool_call:", "descriptio:", "header:", "input_mto:", "max_token:"):
        text = textwrap.dedent(WHOLE).replace(wrong[:-1], wrong[:-2])
        assert not editor.is_valid(YAML(typ="safe").load(text)), wrong


def test_a_graph_is_drawn_with_no_key_and_its_names_stay_text(write):
    text = with_agent("model: openai:gpt-4o").replace(
        "}]", """}, {id: 'b"] --> x', specialist: worker, task: t, needs: a}]"""
    )
    assert command("graph", write("g.yaml", text + "verifier: test")).stdout == textwrap.dedent("""\
        flowchart LR
            query([query])
            step1["a<br>worker"]
            step2["b#34;#93; --#62; x<br>worker"]
            query --> step1
            step1 --> step2
            verifier{{verifier}}
            step2 --> verifier
            answer([answer])
            verifier --> answer
    """)


def test_variables_count_towards_the_size_of_a_file(write, monkeypatch):
    monkeypatch.setenv("WIDE", "x" * 100_000)
    file = write("g.yaml", SMALL + f'deps: [&a "${{WIDE}}", &b [{"*a," * 11}], [{"*b," * 11}]]')
    with pytest.raises(ConfigurationError, match="its variables take the file past 10,000,000 characters"):
        load_setup(file)


def test_many_parts_can_share_an_anchor(write):
    shared = f"deps:\n  base: &base {{prompt: {'x' * 20_000}, size: 0}}\n"
    deps = load_setup(
        write("g.yaml", SMALL + shared + "".join(f"  n{n}: {{<<: *base, size: {n}}}\n" for n in range(200)))
    ).deps
    assert deps["n199"] == {"prompt": "x" * 20_000, "size": 199}


@pytest.mark.parametrize(
    "provider", ["openai", "{openai: {api_key: {env: NO_KEY}}}", '{openai: {api_key: "${NO_KEY}"}}']
)
def test_drawing_a_graph_needs_no_key_for_a_model_that_is_a_mapping(write, provider):
    file = write("g.yaml", with_agent(f"model: {{name: 'openai:gpt-4o', provider: {provider}}}"))
    assert command("graph", file).stdout.startswith("flowchart")
    assert "_KEY" in command("run", file, "go").stderr
