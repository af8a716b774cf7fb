"""What the picker reads from the `Generate` and `Embed` calls of vLLM's gRPC engine API."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from xxhash import xxh32_intdigest

from tokenmill.errors import RequestError
from tokenmill.params import MAX_CHOICES
from tokenmill.router.envoy.messages import Message
from tokenmill.router.parsers import BYTES_A_TOKEN, MOST_HASHED_TOKENS, estimated_blocks
from tokenmill.router.picker import RoutingRequest

# The fields that are read, by number. The others are the worker's to judge.
_SCHEMA = {
    "GenerateRequest": {
        2: "TokenizedInput tokenized",
        3: "bytes text",
        4: "SamplingParams sampling_params",
        6: "repeated bytes kv_transfer_params",  # A message. The worker merges all its copies.
        7: "MultimodalInputs mm_inputs",
        8: "repeated bytes kv_transfer_params_json",
    },
    "TokenizedInput": {2: "repeated uint32 input_ids"},
    "SamplingParams": {15: "uint32 n"},
    "MultimodalInputs": {
        2: "TensorData pixel_values",
        3: "TensorEntry model_specific_tensors",  # A map. Read as one entry, all its entries merge.
        5: "repeated PlaceholderRange mm_placeholders",
        6: "repeated bytes mm_hashes",
    },
    "TensorEntry": {2: "TensorData value"},
    "TensorData": {4: "bytes shm", 5: "bytes remote"},
    "PlaceholderRange": {1: "uint32 offset"},
    "GenerateResponse": {1: "Chunk chunk", 2: "Complete complete"},
    "Chunk": {1: "repeated uint32 token_ids", 2: "uint32 prompt_tokens", 4: "uint32 cached_tokens"},
    "Complete": {
        3: "uint32 prompt_tokens",
        4: "uint32 completion_tokens",
        5: "uint32 cached_tokens",
    },
    "EmbedRequest": {2: "TokenizedInput tokenized"},
    "EmbedResponse": {2: "uint32 prompt_tokens"},
}


def _message_classes() -> dict[str, Message]:
    file = descriptor_pb2.FileDescriptorProto(name="vllm_engine.proto")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field = declaration.split()
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            message.field.add(name=field, number=number, label=label, **typed)
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


_CLASSES = _message_classes()


def _parse(name: str, data: bytes) -> Message:
    try:
        return _CLASSES[name].FromString(data)
    except DecodeError:
        raise RequestError(f"the message is not a valid {name}") from None


@dataclass
class Usage:
    """The tokens of one reply so far. Every choice's messages repeat those of the prompt."""

    prompt: int = 0
    cached: int = 0
    streamed: int = 0
    completed: int = 0

    def tokens(self) -> dict[str, int]:
        # In a stream, `complete` counts only the last chunk, or on some servers every chunk.
        return {"in": self.prompt, "cached": self.cached, "out": max(self.streamed, self.completed)}


class Method(NamedTuple):
    """How to read a method's request, and each message of its reply."""

    read_request: Callable[[bytes], RoutingRequest]
    read_response: Callable[[bytes, Usage], None]


def _generate_request(data: bytes) -> RoutingRequest:
    request = _parse("GenerateRequest", data)
    _check_references(request)
    choices = min(max(request.sampling_params.n, 1), MAX_CHOICES)
    if not request.HasField("tokenized"):
        text = request.text[: MOST_HASHED_TOKENS * BYTES_A_TOKEN]
        return RoutingRequest(estimated_blocks(text, "text"), len(text) // BYTES_A_TOKEN, choices)
    ids = _token_ids(request)
    known = _with_media(ids, request.mm_inputs)
    return RoutingRequest(estimated_blocks(known.tobytes(), "ids"), len(ids), choices)


def _generate_response(data: bytes, usage: Usage) -> None:
    response = _parse("GenerateResponse", data)
    chunk, complete = response.chunk, response.complete
    usage.prompt = max(usage.prompt, chunk.prompt_tokens, complete.prompt_tokens)
    usage.cached = max(usage.cached, chunk.cached_tokens, complete.cached_tokens)
    usage.streamed += len(chunk.token_ids)
    usage.completed += complete.completion_tokens


def _embed_request(data: bytes) -> RoutingRequest:
    ids = _token_ids(_parse("EmbedRequest", data))
    return RoutingRequest(estimated_blocks(ids.tobytes(), "ids"), len(ids))


def _embed_response(data: bytes, usage: Usage) -> None:
    usage.prompt = _parse("EmbedResponse", data).prompt_tokens


METHODS = {
    "/vllm.grpc.engine.VllmEngine/Generate": Method(_generate_request, _generate_response),
    "/vllm.grpc.engine.VllmEngine/Embed": Method(_embed_request, _embed_response),
}


def _check_references(request: Message) -> None:
    """A client may not name a host for the worker to connect to, or a file for it to open."""
    for name in "kv_transfer_params", "kv_transfer_params_json":
        if any(getattr(request, name)):
            why = f"{name} is not supported; send the whole request to one server"
            raise RequestError(why, name)
    media = request.mm_inputs
    if media.pixel_values.ListFields() or media.model_specific_tensors.value.ListFields():
        raise RequestError(
            "the tensors of mm_inputs must be inline, not shm or remote", "mm_inputs"
        )


def _token_ids(request: Message) -> "array[int]":
    return array("I", request.tokenized.input_ids[:MOST_HASHED_TOKENS])


def _with_media(ids: "array[int]", media: Message) -> "array[int]":
    """All images have the same placeholder, so each one's hash takes the place of its first token.

    The ids end at an image that has no hash.
    """
    ids = ids[:]
    for place, hash in islice(zip_longest(media.mm_placeholders, media.mm_hashes), len(ids)):
        if place is not None and place.offset < len(ids):
            if hash:
                ids[place.offset] = xxh32_intdigest(hash)
            else:
                del ids[place.offset :]
    return ids
