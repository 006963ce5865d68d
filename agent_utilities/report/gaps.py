"""Says, for a person, what an answer was written without."""

from collections.abc import Sequence
from typing import Any

from agent_utilities.models.result import Results

_MOST_NAMED = 5


def gaps_in(results: Results[Any]) -> list[str]:
    """Return a sentence on what was left out, on each text that was not read to its end, and on what was condensed."""
    cuts = [it for it in results.cut_inputs if it.unread_bytes]
    return [
        *([f"The run went on without {_named(list(results.left_out))}."] if results.left_out else []),
        *(
            f"{it.step_id} never read {it.unread_bytes:,} of the {it.total_bytes:,} bytes of {it.input}."
            for it in cuts[:_MOST_NAMED]
        ),
        *([f"{len(cuts) - _MOST_NAMED:,} more texts were not read to their end."] if len(cuts) > _MOST_NAMED else []),
        *(
            [f"Inputs too large for one request were condensed for {_named(list(results.condensed_inputs))}."]
            if results.condensed_inputs
            else []
        ),
        *([f"The chat's {results.dropped_turns:,} oldest turn(s) did not fit."] if results.dropped_turns else []),
    ]


def _named(ids: Sequence[str]) -> str:
    return ", ".join(ids[:_MOST_NAMED]) + (f" and {len(ids) - _MOST_NAMED:,} more" if len(ids) > _MOST_NAMED else "")
