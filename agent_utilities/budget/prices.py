"""What a request can cost at worst, and what it did cost. All sums are in picodollars."""

import math
import re
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices
from pydantic_ai.usage import RequestUsage

from agent_utilities.budget.claim import to_picos
from agent_utilities.models.usage import Price

_MILLION = 1_000_000
_DEAREST_TOKEN = to_picos(Decimal(100), per=_MILLION)
_LONGEST_REQUEST = timedelta(minutes=30)  # A list price can change while a request is in flight.

# Values of a service tier, a speed or a region that cost the list price at most. Some draw on what is prepaid.
_ORDINARY = re.compile(
    r"auto|default|standard(_only)?|global|not_available|(pt_then_)?(flex|on_demand)|(flex|pt)_only|reserved|scale"
)

_PLAIN_USAGE = {"input_tokens", "cache_read_tokens", "output_tokens", "output_reasoning_tokens", "details", "cost"}
_PLAIN_PRICES = {
    *("input_mtok", "cache_read_mtok", "output_mtok"),
    *(
        "cache_write_mtok",
        "cache_write_1h_mtok",
        "web_searches_kcount",
        "storage_searches_kcount",
    ),  # Not in plain usage.
}

Factor = Fraction | int
Surcharges = Mapping[tuple[str, str], Fraction]
"""What a price is multiplied by, for each option and value that the price list leaves out."""


@dataclass(slots=True)
class PriceTerms:
    """The features of a request that decide which of a model's rates can apply to it."""

    options: Mapping[str, str] = field(default_factory=dict)
    """The request's settings that can change its price, such as `service_tier` and `speed`."""
    cache_writes: Literal["none", "short", "long"] = "short"
    sends_media: bool = False
    wants_images: bool = False


@dataclass(frozen=True, slots=True)
class Rates:
    """The prices of a token, a request and a web search, in picodollars."""

    input_token: int = 0
    output_token: int = 0
    request: int = 0
    web_search: int | None = None

    def of(self, usage: RequestUsage) -> int:
        """Return what `usage` costs at these rates, with no discount."""
        searches = getattr(usage, "web_searches", 0) * (self.web_search or 0)
        return int(
            usage.input_tokens * self.input_token + usage.output_tokens * self.output_token + self.request + searches
        )

    def at_least(self, other: "Rates") -> "Rates":
        """Return the higher of each of these rates and `other`'s."""
        tokens = max(self.input_token, other.input_token), max(self.output_token, other.output_token)
        return Rates(*tokens, max(self.request, other.request), self.web_search)

    def times(self, factor: Factor) -> "Rates":
        """Return these rates with a surcharge on the tokens."""
        if factor == 1:
            return self
        input, output = (math.ceil(it * factor) for it in (self.input_token, self.output_token))
        return Rates(input, output, math.ceil(self.request * factor), self.web_search)


