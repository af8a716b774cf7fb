"""OpenAI's /v1/responses/compact: a history, with a summary in place of its replies and results."""

import functools

from tokenmill.errors import RequestError
from tokenmill.protocols.fields import Json
from tokenmill.protocols.items import new_item, read_items
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.protocols.responses_history import KEPT_ROLES


class CompactBody(ResponsesBody):
    """A request for a response whose input ends with a `compaction_trigger`."""

    @functools.cached_property
    def items(self) -> list[Json]:
        return [*read_items(self.input, "input"), new_item("compaction_trigger")]

    def check(self) -> None:
        super().check()
        for name in "stream", "background", "conversation":
            if getattr(self, name):
                raise RequestError(
                    f"{name} is not supported here; send /v1/responses a compaction_trigger", name
                )
        if not (self.input or self.previous_response_id):
            raise RequestError("give input or previous_response_id to compact", "input")


def compacted(items: list[Json], response: Json) -> Json:
    """The reply, from the history and the response that summarised it."""
    if response["status"] == "incomplete":
        raise RequestError(
            f"the summary was cut short after {response['usage']['output_tokens']} tokens, by the "
            "context or a limit on output; compact a shorter history",
            "input",
            "context_length_exceeded",
        )
    if not (summary := [item for item in response["output"] if item["type"] == "compaction"]):
        raise RequestError("the model wrote no summary; try again", code="server_error")
    output = [*filter(None, map(_kept, items)), *summary]
    shared = {name: response[name] for name in ("id", "created_at", "usage")}
    return shared | {"object": "response.compaction", "output": output}


def _kept(item: Json) -> Json | None:
    """What a summary cannot stand for: the client's own messages, tools and settings."""
    match item:
        case {"type": "message", "role": role} if role in KEPT_ROLES:
            return item
        case {"type": "additional_tools" | "configuration_update"}:
            return item
        case {"type": "tool_search_output", "tools": tools}:
            return new_item("additional_tools", role="developer", tools=tools)
    return None
