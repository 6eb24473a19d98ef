"""From Python 3.14 on, an annotation without quotes may name what only type checkers import."""

import sys
from functools import partial
from typing import TYPE_CHECKING

import pytest

from checkrein import Agent, CheckreinError, ToolContext, tool
from checkrein.testing import ScriptedModel

if TYPE_CHECKING:
    from collections.abc import Mapping
    from decimal import Decimal
    from shelve import Shelf

    from checkrein import Principal

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated")


def output(declared, **args):
    return Agent(ScriptedModel([]), [declared]).call(declared.name, args, deps=4).output


def test_a_return_type_need_not_be_defined():
    def price(item: str, context: ToolContext) -> Mapping[str, int]:
        """Give an item's price."""
        return {item: context.deps}

    declared = tool(price, effect="read", outside=False)
    assert output(declared, item="tea") == {"tea": 4}
    assert declared.invoke({"item": "tea"}) == {"tea": None}


def test_the_type_of_deps_need_not_be_defined():
    def price(context: ToolContext[Shelf]) -> int:
        """Give the price of tea."""
        return context.deps

    assert output(tool(price, effect="read", outside=False)) == 4


def test_the_types_of_hooks_and_of_bound_parameters_need_not_be_defined():
    def price(item: str, shop: Shelf) -> int:
        """Give an item's price."""
        return shop[item]

    def rule(args: Mapping[str, str]) -> bool:
        return args["item"] == "tea"

    def authorize(principal: Principal, args: Mapping[str, str]) -> bool:
        return True

    bound = partial(price, shop={"tea": 4, "gin": 9})
    declared = tool(bound, effect="read", outside=False, rule=rule, authorize=authorize)
    assert [output(declared, item=item) for item in ("tea", "gin")] == [4, None]


def test_an_argument_whose_type_is_not_defined_is_named_unless_a_schema_stands_for_it():
    def double(amount: Decimal) -> Decimal:
        """Double an amount of money."""
        return 2 * amount

    with pytest.raises(CheckreinError, match=r"type of 'amount'.*cannot be found"):
        tool(double, effect="read", outside=False)
    schema = {"properties": {"amount": {"type": "number"}}}
    assert output(tool(double, effect="read", outside=False, args_schema=schema), amount=2) == 4
