"""The display of `tokenmill batch`."""

import asyncio
import logging
from pathlib import Path

from tqdm import tqdm

from tokenmill.batch.ledger import Ledger
from tokenmill.batch.runner import run
from tokenmill.loader import load
from tokenmill.options import Options

logger = logging.getLogger(__name__)


def run_batch(options: Options, requests: Path, results: Path) -> None:
    ledger = Ledger(options.model, requests, results)
    left, failures = ledger.left(), 0
    if left:
        service = load(options)
        with tqdm(total=ledger.total, initial=ledger.total - left, unit=" requests") as bar:
            at_once = 2 * options.max_num_seqs  # So that the next are ready as the first end.
            failures = asyncio.run(run(service, options.model, ledger, at_once, bar.update))
    logger.info(
        f"{results}: {left - failures} answered, {failures} with errors, "
        f"{ledger.total - left} done before"
    )
