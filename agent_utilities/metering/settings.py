"""Reads what bears on the bill from a request's settings, and writes in the output cap."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal, cast

from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from agent_utilities.budget.prices import PriceTerms, Tariff
from agent_utilities.metering.estimate import STORED_INPUT, Contents
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.providers.checked import settings_prefix
from agent_utilities.metering.providers.quirks import Quirks
from agent_utilities.metering.retries import retries_of_client
from agent_utilities.metering.underlying import named_model
from agent_utilities.models.errors import ConfigurationError, UnknownPrice
from agent_utilities.models.text import as_text

_LEAST_OUTPUT = 256

_HEAVY_THINKING = (True, "medium", "high", "xhigh")  # Claude's budget for each is 10,000 tokens or more.
_EFFORT_SETTINGS = ("effort", "thinking_level", "thinkingLevel", "reasoning_mode")
_HIGH_EFFORTS = ("high", "xhigh", "max", "pro", "thinkinglevel.high")

# In a setting such as `extra_body`, which is merged into the request last, these would override the cap.
OUTPUT_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict")
_PRICE_OPTIONS = ("service_tier", "speed", "inference_geo", "performance_configuration")


class RequestSettings:
    """What a request's settings mean for its bill, and the settings to send in their place.

    Making one raises `ConfigurationError` for settings under which a request cannot be metered.
    """

    def __init__(self, model: Model, quirks: Quirks, settings: ModelSettings | None) -> None:
        self._model, self.quirks = model, quirks
        self._given = settings or {}
        self.settings: Mapping[str, Any] = {**(model.settings or {}), **self._given}
        self.body: dict[str, Any] = {}
        self._all: Mapping[str, Any] = {}
        """The settings, and the fields that they put in the request's body."""
        self.users_output_cap: int | None = None
        self.least_output = _LEAST_OUTPUT
        """The smallest output cap that leaves room for a valid reply."""
        self.passes = 1
        """How many times input and output can be billed: compaction inside a request is a pass of its own."""
        self.choices = 1
        self.fallbacks: list[Model] = []
        """The other models that the provider may answer with."""
        self._price_options: dict[str, str] = {}
        if self.settings:
            self._read()

    def _read(self) -> None:
        settings, quirks = self.settings, self.quirks
        self.body = body = {field: it for _, fields in self._bodies() for field, it in fields.items()}
        self._all = everything = {**settings, **body}
        self._refuse_unmeterable()
        self._price_options = self._read_price_options()
        caps = (*map(body.get, OUTPUT_CAP_FIELDS), settings.get("max_tokens"))
        self.users_output_cap = next((cap for cap in caps if isinstance(cap, int) and cap > 0), None)
        least_thinking = quirks.least_thinking(settings["thinking"]) if settings.get("thinking") else 0
        budgets = (it for name, it in _leaves(settings) if name in quirks.thinking_budget_settings)
        self.least_output += max([*(it for it in budgets if isinstance(it, int)), least_thinking])
        self.passes += any("compact" in as_text(everything[it]) for it in self.among(quirks.compaction_settings))
        self.choices = max((int(everything[it]) for it in self.among(quirks.choice_settings)), default=1)
        listed = (it for name in self.among(quirks.fallback_settings) for it in everything[name])
        names = (str(it.get("model") if isinstance(it, Mapping) else it) for it in listed)
        self.fallbacks = [named_model(it, self._model.system, self._model.base_url) for it in names]

    def among(self, names: Iterable[str]) -> list[str]:
        """List those of `names` that are set, as settings or as fields of the body. An empty object counts."""
        return [it for it in names if (value := self._all.get(it)) or value == {}] if self._all else []

    @property
    def thinking_budget(self) -> int:
        """The output tokens that are set aside for thinking."""
        return self.least_output - _LEAST_OUTPUT

    @property
    def thinks_heavily(self) -> bool:
        """Whether they ask for so much thinking that a long reply is to be expected."""
        if not self._all:
            return False
        efforts = (it for name, it in _leaves(self._all) if name.endswith(_EFFORT_SETTINGS))
        return self._all.get("thinking") in _HEAVY_THINKING or any(str(it).lower() in _HIGH_EFFORTS for it in efforts)

    @property
    def most_retries(self) -> int | None:
        """The user's `max_retries`, from the settings or else from an SDK's client. None if it was not set."""
        if (given := self.settings.get("max_retries")) is not None:
            return int(given)
        return retries_of_client(self._model)

    def has_any(self, names: Iterable[str]) -> bool:
        """Whether any of `names` is set, if only to False."""
        return any(it in self._all for it in names)

    @property
    def obeys_cap(self) -> bool:
        """Whether an output cap is sent, and bounds all the output that is billed."""
        is_sent = "max_tokens" not in self._model.unsupported_settings
        return is_sent and self.quirks.obeys_cap and all(quirks_of(it).obeys_cap for it in self.fallbacks)

    def add_to(self, contents: Contents) -> None:
        """Add to `contents` the input that the settings bring in."""
        if self.body:
            contents.texts.insert(0, as_text(self.body))
            contents.preamble += 1
        if any(self._all[it] != "auto" for it in self.among(self.quirks.stored_input_settings)):
            contents.files.append(STORED_INPUT)
        contents.overhead += self.quirks.overhead_of(self._all)
        if self.fallbacks:
            contents.overhead += max(it.overhead + it.tools_overhead for it in map(quirks_of, self.fallbacks))

    def terms(self, contents: Contents, *, wants_images: bool) -> PriceTerms:
        """Return what the request's rates depend on: service tier and speed, cache writes, files and image output."""
        return PriceTerms(self._price_options, self._cache_writes(contents), bool(contents.files), wants_images)

    def require_prices(self, tariff: Tariff) -> None:
        """Raise `UnknownPrice` for a service tier, a speed or a region that may cost more than `tariff` knows."""
        for option, value in self._price_options.items():
            if not tariff.has_price_for(option, value):
                name = self._model.model_name
                raise UnknownPrice(
                    f"Model {name!r} has no known price with {option} {value!r}, so max_cost_usd could not hold. Give "
                    f"it one, in USD per million tokens: prices={{{name!r}: Price(input_mtok=..., output_mtok=...)}}."
                )

    def _read_price_options(self) -> dict[str, str]:
        """Return the service tier, the speed and the region. The model's own setting beats the common one."""
        options, prefix = {}, settings_prefix(self._model)
        for option in _PRICE_OPTIONS:
            common = None if option in self._model.unsupported_settings else self.settings.get(option)
            value = self.body.get(option) or self.settings.get(prefix + option) or common
            if isinstance(value, Mapping):  # Bedrock's have one field.
                value = next(iter(value.values()), None)
            if isinstance(value, str):
                options[option] = value.lower()
        return options

    def _refuse_unmeterable(self) -> None:
        name = self._model.model_name
        if background := self.among(self.quirks.background_settings):
            raise ConfigurationError(
                f"Model {name!r} is set to answer in the background, where its bill can outlive the run. "
                f"Remove {' and '.join(background)}."
            )
        if self.body.get("model", name) != name:
            raise ConfigurationError(
                f"extra_body sends requests for {name!r} to another model, at another price. Name that model instead."
            )

    def to_send(
        self, output_cap: int | None, *, in_both_fields: bool = False, has_edits: bool = False
    ) -> ModelSettings:
        """Return the settings for one attempt: with `output_cap`, and with the SDK's own retries turned off.

        `has_edits` says that we have changed something that the model was sent before.
        """
        changes: dict[str, Any] = {"max_retries": 0} if _takes_max_retries(self._model) else {}
        if output_cap is not None:
            changes["max_tokens"] = output_cap
            for name, body in self._bodies():
                changes[name] = {**body, **{it: output_cap for it in OUTPUT_CAP_FIELDS if it in body}}
            if in_both_fields:
                changes["extra_body"] = {**changes.get("extra_body", {}), "max_tokens": output_cap}
        if has_edits:
            changes |= self.quirks.allowing_edits(self.settings)
        for name in self._model.unsupported_settings:
            changes.pop(name, None)
        return cast(ModelSettings, {**self._given, **changes})

    def _bodies(self) -> list[tuple[str, Mapping[str, Any]]]:
        found = ((name, self.settings.get(name)) for name in self.quirks.body_settings)
        return [(name, body) for name, body in found if isinstance(body, Mapping)]

    def _cache_writes(self, contents: Contents) -> Literal["none", "short", "long"]:
        retention = self._model.resolve_cache_retention(self._given) if self.settings else None
        if (
            (retention and retention >= timedelta(hours=1))
            or (contents.cache_points and any(point.ttl == "1h" for point in contents.cache_points))
            or "cache_control" in self.body
        ):
            return "long"
        return "short" if retention or contents.cache_points or self.quirks.caches_unasked else "none"


def _takes_max_retries(model: Model) -> bool:
    """Whether `max_retries` can be set. For these SDKs pydantic-ai copies the client, which a mock may not allow."""
    if settings_prefix(model) not in ("openai_", "anthropic_", "groq_"):
        return True
    return hasattr(type(getattr(model, "client", None)), "with_options")


def _leaves(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each setting with its name, at any depth."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _leaves(value)
        else:
            yield str(name), value
