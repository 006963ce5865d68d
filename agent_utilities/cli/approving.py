"""Asks for approvals at the terminal."""

import asyncio
import os
import sys
from concurrent.futures import Future
from contextlib import nullcontext

from rich.console import Console
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from agent_utilities.budget.threads import THREADS
from agent_utilities.cli.live import LiveView
from agent_utilities.models.caps import show
from agent_utilities.models.external import ApprovalRequest
from agent_utilities.models.printing import escaped, readable
from agent_utilities.models.text import as_json

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "l": None, "later": None}


class Person:
    """The person at the terminal, who is asked for one approval at a time."""

    def __init__(self, console: Console, view: LiveView | None) -> None:
        self._console, self._view, self._one_at_a_time = console, view, asyncio.Lock()
        self._line: Future[bytes] | None = None

    async def decide(self, request: ApprovalRequest) -> bool | None:
        """Show a request and ask about it. Return True for yes, False for no, and None for later or no input."""
        async with self._one_at_a_time:
            with self._view.paused() if self._view else nullcontext():
                self._forget_what_was_typed()
                self._console.print(_panel(request))
                question = Text.assemble(escaped(request.summary), (". Approve? yes, no or later [y/n/l]: ", "bold"))
                while True:
                    self._console.print(question, end="", soft_wrap=True)
                    line = await self._read_line()
                    if not line or (answer := line.decode(errors="replace").strip().lower()) in _ANSWERS:
                        return _ANSWERS[answer] if line else None

    def _forget_what_was_typed(self) -> None:
        """Discard pending input, since an answer to a question that timed out must not approve this one."""
        if self._line and self._line.done():
            self._line = None
        if sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)

    async def _read_line(self) -> bytes:
        # Not `input`: a thread that is left in it holds a lock that the interpreter needs in order to exit.
        self._line = self._line or THREADS.submit(os.read, sys.stdin.fileno(), 1_024)
        line = b""
        try:
            line = await asyncio.shield(asyncio.wrap_future(self._line))
        finally:
            if not line.endswith(b"\n"):
                self._console.print()
        self._line = None
        return line


def _panel(request: ApprovalRequest) -> Panel:
    """Lay out a whole request, with nothing cut or invisible: it is what is being approved."""
    details = as_json(request.details)
    facts = {
        "What": request.summary,
        "Target": request.target,
        "Step": request.requester.step_id,
        "Costs up to": None if request.cost is None else show("cost_usd", request.cost),
        "Details": None if details is None else readable(details),
    }
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, fact in facts.items():
        if fact:
            table.add_row(name, Text("\n".join(map(escaped, fact.split("\n")))))
    return Panel(table, title=request.id, title_align="left", border_style="yellow", expand=False)
