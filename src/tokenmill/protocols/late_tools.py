"""Tools that a conversation loads on its way: those with `defer_loading`, and those that it adds.

Templates list the tools at the start of the prompt, where one more would spoil the cached prefix.
So a late tool stays out of that list, and its definition is text at the place that loads it.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tokenmill.protocols.fields import Json
from tokenmill.text.tools import Toolbox

_HEADING = "You now have these tools too, and call them like the others:"


class LateTools:
    """Which of a request's functions are late, and the place in its history that loads each."""

    def __init__(self, functions: Iterable[Json], *, hosted_search: bool) -> None:
        """This server runs no hosted search, so the tools that one would find are all listed."""
        self._hosted_search = hosted_search
        self._listed: set[str] = set()
        self._places: dict[str, int] = {}
        self._compacted_at = 0
        self.load(functions, 0)

    def load(self, functions: Iterable[Json], place: int) -> None:
        """The first tools are always listed, since the list also says how to write a call."""
        deferred = {str(one["name"]): one.get("defer_loading") for one in functions}
        if self._listed:
            for name in deferred:
                self._places.setdefault(name, place)
        elif self._hosted_search or all(deferred.values()):
            self._listed = set(deferred)
        else:
            self._listed = {name for name in deferred if not deferred[name]}

    def compact(self, place: int) -> None:
        """A summary replaces the history before this place, so its definitions move here."""
        self._compacted_at = place

    def mark(self, toolbox: Toolbox) -> Toolbox:
        return replace(toolbox, late=frozenset(one.name for one in toolbox.declared) - self._listed)

    def notices(self, toolbox: Toolbox) -> dict[int, str]:
        """The text that defines the late tools of a marked toolbox, by its place."""
        tools = {one.name: one for one in toolbox.declared if toolbox.callable}
        lines = defaultdict[int, list[str]](lambda: [_HEADING])
        for name, place in self._places.items():
            if name in tools and name in toolbox.late:
                definition = json.dumps(tools[name].declaration()["function"], ensure_ascii=False)
                lines[max(place, self._compacted_at)].append(definition)
        return {place: "\n".join(some) for place, some in lines.items()}


def add_notice(messages: list[Json], notice: str) -> None:
    """Adds it to a tool's result if it follows one, and otherwise as the user's message.

    Some templates move a system message to the start, and a user's message ends a turn's reasoning.
    """
    part = {"type": "text", "text": notice}
    if messages and messages[-1]["role"] == "tool":
        messages[-1]["content"] = [*messages[-1]["content"], part]
    else:
        messages.append({"role": "user", "content": [part]})
