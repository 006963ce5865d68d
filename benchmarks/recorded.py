"""Checks the input that is held against recorded requests. Prints reports/recorded.md, and fails if any is held too low."""

import json
import statistics
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from agent_utilities.metering.conversation import ModelLimits
from agent_utilities.metering.settings import RequestSettings
from agent_utilities.metering.transport.apis import APIS, Api
from agent_utilities.metering.transport.inputs import Input
from agent_utilities.metering.transport.replies import Reply
from agent_utilities.metering.underlying import NamedModel
from benchmarks.measuring import machine

# Bedrock's and Cohere's own APIs are metered only for agents, by the same estimator. Their requests are read here as JSON.
SHAPES = {**APIS, "converse": Api("bedrock", Reply, "messages", ("system",)), "cohere": APIS["chat"]}


def held(recorded: dict[str, Any]) -> tuple[int, int | None]:
    """Return the input that is held by bytes, and by the tokenizer if the model has one."""
    body = recorded["request"]
    if tools := body.pop("toolConfig", None) if recorded["kind"] == "converse" else None:
        body["tools"] = [it["toolSpec"] for it in tools["tools"] if "toolSpec" in it]
    given, model = Input(SHAPES[recorded["kind"]], body), NamedModel(recorded["model"], recorded["provider"], None)
    limits = ModelLimits(model)
    RequestSettings(model, limits.quirks, {"extra_body": given.options}).add_to(given.contents)
    size, tokenizer = partial(limits.estimator.size, given.contents), limits.tokenizer
    return size().bound, size(tokenizer.most_tokens).bound if tokenizer.can_count(0) else None


def main(path: Path) -> None:
    ratios, too_low = defaultdict(list), []
    for line in path.read_text().splitlines():
        recorded = json.loads(line)
        (by_bytes, counted), reported = held(recorded), recorded["input_tokens"]
        rows = {recorded["kind"]: by_bytes, "OpenAI's models, by their tokenizer": counted}
        rows["The same, over 1,000 tokens"] = counted if reported > 1_000 else None
        for name, tokens in rows.items():
            if tokens is not None:
                ratios[name].append(tokens / reported)
                too_low += [recorded["model"]] * (tokens < reported)
    table = "\n".join(
        f"| {kind} | {len(it)} | {sum(ratio < 1 for ratio in it)} | {min(it):.2f} | {statistics.median(it):.1f} |"
        for kind, it in sorted(ratios.items(), key=lambda it: (not it[0].islower(), it[0]))
    )
    print(f"""\
# The input bound on recorded requests

The input that is held for a request, divided by the input that its provider reported. Below 1 is a fault.

| API | Requests | Held too low | Least | Median |
|---|---|---|---|---|
{table}

Each is sized from scratch, with no counter, and at a token a byte unless the row says otherwise. The allowances for what providers add were set with these same requests in view, so this
shows that they cover what is known, and not that they cover every model. Most of the requests are a few words long, which is why the median is high.

## Method

```sh
python -m benchmarks.recorded recorded.jsonl > reports/recorded.md
```

The file has text requests from the test recordings of pydantic/pydantic-ai, commit 4fda3898 (MIT, copyright Pydantic Services Inc.), and is not in this project.
Each line has a `provider`, a `kind` of API, a `model`, the `request` as JSON, and the `input_tokens` that were reported.

Measured on {machine("genai-prices")}.""")
    sys.exit(f"Held too low: {', '.join(too_low)}" if too_low else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
