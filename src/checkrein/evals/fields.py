"""The base class and field types of cases and gates."""

import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from checkrein.errors import suggestion
from checkrein.evals.files import FieldError

T = TypeVar("T")


class Fields(BaseModel):
    """Refuses unknown fields, because a misspelt field would be a check that never runs."""

    model_config = ConfigDict(
        frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given := cls._from_short_form(given), dict):
            return given
        for name in given:
            if name not in cls.model_fields:
                raise FieldError(name, f"there is no such field. {cls._hint(name)}")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        return given

    @classmethod
    def _hint(cls, name: str) -> str:
        return suggestion(name, cls.model_fields)


def _listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple | set | frozenset) else [given]


def _named(given: Any) -> Any:
    if isinstance(given, str):
        return [name.strip() for name in re.split(r"[,;|\n，；、]", given) if name.strip()]
    return _listed(given)


Text = Annotated[str, Field(min_length=1)]
Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]  # a single item needs no list
Names = Annotated[tuple[T, ...], BeforeValidator(_named)]  # also accepts the text `a, b`
