"""What the engine costs, beside LangGraph and bare pydantic-ai."""
