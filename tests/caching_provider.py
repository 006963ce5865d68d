"""A provider that bills Claude by Anthropic's published rules of prompt caching. Its entries never expire."""

import json
import time
from dataclasses import replace
from itertools import accumulate

from tests.provider import Provider, Refuse

MODEL, INPUT_MTOK, OUTPUT_MTOK = "claude-sonnet-4-6", 3, 15
READ_RATE, WRITE_RATE = 0.1, 1.25
SHORTEST_ENTRY, BLOCKS_LOOKED_BACK, MOST_BREAKPOINTS = 1_024, 20, 4


def blocks_of(body):
    """A request's blocks, in the order in which its prefix runs over them."""

    def listed(content):
        return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())

    said = (block | {"role": it["role"]} for it in body["messages"] for block in listed(it["content"]))
    return [*body.get("tools", ()), *listed(body.get("system")), *said]


def breakpoints_in(body):
    """The indexes of the blocks that end a prefix to cache."""
    blocks = blocks_of(body)
    automatic = [len(blocks) - 1] if "cache_control" in body else []
    return sorted({*(index for index, it in enumerate(blocks) if "cache_control" in it), *automatic})


def texts_of(body):
    """Each block as text, without its breakpoint."""
    return [
        json.dumps({name: it for name, it in block.items() if name != "cache_control"}, ensure_ascii=False)
        for block in blocks_of(body)
    ]


class CachingProvider(Provider):
    """An entry can be read `seconds` after the request that writes it arrives, which is when that is answered."""

    def __init__(self, script, *, seconds=0):
        super().__init__(
            lambda seen: script(seen) if len(breakpoints_in(seen.body)) <= MOST_BREAKPOINTS else Refuse(400)
        )
        self._seconds, self._entries = seconds, set()

    def claude(self, **options):
        return self.model("anthropic", MODEL, **options)

    @property
    def read(self):
        return sum(it.cache_read for it in self.bills)

    @property
    def written(self):
        return sum(it.cache_write for it in self.bills)

    @property
    def bill(self):
        saved = self.read * (1 - READ_RATE) - self.written * (WRITE_RATE - 1)
        return self.usd(INPUT_MTOK, OUTPUT_MTOK) - saved * INPUT_MTOK / 1e6

    def _input_tokens(self, seen):
        return sum(map(self._count, texts_of(seen.body)))

    def _write(self, seen, say):
        texts = texts_of(seen.body)
        prefixes = list(accumulate(texts, lambda before, it: hash((before, it)), initial=0))[1:]
        sizes = list(accumulate(map(self._count, texts)))
        ends = [it for it in breakpoints_in(seen.body) if sizes[it] >= SHORTEST_ENTRY]
        in_reach = (at for end in ends for at in range(max(end - BLOCKS_LOOKED_BACK, 0), end + 1))
        read = max((sizes[at] for at in in_reach if prefixes[at] in self._entries), default=0)
        time.sleep(self._seconds)
        self._entries.update(prefixes[it] for it in ends)
        written = sizes[ends[-1]] - read if ends else 0
        return super()._write(seen, replace(say, cache_read=read, cache_write=written))
