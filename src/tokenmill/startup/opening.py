"""Opens a planned generator's backends: at its start, and again after an update or a sleep."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenmill.backends.interface import Backend
from tokenmill.engine.core import LoadedModel
from tokenmill.engine.local import FairLock
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation.planner import DraftPlanner
from tokenmill.frontend.service import WeightsIdentity
from tokenmill.kv_cache.events import KVEventLog
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.startup.checkpoints import Checkpoint
from tokenmill.startup.drafting import (
    Target,
    choose_draft_model,
    copy_is_ready,
    draft_tensors,
    open_drafters,
    own_head,
    share_memory,
)
from tokenmill.startup.fingerprints import Fingerprints
from tokenmill.startup.generation_config import TextSettings
from tokenmill.text.calibration import calibration_tokens
from tokenmill.weights.identity import WeightsHash
from tokenmill.weights.tensor import Tensors

if TYPE_CHECKING:
    from tokenmill.startup.loader import GeneratorPlan

PlannerFactory = Callable[[Backend, KVCacheManager, int], DraftPlanner]


class ModelOpener:
    """Opens a plan's model on a checkpoint. The first time settles its drafter and its cache.

    Making one refuses a drafter that cannot be used, and reads no weights.
    """

    def __init__(
        self,
        plan: "GeneratorPlan",
        text: TextSettings,
        step_lock: FairLock | None,
        event_log: KVEventLog | None,
        make_planner: PlannerFactory | None,
    ) -> None:
        self.plan, self.text, self._step_lock = plan, text, step_lock
        self._event_log, self._make_planner = event_log, make_planner
        options, self._tokenizer = plan.options, text.chat_format.tokenizer
        self._target = target = Target(plan.source, plan.graph, plan.place, plan.context)
        self._draft = None if plan.encoder else choose_draft_model(options, target, self._tokenizer)
        self._shared = self._draft and share_memory(options, plan.place, self._draft)
        self.place = plan.place
        self.scheduler: Scheduler | None = None

    def open(self, checkpoint: Checkpoint) -> tuple[LoadedModel, WeightsIdentity]:
        plan, tensors = self.plan, checkpoint.tensors
        options, graph, vocabulary = plan.options, plan.graph, self.text.limits.vocabulary
        files = WeightsHash(tensors)
        media = plan.media.open(tensors) if plan.media else None
        if plan.media:  # The decoder's packed copy must not depend on a GGUF's projector.
            towers = plan.media.shapes.keys() - graph.tensor_shapes().keys()
            tensors = {name: one for name, one in tensors.items() if name not in towers}
        # Text alone cannot calibrate a decoder that attends to a source.
        calibration = [] if plan.encoder else calibration_tokens(self._tokenizer, graph.vocab_size)
        if not self.scheduler:
            self._settle_drafter(tensors, calibration)
        place, draft = self.place, self._draft
        is_auto_copy = draft and not draft.source and options.speculative == "auto"
        if draft and is_auto_copy and self.scheduler:
            draft = draft if draft.place.factory.is_packed(tensors, calibration) else None
        drafting = draft_tensors(options, draft, graph, tensors) if draft else {}

        # A GPU's trial step measures the whole device, so no other model may step meanwhile.
        step_lock = self._step_lock if options.device != "cpu" else None
        with step_lock.take() if step_lock else contextlib.nullcontext():
            settled = self.scheduler.cache.full.size if self.scheduler else None
            backend = place.open(tensors, plan.context, vocabulary, calibration, settled)
            drafters = open_drafters(
                options, draft, backend, place.blocks, drafting, vocabulary, calibration
            )
        budget = place.factory.max_rows - graph.longest_run
        self.scheduler = scheduler = self.scheduler or Scheduler(
            place.cache.manager(place.blocks, self._event_log),
            budget,
            options.max_num_seqs,
            graph.longest_run,
        )
        make_planner = self._make_planner
        if drafters and not make_planner:
            make_planner = functools.partial(DraftPlanner, drafters)
        planner = make_planner(backend, scheduler.cache, budget) if make_planner else None
        sources = plan.encoder.open(tensors, backend, scheduler) if plan.encoder else None

        digest, weights = backend.digest, (checkpoint.config, files.result())
        prints = Fingerprints(options, plan.source, place.factory, plan.processor, *weights)
        # A source would have to be encoded anyway.
        on_disk = None if plan.encoder else prints.block_files(digest)
        model = LoadedModel(backend, planner, media, sources, prints.of_blocks(digest), on_disk)
        return model, WeightsIdentity(digest, prints.of_replies(self.text))

    def _settle_drafter(self, tensors: Tensors, calibration: list[int]) -> None:
        """`auto` takes the model's own head if it fits, or else an int4 copy that is on disk."""
        plan, draft, shared = self.plan, self._draft, self._shared
        if plan.options.speculative == "auto" and not plan.encoder:
            head = own_head(plan.options, self._target)
            if beside := head and share_memory(plan.options, plan.place, head):
                draft, shared = head, beside
            elif not (draft and shared and copy_is_ready(draft, tensors, calibration)):
                draft = shared = None
        self._draft, self.place = draft, shared or plan.place
