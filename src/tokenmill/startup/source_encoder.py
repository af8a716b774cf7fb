"""Loads the encoder of an encoder-decoder."""

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Backend
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sources import SourceRunner
from tokenmill.errors import SetupError
from tokenmill.models.config import Config
from tokenmill.models.encoder_decoder import Features, SourceEncoder
from tokenmill.options import Options
from tokenmill.sampling.finish import SourceLimits
from tokenmill.startup.placement import EncoderPlacement
from tokenmill.weights.tensor import Tensors


class SourceEncoderPlan:
    """Plans an encoder-decoder's encoder from its config. No weights are read until `open`."""

    def __init__(self, options: Options, encoder: SourceEncoder) -> None:
        if options.speculative not in ("auto", "off", "ngram"):
            raise SetupError(
                "an encoder-decoder drafts only by n-grams; use --speculative auto, ngram or off"
            )
        self.graph = graph = Graph(encoder)
        self.features = encoder.input if isinstance(encoder.input, Features) else None
        longest = graph.longest_source
        self.length = longest if self.features else min(options.max_model_len or longest, longest)
        self._place = EncoderPlacement(options, graph, self.length, self.length)
        self.bytes, self.shapes = self._place.bytes, graph.tensor_shapes()

    def limits(self, generation: Config, vocabulary: int) -> SourceLimits:
        start = generation.size("decoder_start_token_id", least=0, most=vocabulary - 1)
        return SourceLimits(self.length, start, self.features.shape if self.features else None)

    def open(self, tensors: Tensors, decoder: Backend, scheduler: Scheduler) -> SourceRunner:
        place, to_rows = self._place, self.features.rows if self.features else None
        encoder = place.factory.open_encoder(tensors, self.length, place.blocks, decoder)
        return SourceRunner(encoder, place.blocks, to_rows, scheduler)
