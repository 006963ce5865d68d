"""Recognises embedding models that run in this process."""

from pydantic_ai.embeddings import EmbeddingModel


def runs_locally(model: EmbeddingModel) -> bool:
    """Whether the model sends no request, and so has nothing to meter."""
    return model.system == "sentence-transformers"
