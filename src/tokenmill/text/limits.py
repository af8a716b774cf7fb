"""Bounds on the work of turning a request's text into tokens, and a way to stop that work."""

import contextvars
import threading

from tokenmill.errors import RequestError

# A tokenizer takes 100 to 400 bytes for each character, so a text is measured before it is read.
MIN_CHARACTERS = 2_000_000
CHARACTERS_A_TOKEN = 16  # Of the context. Ordinary text has about 4.
MIN_COUNTED_TOKENS = 250_000  # In a text that is only counted, and so may exceed the context.
MAX_CHAT_VALUES = 200_000
MAX_MESSAGES = 20_000
MAX_QUOTED_CONTROLS = 20_000  # Control tokens' texts in one chat. Each is shielded.
MAX_REQUEST_TOKENS = 2_000_000  # Of all the prompts or inputs in one client's request.

# Whoever runs a request's work on a thread puts an event here, and sets it to stop that work.
abandoned = contextvars.ContextVar[threading.Event | None]("abandoned", default=None)
tenant = contextvars.ContextVar("tenant", default="")  # And the key that the work is for.


class Abandoned(BaseException):
    """Nobody waits for this work any more. It passes through handlers of ordinary errors."""


def stop_if_abandoned() -> None:
    if (event := abandoned.get()) and event.is_set():
        raise Abandoned


def check_request(tokens: int, field: str) -> None:
    if tokens > MAX_REQUEST_TOKENS:
        message = f"a request may have {MAX_REQUEST_TOKENS:,} tokens in all; send it in parts"
        raise RequestError(message, field)


def check_counted(tokens: int, context: int, field: str) -> None:
    if tokens > (most := most_counted_tokens(context)):
        message = f"this route takes {most:,} tokens at once; send {field} in parts"
        raise RequestError(message, field, "context_length_exceeded")


def most_characters(context: int) -> int:
    """In one prompt."""
    return max(MIN_CHARACTERS, CHARACTERS_A_TOKEN * context)


def most_counted_tokens(context: int) -> int:
    """In a text for /tokenize or count_tokens, or from /detokenize."""
    return max(MIN_COUNTED_TOKENS, 2 * context)
