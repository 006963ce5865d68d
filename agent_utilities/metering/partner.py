"""What one conversation knows of one model: its price, its input so far, and the output caps that it takes."""

import re
from dataclasses import dataclass

from pydantic_ai.models import Model

from agent_utilities.budget.claim import USEFUL_OUTPUT
from agent_utilities.metering.failures import LowerCap
from agent_utilities.metering.gauge import Gauge
from agent_utilities.metering.scope import Scope
from agent_utilities.metering.tariffs import tariff_for

ASSUMED_CONTEXT_WINDOW = 128_000
_MOST_USUAL_OUTPUT = 32_768
_MOST_OUTPUT = 128_000

_OPENAIS_OWN = re.compile(r"(ft:|openai/)?(gpt-(?!oss)|chatgpt-|o\d)")

# What providers have said of the output cap, kept so that only a process's first request meets the rejection.
_stated_output_limits: dict[tuple[str, str | None], int] = {}
_take_one_cap_field: set[tuple[str, str | None]] = set()


@dataclass(slots=True)
class Tries:
    """How one request has fared so far."""

    failures: int = 0
    cut_at: int | None = None
    """The output cap that cut its reply."""


class Partner:
    """Under a fallback a conversation has several, and each counts differently."""

    def __init__(self, model: Model, key: tuple[str, str | None], scope: Scope) -> None:
        window = model.context_window or ASSUMED_CONTEXT_WINDOW
        self._key = key
        self.tariff = tariff_for(model, scope.run, has_cost_cap=scope.ledger.has_cost_cap)
        self.gauge = Gauge(model.model_name, window)
        self.usual_output = min(max(window // 8, USEFUL_OUTPUT), _MOST_USUAL_OUTPUT)
        self.most_output = min(window, _MOST_OUTPUT)
        limits = (_stated_output_limits.get(key), model.profile.get("anthropic_max_output_tokens"))
        self.output_limit = min((limit for limit in limits if isinstance(limit, int)), default=None)
        """The largest cap that the model takes, if that is known."""
        self.cut_stream: Tries | None = None
        self.needs_both_cap_fields = key not in _take_one_cap_field and _is_only_compatible_with_openai(model)
        """Many such servers read `max_tokens`, and ignore the `max_completion_tokens` that pydantic-ai sends."""

    def note_that_it_takes_one_cap_field(self) -> None:
        self.needs_both_cap_fields = False
        _take_one_cap_field.add(self._key)

    def lower_output_limit(self, cap: LowerCap) -> None:
        self.output_limit = cap.tokens
        if cap.is_models_limit:
            _stated_output_limits[self._key] = cap.tokens


def _is_only_compatible_with_openai(model: Model) -> bool:
    is_chat = model.system == "openai" and any(it.__name__ == "OpenAIChatModel" for it in type(model).__mro__)
    sends_the_newer_field = is_chat and model.profile.get("openai_chat_supports_max_completion_tokens", True)
    return bool(sends_the_newer_field) and not _OPENAIS_OWN.match(model.model_name)
