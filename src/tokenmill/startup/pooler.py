"""From options to a running embedder or classifier."""

import logging

from tokenmill.backends.graph import Graph
from tokenmill.engine.local import FairLock, LocalEngine
from tokenmill.engine.pooling import PoolingCore
from tokenmill.errors import SetupError
from tokenmill.frontend.pooling import ClassifierHead, PoolingService
from tokenmill.models import build_pooler
from tokenmill.models.bert import Bert
from tokenmill.models.classifier import Classifier, read_activation, read_labels
from tokenmill.models.config import Config
from tokenmill.models.pooling_config import read_pooling_config
from tokenmill.options import Options, format_size
from tokenmill.sampling.finish import Limits
from tokenmill.startup.best_fit import Footprint
from tokenmill.startup.placement import EncoderPlacement, available_memory
from tokenmill.text.passages import PassageReader
from tokenmill.text.tokenizer import Tokenizer, open_tokenizer
from tokenmill.weights.dummy import random_checkpoint
from tokenmill.weights.source import Source
from tokenmill.weights.tensor import Tensors

logger = logging.getLogger(__name__)

_MAX_ROWS = 32_768
_DECODER_CONTEXT = 8192  # By default, since an input is one step and holds up all others.


class PoolerPlan:
    """Plans an embedder or a classifier from its config. No weights are read until `open`."""

    def __init__(self, options: Options, source: Source) -> None:
        self.options, self._source, self._config = options, source, Config(source.config())
        model = build_pooler(self._config)
        if isinstance(model, Bert):
            self._head, self._types, most = model.classifier, model.types.outputs, model.context
            self._recipe = read_pooling_config(source, most, "mean")
        else:
            self._head, self._types = (), 1
            most = min(model.context, _MAX_ROWS)
            self._recipe = read_pooling_config(source, min(most, _DECODER_CONTEXT), "lasttoken")
        self.context = options.max_model_len or self._recipe.context
        if self.context > most:
            raise SetupError(
                f"--max-model-len is {self.context}, but the model takes {most}; lower it"
            )
        self.task = "classify" if self._head else "embed"
        self._vocabulary = model.embedding.outputs
        if self._head:
            labels = self._head[-1].outputs
            self._activation = read_activation(self._config, labels, self._recipe.activation)
        step = options.max_num_batched_tokens or (512 if options.device == "cpu" else 8192)
        self.graph = Graph(model)
        self.shapes = self.graph.tensor_shapes()
        for matrix in self._head:
            self.shapes |= matrix.shapes()
        if options.load_format != "dummy":
            source.codings(self.shapes)  # It refuses weights in a form that cannot be read.
        self._place = EncoderPlacement(options, self.graph, max(step, self.context), self.context)

    def footprint(self) -> Footprint:
        weights = self._place.factory.weight_bytes
        return Footprint(weights, self._place.bytes - weights)

    def fit(self) -> None:
        """Refuses it if too little memory is free now."""
        options, self.bytes = self.options, self._place.bytes
        if self.bytes > (free := available_memory(options)):
            raise SetupError(
                f"too little memory: {options.model} needs {format_size(self.bytes)}, but "
                f"{format_size(free)} can be used; free some, or raise --memory"
            )

    def tensors(self) -> Tensors:
        """Downloads the weights and checks their headers. That takes next to no memory."""
        dummy = self.options.load_format == "dummy"
        return random_checkpoint(self.shapes) if dummy else self._source.tensors(self.shapes)

    def open(self, turns: FairLock | None = None) -> PoolingService:
        options, source, place = self.options, self._source, self._place
        reader = PassageReader(open_tokenizer(source, bool(turns)), self._recipe.lower_case)
        tokenizer = Tokenizer(source)
        tensors, head, dummy = self.tensors(), None, options.load_format == "dummy"
        if self._head:
            labels = read_labels(self._config, self._head[-1].outputs)
            head = ClassifierHead(Classifier(self._head, tensors).logits, labels, self._activation)
        limits = Limits(self.context, None, self._vocabulary, 0, frozenset())
        core = PoolingCore(place.open(tensors), place.blocks, options.max_num_seqs, limits)
        size = format_size(place.factory.weight_bytes)
        logger.info(
            f"{options.model}: {size} of {'random ' * dummy}weights, "
            f"to {self.task} inputs of up to {self.context:,} tokens"
        )
        engine, sizes = LocalEngine(core, turns), (self.graph.nodes[-1].width, self._types)
        return PoolingService(
            engine, tokenizer, reader, self._recipe, sizes, head, options.truncate_inputs
        )
