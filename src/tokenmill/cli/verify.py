"""The flags and the display of `tokenmill verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tokenmill.cli import flags
from tokenmill.options import Options

DIFFERS, UNVERIFIABLE = 3, 4  # 1 is a bad file or model, and 2 a bad command line.
_ENGINE = (
    *("revision", "download_dir", "load_format", "device", "backend", "quantization", "dtype"),
    *("kv_cache_dtype", "threads", "memory", "max_model_len", "max_output_tokens", "max_logprobs"),
    *("chat_template", "reasoning_parser", "tool_call_parser", "loop_guard"),
    *("stop_at_tool_response", "allowed_media_hosts"),
)


@flags.takes(engine=flags.engine_flags(*_ENGINE))
def verify(
    model: flags.Model,
    request: Annotated[Path, Argument(help="The body of a chat or completions request.")],
    reply: Annotated[Path, Argument(help="Its reply, whole or as the stream's events.")],
    *,
    lora: Annotated[str | None, Option(metavar="PATH", help="The reply's PEFT adapter.")] = None,
    engine: flags.Values,
) -> None:
    """Confirm that MODEL wrote a saved reply, or name the first token that differs.

    The exit code is 0 if it did, 3 if the reply differs, and 4 if it cannot be verified.
    """
    from tokenmill.verify.files import read_reply, read_request
    from tokenmill.verify.replay import Replayer, check_repeatable
    from tokenmill.verify.verdicts import Difference, Unverifiable

    try:
        body, saved = read_request(request), read_reply(reply)
        check_repeatable(body, saved)
        replayer = Replayer(Options(model, **engine), lora)
        verdict = replayer.verify(body, saved)
    except Unverifiable as error:
        print(f"cannot verify: {error}")
        raise Exit(UNVERIFIABLE) from None
    if isinstance(verdict, Difference):
        print(f"differs: {verdict}")
        if not saved.fingerprints:
            print(
                "The reply has no system_fingerprint, so other weights or flags may be the cause."
            )
        raise Exit(DIFFERS)
    choices = f" in {verdict.choices} choices" * (verdict.choices > 1)
    print(f"verified: {replayer.fingerprint} wrote these {verdict.tokens:,} tokens{choices}")
    print(f"compared: {', '.join(verdict.fields)}")
