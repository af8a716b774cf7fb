"""Every instruction set gives the committed digests. `make digests` rewrites them."""

import json

from reference_runs import DIGESTS, RUNS, differences


def test_every_instruction_set_gives_the_digests(isa):
    assert differences() == []


def test_each_run_has_a_digest_of_its_own():
    """Two that are equal would mean that an option had no effect."""
    digests = json.loads(DIGESTS.read_text())
    assert digests.keys() == RUNS.keys()
    assert len(set(digests.values())) == len(digests)
