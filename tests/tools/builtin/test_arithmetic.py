import sys
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkrein.errors import ToolError
from checkrein.tools.builtin import calculator


def compute(expression):
    return calculator.invoke({"expression": expression})


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("1 / 3 * 3", "1"),
        ("2^100", str(2**100)),
        ("12345678901234567890.12 * 100", "1234567890123456789012"),
        ("（１２＋３）×２÷4＝", "7.5"),
        ("$1,234.50 * 2", "2469"),
        ("15% of 200", "30"),
        ("200 * (1 + 10%)", "220"),
        ("(1 + 5%) ** 2", "1.1025"),
        ("17 % 5", "2"),
        ("17 % -5", "-3"),
        ("3² + √16", "13"),
        ("round(2.675, 2)", "2.68"),
        ("round(-2.5)", "-3"),
        ("max(100,200) + sum([1, 2]) + math.factorial(3)", "209"),
        ("1e-20", "0.00000000000000000001"),
        ("1 ** 10**100", "1"),
    ],
)
def test_the_result_is_exact(expression, result):
    assert compute(expression) == {"result": result}


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("2 / 3", "0.666666666666667"),
        ("sqrt(2) ** 2", "2"),
        ("sin(pi)", "0"),
        ("log(8, 2)", "3"),
        ("1.0001 ** 100000", "22015.4560485522"),
        ("10**16 / 3", "3333333333333333.33"),
    ],
)
def test_a_rounded_result_says_so(expression, result):
    assert compute(expression) == {"result": result, "rounded": True}


@pytest.mark.parametrize(
    "expression",
    ["9**9**9", "1e999999999", "factorial(10**9)", "round(1, 10**9)", "1+" * 999 + "1", "1" * 3000],
    ids=lambda text: text[:16],
)
def test_costly_expressions_are_refused(expression):
    with pytest.raises(ToolError) as caught:
        compute(expression)
    assert caught.value.code == "too_large"


def test_the_depth_is_limited_in_a_process_with_a_high_recursion_limit():
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)  # as IPython's completer does
    try:
        with pytest.raises(ToolError, match="nested too deeply"):
            compute("1+" * 999 + "1")
    finally:
        sys.setrecursionlimit(usual)


@pytest.mark.parametrize(
    "expression",
    ["", "1/0", "0**-1", "sqrt(-1)", "ln(0)", "x + 1", "3 kg", "'a' * 3", "1,5 + 2", "200 + 10%"],
)
def test_what_is_not_arithmetic_is_refused(expression):
    with pytest.raises(ToolError) as caught:
        compute(expression)
    assert caught.value.code == "invalid_arguments"


AMOUNTS = st.decimals(-(10**6), 10**6, places=2)


@settings(derandomize=True, deadline=None)
@given(AMOUNTS, AMOUNTS, AMOUNTS)
def test_sums_of_money_agree_with_decimal(a, b, c):
    assert Decimal(compute(f"{a} * {b} - {c}")["result"]) == a * b - c


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"0129.+-*/^%(),e ", "sqrt(", "round(", "log(", "tan("])))
def test_any_input_gives_a_number_or_a_tool_error(pieces):
    try:
        assert Decimal(compute("".join(pieces))["result"]).is_finite()
    except ToolError as error:
        assert error.code in ("invalid_arguments", "too_large")
