"""The Python examples in the docs work."""

import re
from pathlib import Path

import pytest

from tests.helpers import in_turn, plan, say_json, step
from tests.provider import Say

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in sorted(ROOT.glob("docs/*.md")) if examples(page)], ids=lambda it: it.name
)
def test_the_assertions_in_a_pages_examples_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples(page):
        exec(compile(example, str(page), "exec"), {"__name__": "example"})


def test_the_readmes_example_prints_an_answer(provide, monkeypatch, capsys):
    lookup = Say(calls=[("monthly_price", {"plan": "team"})])
    provider = provide(in_turn(say_json(plan(step("a", "pricing"))), lookup, Say("Team.")))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    [example] = examples(ROOT / "README.md")
    exec(example, {"__name__": "example"})
    assert capsys.readouterr().out == "Team.\n"
