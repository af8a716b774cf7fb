"""/v1/chat/completions."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import RequestError, check_range
from tokenmill.outputs import CompletionOutput, Logprob, RequestOutput
from tokenmill.protocols.fields import Body, Generation, GenerationBody, Json
from tokenmill.protocols.writer import Writer
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat

MAX_TOP_LOGPROBS = 20


class TemplateFields(Body):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[Json] | None = None
    chat_template_kwargs: Json = {}  # noqa: RUF012 (pydantic copies it)

    def chat(self, messages: list[Json]) -> Chat:
        return Chat(
            messages,
            self.add_generation_prompt,
            self.continue_final_message,
            self.documents,
            self.chat_template_kwargs,
        )


class ChatBody(GenerationBody, TemplateFields):
    messages: list[Json]
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        if self.echo:
            raise RequestError("echo is not supported in chat; use /v1/completions", "echo")
        check_range("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        prompt = Prompt(self.chat(self.messages), self.add_special_tokens, self.cache_salt)
        return self._generation([prompt], {"max_tokens": None, **defaults}, logprobs=logprobs)


class ChatWriter(Writer[ChatBody]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_fields(self, output: RequestOutput) -> Json:
        return self.prompt_fields(output)

    def choices(
        self, index: int, output: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Iterator[Json]:
        fields: Json = {}
        if choice.logprobs is not None:
            scored = zip(choice.token_ids, choice.logprobs, strict=True)
            fields["logprobs"] = {"content": [self._scored(*each) for each in scored]}
        if not self.body.stream:
            yield fields | {"message": {"role": "assistant", "content": choice.text}}
            return
        if first:
            yield {"delta": {"role": "assistant", "content": ""}}
        yield fields | {"delta": {"content": choice.text}}

    def _scored(self, token: int, scores: dict[int, Logprob]) -> Json:
        def entry(id: int) -> Json:
            piece = list(self.tokenizer.token_bytes(id))
            return {"token": self.token_name(id), "logprob": scores[id].logprob, "bytes": piece}

        likeliest = sorted(scores, key=lambda id: scores[id].rank)[: self.body.top_logprobs]
        return entry(token) | {"top_logprobs": list(map(entry, likeliest))}
