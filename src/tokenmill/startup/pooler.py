"""From options to a running embedder or classifier."""

import logging
from dataclasses import replace

from tokenmill.backends.graph import Graph
from tokenmill.backends.nodes import EmbedNode
from tokenmill.engine.local import FairLock, LocalEngine
from tokenmill.engine.pooling import PoolingCore
from tokenmill.errors import SetupError
from tokenmill.frontend.pooling import ClassifierHead, PoolingService
from tokenmill.models import build_pooler, has_no_head
from tokenmill.models.classifier import (
    Classifier,
    read_activation,
    read_labels,
    token_classifier,
)
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.pooling_config import read_pooling_config
from tokenmill.models.projection import TokenScore, load_layers
from tokenmill.options import ONE_RANK, Options, format_size
from tokenmill.sampling.finish import Limits
from tokenmill.startup.best_fit import Footprint
from tokenmill.startup.placement import available_memory
from tokenmill.startup.pooler_placement import ChunkedInputs, WholeInputs
from tokenmill.text.pair_template import PairTemplate
from tokenmill.text.passages import PassageReader
from tokenmill.text.tokenizer import Tokenizer, open_tokenizer
from tokenmill.weights.dummy import random_checkpoint
from tokenmill.weights.source import ModelSource
from tokenmill.weights.tensor import Tensors

logger = logging.getLogger(__name__)

_DECODER_CONTEXT = 8192  # By default, since the KV cache is sized for the context.


class PoolerPlan:
    """Plans an embedder or a classifier from its config. No weights are read until `open`."""

    def __init__(self, options: Options, source: ModelSource) -> None:
        if options.ranks > 1:
            raise SetupError(f"an embedder or a classifier runs on one rank; {ONE_RANK}")
        self.options, self._source, self._config = options, source, Config(source.config())
        model, classifier = build_pooler(self._config)
        self.graph = Graph(replace(model, head=None) if isinstance(model, Decoder) else model)
        is_causal = all(attention.causal for attention in self.graph.attentions)
        decoder = model if isinstance(model, Decoder) and is_causal else None

        usual = min(model.context, _DECODER_CONTEXT) if decoder else model.context
        mode, hidden = "lasttoken" if decoder else "mean", self.graph.nodes[-1].width
        self._pooling = read_pooling_config(source, usual, mode, hidden)
        self.context = options.max_model_len or self._pooling.context
        if self.context > model.context:
            raise SetupError(
                f"--max-model-len is {self.context}, but the model takes {model.context}; lower it"
            )

        self._classifier = classifier = classifier or self._token_classifier(decoder)
        self.task = "classify" if classifier else "embed"
        if classifier:
            stated = None if options.classifier_from_token else self._pooling.activation
            self._activation = read_activation(self._config, classifier.labels, stated)
        self._layers = classifier.layers if classifier else self._pooling.dense
        self.shapes, self._vocabulary = self.graph.tensor_shapes(), model.embedding.outputs
        for layer in self._layers:
            self.shapes |= layer.shapes()

        self.codings = {} if options.load_format == "dummy" else source.codings(self.shapes)
        self._place = (
            ChunkedInputs(options, decoder, self.codings, self.context)
            if decoder
            else WholeInputs(options, self.graph, self.codings, self.context)
        )

    def _token_classifier(self, decoder: Decoder | None) -> Classifier | None:
        """That of a language model that reranks by its next token, if options or files say so."""
        names, ids = self.options.classifier_from_token, self._pooling.score_ids
        if not (names or ids or self.options.convert == "classify"):
            return None
        if not decoder or has_no_head(self._config):
            raise SetupError(
                f"{self.options.model} has no head to classify with; "
                "leave --convert and --classifier-from-token out to embed with it"
            )
        if names or not ids:
            ids = self._token_ids(names or "no,yes")
        return token_classifier(decoder, ids)

    def _token_ids(self, names: str) -> tuple[int, ...]:
        """With the one for yes first."""
        found = list(map(self._source.tokenizer().token_to_id, reversed(names.split(","))))
        if len(found) > 2 or None in found:
            raise SetupError(
                f"{names} is not one or two of the model's tokens; give the one for no and "
                "the one for yes, as in --classifier-from-token 0,1"
            )
        return tuple(id for id in found if id is not None)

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

    def open(self, step_lock: FairLock | None = None) -> PoolingService:
        options, source, classifier = self.options, self._source, self._classifier
        tokenizer, dummy = Tokenizer(source), options.load_format == "dummy"
        reader = PassageReader(
            open_tokenizer(source, bool(step_lock)),
            self._pooling.lower_case,
            self._template(tokenizer),
        )
        tensors, head = self.tensors(), None
        if classifier:
            labels = read_labels(self._config, classifier.labels)
            head = ClassifierHead(classifier.rows, labels, self._activation)
        limits = Limits(self.context, None, self._vocabulary, 0, frozenset())
        core = PoolingCore(*self._place.open(tensors), limits)
        size = format_size(self._place.factory.weight_bytes)
        logger.info(
            f"{options.model}: {size} of {'random ' * dummy}weights, "
            f"to {self.task} inputs of up to {self.context:,} tokens"
        )
        tables = (node for node in self.graph.nodes if isinstance(node, EmbedNode))
        types = next((node.table.outputs for node in tables if node.by == "type"), 1)
        return PoolingService(
            LocalEngine(core, step_lock),
            tokenizer,
            reader,
            self._pooling,
            (self.graph.nodes[-1].width, types),
            load_layers(self._layers, tensors),
            head,
            options.truncate_inputs,
        )

    def _template(self, tokenizer: Tokenizer) -> PairTemplate | None:
        """A reranker's prompt."""
        if not self._classifier or self._classifier.labels > 1:
            return None
        given, variables = self.options.chat_template, self._pooling.template_variables
        template = PairTemplate.find(self._source, tokenizer, given, variables)
        if not template and isinstance(self._layers[-1], TokenScore):
            logger.warning(
                f"{self.options.model} has no template for a query and a document, so clients "
                "must write its prompt around them; give one with --chat-template"
            )
        return template
