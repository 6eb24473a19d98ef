"""The calculator. It computes with fractions, so that 0.1 + 0.2 is exactly 0.3."""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable
from decimal import Context, Decimal, DecimalException
from fractions import Fraction
from typing import Any

from checkrein.errors import ToolError
from checkrein.tools.declaration.declare import tool

MAX_LENGTH = 2_000
MAX_DIGITS = 1_000
MAX_DEPTH = 500  # of its tree, whatever the recursion limit of the process is
SHOWN_DIGITS = 15  # of a result that is not exact

_LIMIT = 10**MAX_DIGITS
_ROUNDED = Context(prec=50, Emax=MAX_DIGITS, Emin=-MAX_DIGITS)
_CONSTANTS = {"pi": "3.14159265358979323846264338327950288", "e": str(_ROUNDED.exp(1))}
_SIGNS = str.maketrans({"×": "*", "·": "*", "÷": "/", "−": "-", "^": "**", "π": "pi", "√": "sqrt"})
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_HELP = (
    "Use numbers, + - * / // % ** ( ), pi, e and abs, round, floor, ceil, min, max, sum, sqrt, "
    "exp, ln, log10, log(x, base), factorial, sin, cos, tan. No units or variables."
)


@tool(effect="read", outside=False, attempts=1)
def calculator(expression: str) -> dict[str, Any]:
    """Compute an arithmetic expression exactly, such as (19.99 * 3) / 2 or sqrt(2)."""
    if len(expression) > MAX_LENGTH:
        raise ToolError("too_large", f"The expression is over {MAX_LENGTH} characters. Split it.")
    walk = _Walk(_as_python(expression))
    try:
        value = walk.value(ast.parse(walk.source, mode="eval").body)
    except ZeroDivisionError:
        raise ToolError("invalid_arguments", "Division by zero.") from None
    except (RecursionError, MemoryError):
        raise ToolError("too_large", "The expression is nested too deeply. Split it.") from None
    except OverflowError:
        raise ToolError("too_large", f"A number would have over {MAX_DIGITS} digits.") from None
    except (ValueError, DecimalException):
        raise ToolError("invalid_arguments", "The expression has no real value.") from None
    except (SyntaxError, TypeError):
        raise ToolError("invalid_arguments", f"This is not an expression. {_HELP}") from None
    # A fraction ends as a decimal when its denominator is made of twos and fives.
    if walk.exact and pow(10, value.denominator.bit_length(), value.denominator) == 0:
        return {"result": f"{_decimal(value, Context(prec=5 * MAX_DIGITS)):f}"}
    # However large an amount is, its cents are shown.
    digits = min(30, max(SHOWN_DIGITS, len(str(abs(int(value)))) + 2))
    rounded = _decimal(value, Context(prec=digits)).normalize(_ROUNDED)
    return {
        "result": format(rounded, "f" if -9 < rounded.adjusted() < 30 else "e"),
        "rounded": True,
    }


def _as_python(expression: str) -> str:
    """Arithmetic as people write it: ×, ², full-width digits, 1,000 and 15%."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"**(\g<0>)", expression)
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS).lower()
    text = re.sub(r"\bmath\.|[$¥€£]", "", " ".join(text.split())).strip(" =?")
    text = re.sub(r"sqrt([\d.]+)", r"sqrt(\1)", text)
    if not re.search(r"[a-z]\w* ?\(", text):  # in a call, a comma separates arguments
        text = re.sub(
            r"(?<![\d.,])\d{1,3}(,\d{3})+(?![\d,])", lambda m: m[0].replace(",", ""), text
        )
    if re.search(r"(?<![\d.])(?!1 ?[+-])[\d.]+ ?[+-] ?[\d.]+% ?(?:$|\))", text):
        raise ToolError("invalid_arguments", "Say what the percentage is of: 200 * (1 + 10%).")
    text = re.sub(r"([\d.]+)(?: ?%(?= ?(?:$|[*/),]|of))|%(?= ?[+-]))", r"(\1/100)", text)
    text = text.replace(" of ", " * ")
    if not text.isascii() or "#" in text or "\0" in text:
        raise ToolError("invalid_arguments", f"This is not an expression. {_HELP}")
    return text


class _Walk:
    """Evaluates a tree, and notes whether any step had to round."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.exact = True
        self._depth = 0

    def value(self, node: ast.expr) -> Fraction:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise RecursionError
        value = Fraction(self._node(node))
        self._depth -= 1
        if abs(value.numerator) >= _LIMIT or value.denominator >= _LIMIT:
            value = self._rounded(Context.plus, value)
        return value

    def _node(self, node: ast.expr) -> Fraction | int:
        match node:
            case ast.Constant(value=int() as number) if not isinstance(number, bool):
                return number
            case ast.Constant(value=float()):
                literal = Decimal(self.source[node.col_offset : node.end_col_offset])
                if abs(literal.adjusted()) > MAX_DIGITS:
                    raise OverflowError
                return Fraction(literal)
            case ast.Name(id=name) if name in _CONSTANTS:
                self.exact = False
                return Fraction(_CONSTANTS[name])
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                return self.value(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                return self._power(self.value(left), self.value(right))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.value(left), self.value(right))
            case ast.Call(func=ast.Name(id=name), args=[ast.List(elts=args)] | args, keywords=[]):
                return self._call(name, [self.value(arg) for arg in args])
        raise TypeError

    def _call(self, name: str, args: list[Fraction]) -> Fraction | int:
        match name, args:
            case (("min" | "max" | "sum"), [_, *_]):
                return min(args) if name == "min" else max(args) if name == "max" else sum(args)
            case "abs", [x]:
                return abs(x)
            case (("floor" | "ceil"), [x]):
                return math.floor(x) if name == "floor" else math.ceil(x)
            case "round", [x, *places] if len(places) <= 1 and sum(places).denominator == 1:
                # Halves go away from zero, as on an invoice.
                unit = self._power(Fraction(10), Fraction(sum(places)))
                return math.floor(abs(x) * unit + Fraction(1, 2)) / unit * (1 if x > 0 else -1)
            case "pow", [x, y]:
                return self._power(x, y)
            case "factorial", [x] if x.denominator == 1:
                return math.factorial(min(int(x), MAX_DIGITS))  # already far over the limit
            case (("sqrt" | "exp" | "ln" | "log" | "log10"), [x]):
                return self._rounded(getattr(Context, "ln" if name == "log" else name), x)
            case "log", [x, base]:
                return self._rounded(Context.ln, x) / self._rounded(Context.ln, base)
            case (("sin" | "cos" | "tan"), [x]):
                self.exact = False
                return Fraction(f"{getattr(math, name)(x):.15f}")
        raise TypeError

    def _power(self, base: Fraction, exponent: Fraction) -> Fraction:
        bits = max(base.numerator.bit_length(), base.denominator.bit_length())
        if exponent.denominator == 1 and bits * abs(exponent) <= 8 * MAX_DIGITS:
            return base**exponent.numerator
        return self._rounded(Context.power, base, exponent)

    def _rounded(self, function: Callable[..., Decimal], *args: Fraction) -> Fraction:
        context = _ROUNDED.copy()
        context.clear_flags()
        context.clear_traps()
        result = function(context, *(_decimal(arg, context) for arg in args))
        raised = {signal.__name__ for signal, flag in context.flags.items() if flag}
        if raised & {"Overflow", "Underflow"}:
            raise OverflowError
        if not result.is_finite():
            raise ValueError
        self.exact &= "Inexact" not in raised
        return Fraction(result)


def _decimal(value: Fraction, context: Context) -> Decimal:
    return context.divide(value.numerator, value.denominator)
