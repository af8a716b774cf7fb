"""What may be written to the log about a request: its fate, and nothing of its text."""

import re
from urllib.parse import quote

from tokenmill.errors import RequestError

_MOST_CHARACTERS = 300
# From a quote that is no apostrophe to its partner, or to the end if the value was cut short.
_QUOTED = re.compile(r"""(?<!\w)(['"`])(?:\\.|(?!\1).)*\1?""", re.DOTALL)
_NAMES_ONLY = "model_not_found", "forbidden"  # These quote a model's name, a host or an origin.


def cause(error: RequestError) -> str:
    """The error's message, without the parts that can come from a prompt.

    A message quotes a client's values, and puts the words of a template or a library after a colon.
    After a field's name and a colon comes the rule that the field broke.
    """
    text = str(error)
    if error.code not in _NAMES_ONLY:
        field = f"{error.param}: " if text.startswith(f"{error.param}: ") else ""
        text = field + _QUOTED.sub("...", text.removeprefix(field)[:1000]).partition(": ")[0]
    return one_line(text)


def one_line(text: str) -> str:
    """With its line breaks and control characters escaped, so that it can forge no log line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MOST_CHARACTERS])


def target(method: str, path: str) -> str:
    """A request that matched no route. The path has no query, which could hold a key."""
    return f"{quote(method[:20])} {quote(path[:_MOST_CHARACTERS], errors='replace')}"
