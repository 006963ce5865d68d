"""The examples in the docs work."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import agent_utilities
from tests.helpers import command, in_turn, plan, say_json, step
from tests.provider import Say

ROOT = Path(__file__).parent.parent


def blocks(page, *languages):
    """Each one's language, the name of its file if it has one, and its text."""
    pattern = rf'^```({"|".join(languages)})(?: title="(.*?)")?\n((?s:.*?))^```'
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE)


def follow(page, write, *languages):
    run_id = ""
    for language, file, text in blocks(page, *languages):
        if file:
            write(file, text)
        elif language == "python":
            exec(compile(text, str(page), "exec"), {"__name__": "__main__"})
        elif language == "console":
            for typed, shown in re.findall(r"^\$ agent-utilities (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                ended = command(*shlex.split(typed.replace("RUN_ID", run_id)))
                assert ended.exit_code in (0, 3, 4), ended.output
                assert set(shown.splitlines()) <= set(ended.output.splitlines()), ended.output
                run_id = next(iter(re.findall(r" report (\w+)", ended.stderr)), run_id)


@pytest.mark.parametrize(
    "page", [it for it in sorted(ROOT.glob("docs/*.md")) if blocks(it, "python", "console")], ids=lambda it: it.name
)
def test_a_pages_examples_do_what_it_says(page, write, monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)
    follow(page, write, "python", "yaml", "console")


def test_the_readmes_two_commands_are_the_example_and_what_ci_runs(write):
    shutil.copytree(ROOT / "examples", "examples")
    [(_, _, example), (_, _, tests)] = blocks(ROOT / "README.md", "sh")
    ended = command(*shlex.split(example.split("/agent-utilities ")[1]))
    assert ended.exit_code == 0, ended.output
    assert tests.strip() in (ROOT / ".ci/run").read_text()


def test_the_readme_leads_from_a_graph_file_to_a_stop_a_report_and_a_resume(write):
    shutil.copytree(ROOT / "examples", "examples")
    follow(ROOT / "README.md", write, "console")
    [report] = Path().glob("run-*.html")
    assert "Stopped by tool_calls" in report.read_text(encoding="utf-8")


def test_the_graph_file_in_the_manual_loads(write, monkeypatch):
    [(_, _, example), (_, _, with_steps)] = blocks(ROOT / "docs/graph-files.md", "yaml")
    functions = ["search(words: str)", "file_ticket(title: str)", "tally(ctx)", "files(ctx, pattern: str)"]
    write("tools.py", "".join(f"def {it}: ...\n" for it in functions))
    for name in ("WIKI_KEY", "API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "not-a-real-key")
    setup = agent_utilities.load_setup(write("graph.yaml", example))
    assert list(setup.graph.team) == ["research", "tally"]
    assert float(setup.budget.max_cost_usd) == 0.5
    team = agent_utilities.load_setup(write("steps.yaml", with_steps)).graph.team
    assert [it.retries for it in team.values()] == [2, 1]


def test_every_public_name_can_be_imported_and_is_in_the_reference():
    documented = re.findall(r"^::: agent_utilities\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(set(documented) - {"events"}) == agent_utilities.__all__
    assert all(getattr(agent_utilities, name) for name in agent_utilities.__all__)


def test_every_public_name_is_taught_outside_the_reference():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md") if page.stem not in ("api", "internals"))
    untaught = [name for name in agent_utilities.__all__ if not re.search(rf"\b{name}\b", manual)]
    assert untaught == []


def test_the_readmes_example_prints_an_answer(provide_as_openai, capsys):
    lookup = Say(calls=[("monthly_price", {"plan": "team"})])
    provide_as_openai(in_turn(say_json(plan(step("a", "pricing"))), lookup, Say("Team.")))
    [(_, _, example), _] = blocks(ROOT / "README.md", "python")
    exec(example, {"__name__": "example"})
    assert capsys.readouterr().out == "Team.\n"


def test_the_readmes_block_stops_at_five_cents(provide_as_openai):
    provider = provide_as_openai(lambda seen: Say("word" * 500))
    [_, (_, _, example)] = blocks(ROOT / "README.md", "python")
    with pytest.raises(agent_utilities.BudgetExceeded):
        exec(example, {"__name__": "example"})
    assert 0.03 < provider.usd(1.75, 14) <= 0.05


def test_the_example_of_a_block_stops_an_sdk_at_its_cap(provide_as_openai, capsys):
    provider = provide_as_openai(lambda seen: Say("word" * 500))
    [(_, _, example)] = blocks(ROOT / "docs/any-code.md", "py")
    exec(example, {"__name__": "example"})
    stop, summary = capsys.readouterr().out.splitlines()
    assert stop.startswith("Stopped by cost_usd")
    assert summary.startswith(f"{sum(not it.is_cut for it in provider.bills)} summaries for $0.0")
