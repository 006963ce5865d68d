"""Lets a `FallbackModel` go on to its next model when the budget has no room for one, whatever its `fallback_on`."""

import copy

from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel


class PassedOver(ModelAPIError):
    """A model of a fallback was not asked, since its hold does not fit or it is rate limited."""


class PassingOver(FallbackModel):
    """The user's chain of models, then that chain without its first model, and so on.

    Each is tried when the one before lets `PassedOver` through. Any other error is for the user's chain to judge.
    """

    def __init__(self, chain: FallbackModel) -> None:
        super().__init__(*(_from(chain, first) for first in range(len(chain.models))), fallback_on=_is_passed_over)

    @property
    def model_name(self) -> str:
        return self.models[0].model_name

    @property
    def model_id(self) -> str:
        return self.models[0].model_id

    @property
    def system(self) -> str:
        return self.models[0].system


def _is_passed_over(error: Exception) -> bool:
    is_a_chain_of_them = isinstance(error, ExceptionGroup) and all(map(_is_passed_over, error.exceptions))
    return is_a_chain_of_them or isinstance(error, PassedOver)


def _from(chain: FallbackModel, first: int) -> Model:
    rest = copy.copy(chain)
    rest.models = chain.models[first:]
    return rest
