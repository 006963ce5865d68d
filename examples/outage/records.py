"""The made-up records of a shop's bad afternoon."""

import asyncio
from typing import Literal

_RECORDS = {
    "latency": ["Checkout p95 was 180 ms until 14:05.", "It was 4,200 ms from 14:05 to 14:40."],
    "deploys": ["Search 8.1 went out at 11:20.", "Checkout 3.7 went out at 14:03 and was rolled back at 14:38."],
    "logs": [
        "No errors before 14:04.",
        "From 14:04, checkout waited for database connections.",
        "The pool had 5 connections, down from 50.",
    ],
}


async def read_record(record: Literal["latency", "deploys", "logs"], page: int = 1) -> dict[str, str | int]:
    """Read one page of a record."""
    await asyncio.sleep(0.2)  # As a real query would.
    pages = _RECORDS[record]
    return {"text": pages[page - 1] if 1 <= page <= len(pages) else "", "pages": len(pages)}