class Tariff(ABC):
    """A model's prices, for one run. A bill that the provider reports overrules them, and raises later holds."""

    _markup: Factor = 1
    _least = Rates()

    def dearest(self, input_tokens: int, terms: PriceTerms) -> Rates:
        """Return the highest rates that can apply to a request of this size and on these terms."""
        rates = self._dearest(input_tokens, terms).times(self._markup)
        return rates if self._least is Tariff._least else rates.at_least(self._least)

    def learn(self, usage: RequestUsage, terms: PriceTerms, cost: int) -> None:
        """Raise the rates, if they would not have covered a request that is reported to have cost `cost`.

        The excess is put down to dearer tokens as far as that is believable, and beyond that to a fee.
        """
        rates = self.dearest(usage.input_tokens, terms)
        if cost <= rates.of(usage):
            return
        if listed := max(rates.input_token, rates.output_token):
            self._markup *= max(
                min(Fraction(cost, rates.of(usage) or 1), Fraction(_DEAREST_TOKEN, listed)), Fraction(1)
            )
        else:
            rate = min(-(-cost // max(usage.total_tokens, 1)), _DEAREST_TOKEN)
            self._least = self._least.at_least(Rates(rate, rate))
        rates = self.dearest(usage.input_tokens, terms)
        self._least = self._least.at_least(Rates(request=rates.request + cost - rates.of(usage)))

    def prices_cache(self, use: Literal["read", "write"]) -> bool:
        """Whether it has a rate of its own for the tokens that are read from a cache, or written to one."""
        return False

    def has_price_for(self, option: str, value: str) -> bool:
        """Whether its rates hold for a request with this service tier, speed or region."""
        return True

    @abstractmethod
    def cost(self, usage: RequestUsage, terms: PriceTerms, served_by: str | None, details: Mapping[str, Any]) -> int:
        """Return what a request cost, in picodollars. `served_by` names the model that answered."""

    @abstractmethod
    def _dearest(self, input_tokens: int, terms: PriceTerms) -> Rates: ...


class FlatTariff(Tariff):
    """A tariff from a `Price` that the user gave."""

    def __init__(self, price: Price) -> None:
        def per_token(usd: Decimal | None) -> int:
            return to_picos(price.input_mtok if usd is None else usd, per=_MILLION)

        self._input, self._output = per_token(price.input_mtok), per_token(price.output_mtok)
        self._read, self._write = per_token(price.cache_read_mtok), per_token(price.cache_write_mtok)
        self._price = price

    def prices_cache(self, use: Literal["read", "write"]) -> bool:
        return getattr(self._price, f"cache_{use}_mtok") is not None

    def _dearest(self, input_tokens: int, terms: PriceTerms) -> Rates:
        return Rates(max(self._input, self._read, self._write), self._output)

    def cost(self, usage: RequestUsage, terms: PriceTerms, served_by: str | None, details: Mapping[str, Any]) -> int:
        plain = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
        cached = usage.cache_read_tokens * self._read + usage.cache_write_tokens * self._write
        return plain * self._input + cached + usage.output_tokens * self._output


class NoTariff(Tariff):
    """Stands in for prices that are not known. A request is free, unless its reply says what it cost."""

    def _dearest(self, input_tokens: int, terms: PriceTerms) -> Rates:
        return Rates()

    def cost(self, usage: RequestUsage, terms: PriceTerms, served_by: str | None, details: Mapping[str, Any]) -> int:
        return 0


class ListedTariff(Tariff):
    """A tariff from genai-prices. If a reply comes from another model or tier, later holds allow for that too."""

    def __init__(self, model: ModelInfo, provider: str, url: str | None, surcharges: Surcharges) -> None:
        self._model, self._provider, self._url, self._surcharges = model, provider, url, surcharges
        self._seen_surcharge: Factor = 1
        self._known_rates: dict[object, Rates] = {}
        self._tier_starts = _tier_starts(model)
        self._seen: list[tuple[ModelInfo, dict[str, str]]] = []
        self._served_by: dict[str | None, ModelInfo] = {None: model}

    @classmethod
    def find(cls, name: str, provider: str, url: str | None, surcharges: Surcharges) -> "ListedTariff | None":
        """Return the tariff of a model, or None if the price list has no token price for it."""
        model = _look_up(name, provider, url)
        return cls(model, provider, url, surcharges) if model else None

    def prices_cache(self, use: Literal["read", "write"]) -> bool:
        return vars(self._model.get_prices(datetime.now(UTC))).get(f"cache_{use}_mtok") is not None

    def has_price_for(self, option: str, value: str) -> bool:
        is_listed = self._options(PriceTerms({option: value})) or (option, value) in self._surcharges
        return bool(is_listed or _ORDINARY.fullmatch(value))

    def _dearest(self, input_tokens: int, terms: PriceTerms) -> Rates:
        tier, minute = bisect_left(self._tier_starts, input_tokens), time.time() // 60
        key = (tier, minute, terms.cache_writes, terms.sends_media, terms.wants_images, *terms.options.items())
        return self._known_rates.get(key) or self._known_rates.setdefault(key, self._look_up_rates(input_tokens, terms))

    def _look_up_rates(self, input_tokens: int, terms: PriceTerms) -> Rates:
        now = datetime.now(UTC)
        found = (
            model.get_prices(when, options)
            for model, options in [(self._model, {}), (self._model, self._options(terms)), *self._seen]
            for when in (now, now + _LONGEST_REQUEST)
        )
        prices = {id(price): price for price in found}.values()

        def dearest(keys: list[str], per: int) -> int:
            return to_picos(max(max(_rates(price, key, input_tokens)) for price in prices for key in keys), per=per)

        inputs = ["input_mtok", "cache_read_mtok"]
        if terms.cache_writes != "none":
            inputs.append("cache_write_mtok")
        if terms.cache_writes == "long":
            inputs.append("cache_write_1h_mtok")
        if terms.sends_media:
            inputs += ["input_audio_mtok", "input_image_mtok", "input_video_mtok"]
        outputs = ["output_mtok", "output_reasoning_mtok", "output_audio_mtok", "output_citation_mtok"]
        if terms.wants_images:
            outputs.append("output_image_mtok")
        return Rates(
            input_token=dearest(inputs, _MILLION),
            output_token=dearest(outputs, _MILLION),
            request=dearest(["requests_kcount"], 1_000),
            web_search=dearest(["web_searches_kcount"], 1_000) or None,
        ).times(max(self._surcharge(terms.options), self._seen_surcharge))

    def cost(self, usage: RequestUsage, terms: PriceTerms, served_by: str | None, details: Mapping[str, Any]) -> int:
        if served_by and served_by not in self._served_by:
            self._served_by[served_by] = _look_up(served_by, self._provider, self._url) or self._model
        model = self._served_by[served_by or None]
        keys = {key for variant in model.price_variants or () for key in variant.when}
        options = self._options(terms) | {key: details[key] for key in keys if isinstance(details.get(key), str)}
        surcharge = self._surcharge({**terms.options, **details})
        if (model, options) not in self._seen or surcharge > self._seen_surcharge:
            self._seen.append((model, options))
            self._seen_surcharge = max(self._seen_surcharge, surcharge)
            self._tier_starts, self._known_rates = sorted({*self._tier_starts, *_tier_starts(model)}), {}
        try:
            cost = _cost(model.get_prices(datetime.now(UTC), options), usage)
        except ValueError:  # The provider's figures contradict each other, so trust no discount.
            return self.dearest(usage.input_tokens, terms).of(usage)
        return math.ceil(cost * surcharge)

    def _surcharge(self, options: Mapping[str, Any]) -> Factor:
        factors = (factor for (option, value), factor in self._surcharges.items() if options.get(option) == value)
        return math.prod(factors)

    def _options(self, terms: PriceTerms) -> dict[str, str]:
        """Return the request's options in the price list's words, which has `priority` for Google's `priority_only`."""
        return {
            key: str(value)
            for variant in self._model.price_variants or ()
            for key, value in variant.when.items()
            if str(value) in terms.options.get(key, "").split("_")
        }


def _look_up(name: str, provider: str, url: str | None) -> ModelInfo | None:
    """Find a model in the price list. The URL is tried first: many providers are reached through OpenAI's client."""
    for provider_id, provider_url in ((None, url or ""), (provider, None)):
        try:
            _, model = get_snapshot().find_provider_model(name, None, provider_id, provider_url)
        except LookupError:
            continue
        # A listing without a token price is billed some other way, or not known.
        price = model.get_prices(datetime.now(UTC))
        return model if price.input_mtok or price.output_mtok or name.endswith(":free") else None
    return None


def _cost(price: ModelPrice, usage: RequestUsage) -> int:
    """Return what `usage` costs. Plain text is added up here, since genai-prices takes a fifth of an SDK's call."""
    units = {name for name, amount in vars(usage).items() if amount} - _PLAIN_USAGE
    tokens, cached = usage.input_tokens, usage.cache_read_tokens
    if units or cached > tokens or not _PLAIN_PRICES.issuperset(name for name, it in vars(price).items() if it):
        return to_picos(price.calc_price(usage)["total_price"])
    cached = 0 if vars(price).get("cache_read_mtok") is None else cached
    amounts = {"input_mtok": tokens - cached, "cache_read_mtok": cached, "output_mtok": usage.output_tokens}
    return sum(to_picos(_rates(price, key, tokens)[-1], per=_MILLION) * it for key, it in amounts.items() if it)


def _tier_starts(model: ModelInfo) -> list[int]:
    """List the sizes of input past which any of a model's rates changes."""
    listed = [model.prices] if isinstance(model.prices, ModelPrice) else [it.prices for it in model.prices]
    prices = [*listed, *(it.prices for it in model.price_variants or ())]
    tiered = (it for price in prices for it in vars(price).values() if isinstance(it, TieredPrices))
    return sorted({tier.start for it in tiered for tier in it.tiers})


def _rates(price: ModelPrice, key: str, input_tokens: int) -> list[Decimal]:
    """List a rate at each tier up to that of a request of this size."""
    rate: Decimal | TieredPrices | None = vars(price).get(key)
    if isinstance(rate, TieredPrices):
        return [rate.base, *(tier.price for tier in rate.tiers if input_tokens > tier.start)]
    return [rate or Decimal(0)]
