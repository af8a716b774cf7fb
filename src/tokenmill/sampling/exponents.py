"""Numbers with an exponent, such as 1e-07, that lie within a schema's bounds.

llguidance writes a bounded number without one, which would end the model's 1e-07 at its 1.
"""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterable
from decimal import Decimal

_EXPONENTS = range(-300, 301)
_TESTS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


@functools.lru_cache(256)
def scientific(bounds: tuple[tuple[str, float], ...]) -> str | None:
    """A regex of such numbers, with one digit before the point. It matches none out of bounds."""
    if not all(keyword in _TESTS for keyword, _ in bounds):
        return None
    mantissas: dict[range, list[str]] = {}
    for sign, digit in itertools.product(("", "-"), range(1, 10)):
        for fraction, most in (r"(\.0+)?", ""), (r"\.[0-9]+", "." + "9" * 20):
            if exponents := _within(bounds, [f"{sign}{digit}", f"{sign}{digit}{most}"]):
                mantissas.setdefault(exponents, []).append(f"{sign}{digit}{fraction}")
    each = (f"({'|'.join(some)})[eE]({_spelled(kept)})" for kept, some in mantissas.items())
    return "|".join(each) or None


def _within(bounds: Iterable[tuple[str, float]], mantissas: list[str]) -> range:
    """The exponents with which these are in bounds. Each bound cuts off one end of the range."""
    kept = _EXPONENTS
    for (keyword, bound), mantissa in itertools.product(bounds, mantissas):
        if kept:
            fits = functools.partial(_fits, keyword, Decimal(str(bound)), mantissa)
            first = fits(kept[0])
            change = bisect.bisect_left(kept, True, key=lambda e: fits(e) != first)
            kept = kept[:change] if first else kept[change:]
    return kept


def _fits(keyword: str, bound: Decimal, mantissa: str, exponent: int) -> bool:
    return bool(_TESTS[keyword](Decimal(f"{mantissa}e{exponent}"), bound))


def _spelled(exponents: range) -> str:
    """As alternatives of a regex, one for each run of ten."""
    runs = itertools.groupby(exponents, lambda e: ("-" if e < 0 else r"\+?", abs(e) // 10 or ""))
    return "|".join(
        f"{sign}0?{tens}[{''.join(str(abs(e) % 10) for e in run)}]" for (sign, tens), run in runs
    )
