"""Mistral's /v1/fim/completions: a completion's request, and a chat's reply."""

from collections.abc import Iterator

from pydantic import AliasChoices, Field

from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.fields import Json
from tokenmill.protocols.writer import ChoicesWriter


class FimBody(CompletionBody):
    default_max_tokens = None

    prompt: str
    seed: int | None = Field(None, validation_alias=AliasChoices("random_seed", "seed"))

    @property
    def fills_in(self) -> bool:
        return True


class FimWriter(ChoicesWriter[FimBody]):
    id_prefix = "fimcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def choices(
        self, index: int, output: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Iterator[Json]:
        message = ({"role": "assistant"} if first else {}) | {"content": choice.text}
        scores = self.scored(choice, 0 if self.body.logprobs is True else self.body.logprobs or 0)
        yield scores | {"delta" if self.body.stream else "message": message}

    def chunks(self, place: int, output: RequestOutput) -> Iterator[Json]:
        """Mistral's last chunk has the usage, unasked."""
        for chunk in super().chunks(place, output):
            yield chunk | ({"usage": self._usage()} if output.finished else {})
