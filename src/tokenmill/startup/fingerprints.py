"""The digests that tell one running model from another: by its replies, and by its cached KV."""

from pathlib import Path
from typing import Any, NamedTuple

from tokenmill import host
from tokenmill.backends.interface import BackendFactory
from tokenmill.kv_cache.files import BlockFiles
from tokenmill.multimodal import ProcessorSpec
from tokenmill.options import Options
from tokenmill.startup.generation_config import TextSettings
from tokenmill.weights.identity import VERSION, fingerprint
from tokenmill.weights.source import ModelSource

_FINGERPRINTED = (  # The options that can change a reply.
    *("quantization", "dtype", "max_output_tokens", "logprobs_mode"),
    *("reasoning_parser", "tool_call_parser", "loop_guard", "stop_at_tool_response"),
)


class Fingerprints(NamedTuple):
    """All that a running model's two fingerprints are made from."""

    options: Options
    source: ModelSource
    factory: BackendFactory
    processor: ProcessorSpec | None
    config: dict[str, Any]
    files: list[str]  # The hashes of the weights' files.

    def of_replies(self, text: TextSettings) -> str:
        """Of all that turns a request into a reply, but the context, which memory can shrink."""
        chat_format, defaults, limits = text
        template, tokenizer = chat_format.template, chat_format.tokenizer
        return fingerprint(
            arithmetic=[VERSION, self.factory.kernels],
            weights=[
                self._weights(),
                [self.source.tokenizer_digest(), tokenizer.added_ids, tokenizer.named_tokens],
            ],
            options=[
                [getattr(self.options, name) for name in _FINGERPRINTED],
                [self.factory.cache_bits, template and template.source, defaults],
                [limits.vocabulary, sorted(limits.end_tokens)],
                [limits.suppressed, limits.suppressed_first],
                *([repr((limits.rules, limits.source.decoder_start))] if limits.source else []),
            ],
        )

    def of_blocks(self, digest: str | None) -> str:
        """Of just what turns tokens into a block's bytes. Shards change the order of those."""
        options, factory = self.options, self.factory
        ranks = options.tensor_parallel_size, options.pipeline_parallel_size
        return fingerprint(
            arithmetic=[VERSION, factory.kernels],
            weights=self._weights(),
            options=[options.quantization, options.dtype, digest, factory.block_bytes, ranks],
        )

    def block_files(self, digest: str | None) -> BlockFiles | None:
        """The disk cache, if there is to be one."""
        size, given = self.options.disk_cache_bytes(), self.options.disk_cache_dir
        folder = Path(given).expanduser().absolute() if given else host.cache_folder("kv")
        if size == 0 or not folder:
            return None
        return BlockFiles(folder, self.of_blocks(digest), self.factory.block_bytes, size)

    def _weights(self) -> list[Any]:
        return [self.files, self.config, self.processor and self.processor.settings]
