"""Arguments, a mapped step and retries in a graph file, and how the commands show them."""

import re

import pytest

from tests.helpers import command

GRAPH = """
    planner:
      steps:
        - {id: list, specialist: count, args: {up_to: "${UP_TO:-12}", api_key: hunter2hunter2}}
        - {id: each, specialist: invert, over: list, optional: true}
        - {id: tell, specialist: tell, args: {tone: dry}, needs: each}
    specialists:
      count: {function: tools.py:count}
      invert: {function: tools.py:invert}
      tell: {model: test, args: "tools.py:Style", step_retries: 2}
"""
TOOLS = """
    from pydantic import BaseModel

    class Style(BaseModel):
        tone: str

    def count(ctx, up_to: int, api_key: str):
        return list(range(up_to))

    def invert(ctx):
        return 1 / ctx.item
"""


@pytest.fixture
def file(write):
    write("tools.py", TOOLS)
    return write("graph.yaml", GRAPH)


def test_a_mapped_step_is_one_row_in_the_live_view_and_in_the_report(file, tmp_path):
    store = ["--store", tmp_path / "runs.db"]
    ended = command("run", file, "go", "--run-id", "one", *store, env={"FORCE_COLOR": "1", "COLUMNS": "120"})
    shown = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", ended.output)
    assert ended.exit_code == 0
    assert re.search(r"each +11 of 12 items, 1 failed", shown)
    assert "The run went on without each[0]." in shown
    assert "each[1]" not in shown

    page = command("report", "one", *store, "-o", "-").stdout
    assert page.count("11 of 12 items, 1 failed") == 2
    assert page.count('<div class="lane thin">') == 3
    assert "The run went on without each[0]." in page
    assert "hunter2" not in page


def test_the_flowchart_shows_arguments_the_list_and_the_tries(file):
    lines = [it.strip() for it in command("graph", file).stdout.splitlines()]
    assert 'step2[["each<br>invert (optional)"]]' in lines
    assert "step1 -- each item --> step2" in lines
    assert 'step3["tell<br>tell (3 tries)<br>tone#58; dry"]' in lines
    assert "hunter2" not in "".join(lines)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("over: list", "over: lsit", "'each' goes over 'lsit'"), ("tone: dry", "tune: dry", "no argument 'tune'")],
)
def test_a_mistake_in_a_step_names_it(file, write, old, new, message):
    ended = command("graph", write("graph.yaml", GRAPH.replace(old, new)))
    assert ended.exit_code == 2
    assert message in " ".join(ended.output.split())
