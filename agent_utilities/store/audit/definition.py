"""What a user defines: how a run is audited."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator

from agent_utilities.models.settings import Settings

HeadHook = Callable[[str, int, str], object]


def _checked_key(pem: str) -> str:
    from agent_utilities.store.audit import sealing  # Slow to import.

    sealing.public_key(pem)
    return pem


class Audit(Settings):
    """Every stored run has an audit log. This protects it further."""

    public_key: Annotated[str, AfterValidator(_checked_key)] | None = None
    """The text of the recipient's key. Records are sealed so that only its private half opens them."""
    on_head: HeadHook | None = None
    """Gets the run's id, and the number and hash of its latest committed record, as the run goes."""

    secret_fields = ("public_key",)

    if TYPE_CHECKING:

        def __init__(self, *, public_key: str | bytes | None = ..., on_head: HeadHook | None = ...) -> None: ...
