"""/v1/completions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from tokenmill.errors import RequestError
from tokenmill.outputs import CompletionOutput, Logprob, RequestOutput
from tokenmill.params import MAX_CHOICES, SamplingParams
from tokenmill.protocols.fields import Generation, GenerationBody, Json
from tokenmill.protocols.writer import ChoicesWriter
from tokenmill.text.fim import Infill
from tokenmill.text.prompt import Prompt
from tokenmill.text.tokenizer import Tokenizer

MAX_SEQUENCES = 4096  # Prompts times `n`.


class CompletionBody(GenerationBody):
    default_max_tokens: ClassVar[int | None] = SamplingParams.max_tokens

    prompt: str | list[Any]
    suffix: str = ""
    logprobs: bool | int | None = None  # True lists no alternatives, as in chat.
    add_special_tokens: bool = True
    tools: Any = None
    reasoning_effort: Any = None

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        for name in "tools", "reasoning_effort":
            if getattr(self, name):
                raise RequestError(f"{name} needs a chat; use /v1/chat/completions", name)
        first = self.prompt[0] if isinstance(self.prompt, list) and self.prompt else None
        contents = self.prompt if isinstance(first, str | list) else [self.prompt]
        choices = min(max(self.n, 1), MAX_CHOICES)  # `n` itself is checked below.
        if len(contents) * choices > MAX_SEQUENCES:
            raise RequestError(f"the prompts times n must be at most {MAX_SEQUENCES}", "prompt")
        if not all(isinstance(content, str | list) for content in contents):
            raise RequestError("prompt must be a string, token ids, or a list of either", "prompt")
        if self.fills_in:
            contents = list(map(self._infill, contents))
        prompts = [Prompt(each, self.add_special_tokens, self.cache_salt) for each in contents]
        logprobs = self.logprobs
        if isinstance(logprobs, bool):
            logprobs = 0 if logprobs else None
        own = {"logprobs": logprobs}
        if self.echo and self.prompt_logprobs is None:
            own["prompt_logprobs"] = logprobs
        return self._generation(prompts, defaults, **own)

    @property
    def fills_in(self) -> bool:
        return bool(self.suffix)

    def _infill(self, prefix: object) -> Infill:
        if not isinstance(prefix, str):
            raise RequestError("suffix needs a prompt of text, not of token ids", "suffix")
        if self.echo:
            raise RequestError("echo cannot be used with suffix; leave it out", "echo")
        return Infill(prefix, self.suffix)


class CompletionWriter(ChoicesWriter[CompletionBody]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, model, tokenizer)
        self._offsets: dict[int, int] = defaultdict(int)
        self._drops_space = set[int]()  # Choices whose text will lack its first token's space.

    def opening_fields(self, output: RequestOutput) -> Json:
        return {}  # Each choice has its own prompt's.

    def choices(
        self, index: int, output: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Iterator[Json]:
        echoed, ids = "", output.prompt_token_ids
        scored: list[tuple[int, dict[int, Logprob] | None]] = []
        if first and output.encoder_prompt_token_ids and self.tokenizer.adds_space_after(ids):
            self._drops_space.add(index)
        if first and self.body.echo:
            echoed = self.tokenizer.whole_text(ids) if output.prompt is None else output.prompt
            scored += zip(ids, output.prompt_logprobs or (), strict=False)
        fields = {"text": echoed + choice.text} | (self.prompt_fields(output) if first else {})
        if choice.logprobs is not None:
            scored += zip(choice.token_ids, choice.logprobs, strict=True)
            fields["logprobs"] = {
                "tokens": [self.token_name(id) for id, _ in scored],
                "token_logprobs": [scores and scores[id].logprob for id, scores in scored],
                "top_logprobs": [
                    scores and {self.token_name(id): score.logprob for id, score in scores.items()}
                    for _, scores in scored
                ],
                "text_offset": [self._offset(index, id, echoed) for id, _ in scored],
            }
        yield fields

    def _offset(self, index: int, id: int, echoed: str) -> int:
        """Where the choice's next token starts in its text, which may not show a control token."""
        start, piece = self._offsets[index], self.tokenizer.token_bytes(id)
        if id not in self.tokenizer.control_ids:
            shown = True
            if index in self._drops_space:
                self._drops_space.remove(index)
                piece = piece.removeprefix(b" ")
        elif start < len(echoed):
            shown = echoed.startswith(piece.decode(), start)
        else:
            shown = self.body.skip_special_tokens is False
        if shown:
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in piece)  # Characters begun.
        return start
