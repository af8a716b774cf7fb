"""The two kinds of mistake that a user can make. Each message names the cause."""

import reprlib
from numbers import Integral, Real


class SetupError(ValueError):
    """The model, the options or the machine do not allow a start."""


class RequestError(ValueError):
    """One request cannot be served. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class PromptTooLong(RequestError):
    """A prompt does not fit the context."""

    def __init__(self, field: str, tokens: int, context: int, *, at_least: bool = False) -> None:
        super().__init__(
            f"this model's maximum context length is {context} tokens, prompt and output together, "
            f"but the prompt has {'at least ' * at_least}{tokens} tokens; shorten it",
            field,
            "context_length_exceeded",
        )
        self.tokens, self.context = tokens, context


def range_problem(name: str, value: object, low: float, high: float) -> str | None:
    """Says why `value` is not a number within the bounds: a whole one, if `low` is an int."""
    whole = isinstance(low, int)
    kinds = (int, Integral) if whole else (float, int, Real)  # The abstract ones are slow to ask.
    number = isinstance(value, kinds) and not isinstance(value, bool)
    if number and low <= value <= high:  # type: ignore[operator]
        return None
    kind = "an integer" if whole else "a number"
    return f"{name} must be {kind} from {low} to {high}, not {reprlib.repr(value)}"


def check_range(name: str, value: object, low: float, high: float) -> None:
    if problem := range_problem(name, value, low, high):
        raise RequestError(problem, name)
