"""How each coding agent is pointed at a server, by its arguments and environment alone."""

import json
from collections.abc import Callable
from typing import NamedTuple

KEY_VARIABLE = "TOKENMILL_API_KEY"  # Any user can read a command line, so the key goes here.


class Endpoint(NamedTuple):
    """The server and model that an agent is to use."""

    url: str  # The server's root.
    key: str
    model: str
    context: int

    @property
    def reply_tokens(self) -> int:
        """The limit on one reply. Agents keep this much of the context free."""
        return min(self.context // 8, 32_000)

    @property
    def result_tokens(self) -> int:
        """The limit on one tool's result. The agents' own suit far longer contexts."""
        return min(self.context // 8, 10_000)


class Invocation(NamedTuple):
    """What goes before the user's own arguments, and over their environment."""

    arguments: list[str]
    environment: dict[str, str]


class Agent(NamedTuple):
    """A coding agent that `launch` can run."""

    title: str
    package: str  # On npm.
    min_context: int  # Holds its opening prompt, the room that it keeps free, and some work.
    invocation: Callable[[Endpoint], Invocation]


def _claude(target: Endpoint) -> Invocation:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY"))
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers], target.model),
        **dict.fromkeys(["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", *clouds], ""),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
        "CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS": str(target.result_tokens),
        "ENABLE_TOOL_SEARCH": "true",  # Rare tools are loaded late, which shortens the prompt.
    }
    # The user's settings files outrank the environment, and --settings outranks them. The
    # environment is for a user whose own --settings takes the place of these.
    settings = {"env": variables, "apiKeyHelper": f"printenv {KEY_VARIABLE}"}
    return Invocation(
        ["--settings", json.dumps(settings)], variables | {"ANTHROPIC_AUTH_TOKEN": target.key}
    )


def _codex(target: Endpoint) -> Invocation:
    settings = {
        "model": target.model,
        "model_provider": "tokenmill",
        "model_providers.tokenmill.name": "tokenmill",
        "model_providers.tokenmill.base_url": f"{target.url}/v1",
        "model_providers.tokenmill.wire_api": "responses",
        "model_providers.tokenmill.env_key": KEY_VARIABLE,
        "model_providers.tokenmill.http_headers.x-tokenmill-reserved-tokens": str(
            target.reply_tokens
        ),
        "model_context_window": target.context,
        "model_auto_compact_token_limit": (
            target.context - target.reply_tokens - target.result_tokens
        ),
        "tool_output_token_limit": target.result_tokens,
    }
    # These values are the same in JSON and in TOML.
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return Invocation([f"--config={pair}" for pair in pairs], {})


def _opencode(target: Endpoint) -> Invocation:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key},
        "models": {
            target.model: {"limit": {"context": target.context, "output": target.reply_tokens}}
        },
    }
    config = {
        "provider": {"tokenmill": provider},
        "enabled_providers": ["tokenmill"],
        **dict.fromkeys(["model", "small_model"], f"tokenmill/{target.model}"),
        "tool_output": {"max_bytes": 4 * target.result_tokens},
    }
    return Invocation([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 40_960, _claude),
    "codex": Agent("Codex", "@openai/codex", 24_576, _codex),
    "opencode": Agent("OpenCode", "opencode-ai", 16_384, _opencode),
}
