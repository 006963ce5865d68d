"""Each prints the report of its name. None may call home."""

import os

# floe-guard and genai-prices go online only when they are called to.
os.environ.update(
    LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1"
)
os.environ["no_proxy"] = "*"  # Their servers are on loopback.
