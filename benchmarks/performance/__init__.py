"""What the engine costs, beside LangGraph and bare pydantic-ai."""

import os

os.environ.update(LANGSMITH_TRACING="false", PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")
