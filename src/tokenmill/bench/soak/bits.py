"""What must be the same when a request runs again, however its stream was cut into chunks."""

from collections import defaultdict
from typing import Any

# In any dialect. Ids, times and cache hits may differ, and are left out.
_OUTPUT = {
    *("text", "content", "delta", "reasoning", "thinking", "name", "arguments", "partial_json"),
    *("token_ids", "tokens", "prompt", "finish_reason", "stop_reason"),
    *("logprob", "token_logprobs", "cumulative_logprob"),
    *("embedding", "float", "probs", "relevance_score", "completion_tokens", "output_tokens"),
}


class ReplyBits:
    """The output in a client's replies and events, joined up by each value's path."""

    def __init__(self) -> None:
        self.joined: dict[str, str] = defaultdict(str)

    def add(self, value: Any, path: str = "") -> None:
        if isinstance(value, dict):
            index = f"[{value['index']}]" if "index" in value else ""
            for name, inner in value.items():
                self.add(inner, f"{path}{index}.{name}")
        elif isinstance(value, list):
            for inner in value:
                self.add(inner, path)
        elif value not in (None, "") and (path.rpartition(".")[2] in _OUTPUT or "logprobs" in path):
            self.joined[path] += value if isinstance(value, str) else f"{value!r},"

    def differences(self, other: "ReplyBits") -> list[str]:
        paths = sorted(self.joined.keys() | other.joined.keys())
        return [path for path in paths if self.joined.get(path) != other.joined.get(path)]
