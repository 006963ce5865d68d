"""The base class of the limits that a user sets, and the checks and messages that they share."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from agent_utilities.models.documented import Documented
from agent_utilities.models.errors import ConfigurationError


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


ANY_TENANT = "*"
MOST_PROBLEMS = 10
NUMBER = BeforeValidator(_not_a_bool)
Count = Annotated[int, Field(ge=0), NUMBER]
Seconds = Annotated[float, Field(ge=0), NUMBER]
Timeout = Annotated[Seconds, Field(gt=0)]


def reason_of(error: ErrorDetails) -> str:
    """Return pydantic's message, reworded as the end of a sentence of ours."""
    if error["type"] in ("decimal_parsing", "decimal_type"):
        return "it should be a number, such as 0.50"
    reason = error["msg"].removeprefix("Value error, ").removesuffix(".").partition(", unable to")[0]
    return reason.replace("Input should", "it should")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, to add to a message, or "" if none is close."""
    close = difflib.get_close_matches(name[:100], known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


class Settings(Documented):
    """The base class of users' settings, which raises `ConfigurationError` for a bad value.

    It is frozen, and strict about names: a cap that is silently ignored is no cap.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    secret_fields: ClassVar[tuple[str, ...]] = ()
    """The fields whose values are left out of errors."""

    def __init__(self, /, *unnamed: Any, **values: Any) -> None:
        if unnamed:
            name, first = type(self).__name__, next(iter(type(self).model_fields))
            raise ConfigurationError(f"{name} takes its fields by name, as in {name}({first}=...).")
        try:
            super().__init__(**values)
        except ValidationError as error:
            errors = error.errors()[:MOST_PROBLEMS]
            problems = " ".join(map(self._explain, errors))
            refusal = ConfigurationError(f"{type(self).__name__}: {problems}")
            refusal.validation = type(self), errors
            raise refusal from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with `update` applied. Unlike pydantic's own, this checks `update`."""
        return type(self)(**{**{name: getattr(self, name) for name in self.model_fields_set}, **(update or {})})

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        reason = reason_of(problem)
        if not problem["loc"]:
            return f"{reason}."
        name, *inner = problem["loc"]
        name = str(name)
        if problem["type"] == "extra_forbidden":
            hint = did_you_mean(name, cls.model_fields) or f" Did you mean {' or '.join(cls.model_fields)}?"
            return f"there is no field {name}.{hint}"
        if problem["type"] == "missing":
            return f"{name} is required."
        place = name + "".join(f"[{key!r}]" for key in inner)
        if name in cls.secret_fields or isinstance(problem.get("ctx", {}).get("error"), ConfigurationError):
            return f"{place} is refused: {reason}."
        field = cls.model_fields[name]
        lift = " Pass None for no limit." if field.default and type(None) in get_args(field.annotation) else ""
        given = re.sub(r"(?<=://)[^/\s]*@", "***@", repr(problem["input"]))
        return f"{place}={given} is refused: {reason}.{lift}"


def checked_line(name: str, text: object, most_bytes: int) -> str:
    """Return `text` if it is one line of at most `most_bytes` in UTF-8, or raise `ConfigurationError`."""
    if not isinstance(text, str):
        raise ConfigurationError(f"{name} must be of type str, not {type(text).__name__}.")
    if len(text) > most_bytes or len(text.encode(errors="replace")) > most_bytes:
        raise ConfigurationError(f"{name} is over the limit of {most_bytes:,} bytes.")
    if not text or re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", text):
        raise ConfigurationError(f"{name} must be one line of text, and not empty.")
    return text


def checked_tenant(tenant: object, *, may_be_any: bool = False) -> str:
    """Return `tenant` if it is a valid name for one, or raise `ConfigurationError`. `may_be_any` allows `*`."""
    if tenant == ANY_TENANT and not may_be_any:
        raise ConfigurationError(f"{ANY_TENANT!r} stands for each new tenant in set_quota, and is not one itself.")
    # What OpenID Connect allows for a subject. With nothing but ASCII, two names that look the same are the same.
    if not (isinstance(tenant, str) and re.fullmatch(r"[!-~]{1,255}", tenant)):
        raise ConfigurationError(
            f"{tenant!r:.200} cannot name a tenant. Use up to 255 ASCII letters, digits and marks, with no spaces."
        )
    return tenant
