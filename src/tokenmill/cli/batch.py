"""The display of `tokenmill batch`."""

import asyncio
import logging
from pathlib import Path

from tqdm import tqdm

from tokenmill.batch.ledger import Ledger
from tokenmill.batch.runner import run
from tokenmill.options import Options
from tokenmill.startup.loader import find_model, plan_model

logger = logging.getLogger(__name__)


def run_batch(options: Options, requests: Path, results: Path) -> None:
    ledger = Ledger(options.model, requests, results)
    before = ledger.total - ledger.left()
    if before < ledger.total:
        service = plan_model(options, find_model(options)).open()
        with tqdm(total=ledger.total, initial=before, unit=" requests") as bar:
            at_once = 2 * options.max_num_seqs  # So that the next are ready as the first end.
            asyncio.run(run(service, options.model, ledger, at_once, bar.update))
    counts = f"{ledger.total - ledger.failures} answered and {ledger.failures} with errors"
    logger.info(f"{results}: {counts}, of which {before} were there before")
