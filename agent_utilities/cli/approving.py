"""Asks for approvals and answers at the terminal."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext
from typing import Literal

from rich.console import Console
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from agent_utilities.budget.threads import THREADS
from agent_utilities.cli.live import LiveView
from agent_utilities.models.caps import show
from agent_utilities.models.external import ApprovalRequest, Question
from agent_utilities.models.printing import escaped, readable
from agent_utilities.models.text import as_json

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "l": None, "later": None}
_LONGEST_LINE_BYTES = 65_536  # More than a terminal passes on.


class Person:
    """The person at the terminal, who is asked one thing at a time."""

    def __init__(self, console: Console, view: LiveView | None) -> None:
        self._console, self._view, self._one_at_a_time = console, view, asyncio.Lock()
        self._line: Future[bytes] | None = None

    async def decide(self, request: ApprovalRequest) -> bool | None:
        """Show a request and ask about it. Return True for yes, False for no, and None for later or no input."""
        question = Text.assemble(escaped(request.summary), (". Approve? yes, no or later [y/n/l]: ", "bold"))
        facts = {
            "What": request.summary,
            "Target": request.target,
            "Step": request.requester.step_id,
            "Costs up to": None if request.cost is None else show("cost_usd", request.cost),
            "Details": _shown(request.details),
        }
        async with self._showing(request.id, facts):
            while True:
                line = await self._prompt(question)
                if not line or (answer := line.strip().lower()) in _ANSWERS:
                    return _ANSWERS[answer] if line else None

    async def answer(self, question: Question) -> tuple[Literal["answer"], str] | None:
        """Show a question, and return what is typed. An empty line leaves it for later."""
        schema = question.json_schema
        facts = {
            "Question": question.text,
            "Step": question.step_id,
            "Details": _shown(question.details),
            "Answer with": schema["type"] if schema.keys() == {"type"} else schema and json.dumps(schema),
            "Try again": question.problem,
        }
        async with self._showing(question.id, facts):
            line = (await self._prompt(Text("Your answer, or nothing for later: ", "bold"))).strip()
        return ("answer", line) if line else None

    @asynccontextmanager
    async def _showing(self, title: str, facts: Mapping[str, object]) -> AsyncIterator[None]:
        """Take the terminal for the block, and print what is being asked."""
        async with self._one_at_a_time:
            with self._view.paused() if self._view else nullcontext():
                self._forget_what_was_typed()
                self._console.print(_panel(title, facts))
                yield

    def _forget_what_was_typed(self) -> None:
        """Discard pending input, since an answer to a question that timed out must not approve this one."""
        if self._line and self._line.done():
            self._line = None
        if sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)

    async def _prompt(self, prompt: Text) -> str:
        self._console.print(prompt, end="", soft_wrap=True)
        # Not `input`: a thread that is left in it holds a lock that the interpreter needs in order to exit.
        self._line = self._line or THREADS.submit(os.read, sys.stdin.fileno(), _LONGEST_LINE_BYTES)
        line = b""
        try:
            line = await asyncio.shield(asyncio.wrap_future(self._line))
        finally:
            if not line.endswith(b"\n"):
                self._console.print()
        self._line = None
        return line.decode(errors="replace")


def _shown(details: object) -> str | None:
    return None if details is None else readable(as_json(details))


def _panel(title: str, facts: Mapping[str, object]) -> Panel:
    """Lay out a whole request, with nothing cut or invisible: it is what is being approved."""
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, fact in facts.items():
        if fact:
            table.add_row(name, Text("\n".join(map(escaped, str(fact).split("\n")))))
    return Panel(table, title=title, title_align="left", border_style="yellow", expand=False)
