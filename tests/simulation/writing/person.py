"""Decides on what is pending, truthfully: from what the handoff shows, the server's records and the program's state."""

import re

LOST, HELD_BACK, NEEDLESS = "a lost answer", "a write that could have gone wrong", "nothing"
"""What a review turned out to be about."""


class Person:
    def __init__(self, cast):
        self._cast, self._server = cast, cast.server

    def decide(self, pending):
        """Give the decisions on one entry, and what it was about. That is None for one that stops nothing."""
        what = self._what(pending)
        if "may or may not" in pending.summary:
            answer = self._server.last.get(what) if self._has_arrived(what, pending) else None
            return {pending.id: "resend" if answer is None else ("happened", answer)}, LOST
        if "held back" not in pending.summary:  # Its work failed after its stored answer.
            return ({pending.id: "resend"} if self._is_stale(pending) else {}), None
        stale = {it.id: "resend" for it in pending.earlier if it.was_answered and self._is_stale(it)}
        expected = [it for it in pending.earlier if not it.was_answered]
        if "ended without" in pending.summary:
            return stale | {pending.id: "skip"}, HELD_BACK if stale else NEEDLESS
        to_come = (it for it in expected if not (self._is_stale(it) or self._what(it).startswith("queue")))
        kept = {it.id: "happened" for it in to_come if "equal" not in pending.summary}
        if what.startswith("queue"):
            is_equal = " row " not in what
            was_sent = self._server.made[what] > (self._rows_sent(what) if is_equal else 0)
            stale |= {it.id: "resend" for it in pending.earlier if it.was_answered and self._what(it) == what}
            return stale | kept | {pending.id: "skip" if was_sent else "resend"}, HELD_BACK if is_equal else NEEDLESS
        if "equal" in pending.summary and what.startswith("booking") and not any(map(self._is_stale, expected)):
            return stale | {pending.id: "happened"}, HELD_BACK
        if self._server.made[what]:
            is_the_first = expected and self._what(expected[0]) == what
            return stale | {pending.id: "happened" if is_the_first else "skip"}, HELD_BACK
        was_failed = any(self._is_stale(it) for it in expected)
        return stale | kept | {pending.id: "resend"}, HELD_BACK if stale or was_failed else NEEDLESS

    def _what(self, write):
        """Name the write as the server does."""
        if isinstance(write.details, dict) and "what" in write.details:
            return write.details["what"]
        if isinstance(write.details, dict):
            return self._cast.scripts[write.details["id"]].work[0].id
        if isinstance(write.details, str):
            return self._cast.scripts[write.details.partition(" ")[0]].work[0].id
        return re.search(r"'(.*?)'", write.summary)[1]

    def _has_arrived(self, what, pending):
        if what.startswith("queue") and " row " not in what:  # Only the count tells of one among equal rows.
            return self._server.made[what] > self._rows_sent(what)
        return not what.startswith("booking") or what in self._server.last

    def _rows_sent(self, queue):
        return self._cast.sent[queue] - self._cast.lost_within_the_limit[queue]

    def _is_stale(self, write):
        """Whether its stored answer was a no, or is about a reservation that has been released."""
        what = self._what(write)
        id, _, verb = what.partition(" ")
        if verb in ("reserve", "release"):
            return verb == "release" or id not in self._server.reservations.values()
        return id.startswith("post") and not self._server.made[what]
