"""The block tables and tasks that a step leaves on the device, read as a kernel reads them."""

import copy
import random

import pytest
import torch

from tokenmill.backends.cache_groups import CacheLayout
from tokenmill.backends.interface import BLOCK_SIZE, Batch, Span
from tokenmill.backends.layers import Attention
from tokenmill.backends.torch import block_tables, tasks
from tokenmill.backends.torch.step import StepWriter
from tokenmill.host import ceil_div

FULL, WINDOWED = Attention(8, 2, 16, None), Attention(8, 2, 16, None, window=40)
GROUPS = CacheLayout({0: FULL.cache, 1: WINDOWED.cache}, {}).groups
BLOCKS = 30  # So few that different tables often end alike.


def new_writer():
    return StepWriter([FULL, WINDOWED], GROUPS, 1, torch.device("cpu"))


def span_of(position, length, blocks):
    return Span(position, length, blocks, [dict(enumerate(blocks))])


def write(writer, spans, blocks=BLOCKS):
    rows = sum(span.length for span in spans)
    return writer.write(Batch([0] * rows, spans, []), rows, [blocks] * 2, torch.empty(0))


def tasks_of(step, op):
    """Each task, with the place of its table in `step.numbers`."""
    head = step.work(op).tasks
    count, offset = head[:2].tolist()
    found = head[offset : offset + count * tasks.TASK_FIELDS].view(count, -1).clone()
    found[:, 3] += head.storage_offset() + offset
    return found.tolist()


def check(step, spans):
    owners, positions = step.owners.tolist(), step.positions.tolist()
    for op in FULL, WINDOWED:
        for row, _, _, table, start, end, *_ in tasks_of(step, op):
            read = slice(start // BLOCK_SIZE, ceil_div(end, BLOCK_SIZE))
            on_device = step.numbers[table + read.start : table + read.stop]
            assert on_device.tolist() == spans[owners[row]].blocks[read]
        assert step.work(op).slots.tolist() == [
            spans[owner].blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
            for owner, at in zip(owners, positions, strict=True)
        ]


@pytest.mark.parametrize("copied", [False, True], ids=["edited in place", "from another process"])
@pytest.mark.parametrize("capacity", [64, 1 << 16])
def test_the_device_follows_every_edit(monkeypatch, copied, capacity):
    monkeypatch.setattr(block_tables, "_FIRST_CAPACITY", capacity)
    monkeypatch.setattr(block_tables, "_LEAST_ROOM", 1)
    rng, writer, tables = random.Random(0), new_writer(), [[n] for n in range(6)]
    for _ in range(300):
        for table in tables:
            match rng.randrange(12):
                case 0:  # It forks from another.
                    table[:] = rng.choice(tables)
                case 1:  # A block turns out to be cached already.
                    table[rng.randrange(len(table))] = rng.randrange(BLOCKS)
                case 2:
                    del table[rng.randint(1, len(table)) :]
                case 3 | 4 | 5 | 6:
                    table.append(rng.randrange(BLOCKS))
        spans = [
            span_of(len(table) * BLOCK_SIZE - rng.randint(3, 9), rng.randint(1, 3), table)
            for table in rng.sample(tables, rng.randint(1, len(tables)))
        ]
        check(write(writer, copy.deepcopy(spans) if copied else spans), spans)


def test_only_a_new_block_is_sent():
    tables, sent = block_tables.BlockTables(GROUPS), []
    for position in range(4000 - 2, 4000 + 2):
        span = span_of(position, 1, list(range(position // BLOCK_SIZE + 1)))
        sent.append(len(tables.update({0: [span]}, [999, 999])[1]))
    assert sent == [250, 0, 1, 0]


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (span_of(0, 1, [BLOCKS]), "outside the cache"),
        (span_of(0, 1, [-1]), "outside the cache"),
        (span_of(16, 1, [1]), "lacks a block"),
        (Span(0, 1, [1], [{}]), "lacks a block"),
        (span_of(-1, 1, [1]), "before its sequence"),
    ],
)
def test_a_refused_step_leaves_no_table_unsent(span, cause):
    writer, good = new_writer(), span_of(20, 1, [7, 9])
    check(write(writer, [before := span_of(20, 1, [5, 6])]), [before])
    with pytest.raises(ValueError, match=cause):
        write(writer, [good, span])
    check(write(writer, [good]), [good])


def test_a_kept_table_is_checked_against_a_smaller_cache():
    writer, spans = new_writer(), [span_of(0, 1, [9])]
    write(writer, spans)
    with pytest.raises(ValueError, match="outside the cache"):
        write(writer, spans, blocks=9)


@pytest.mark.parametrize(
    ("streams", "length", "count"), [(1, 1, 16), (1, 5, 16), (1, 40, 3), (128, 1, 128)]
)
def test_short_spans_are_split_unless_they_fill_the_gpu(streams, length, count):
    spans = [span_of(4000, length, [0] * 256)] * streams
    assert len(tasks_of(write(new_writer(), spans), FULL)) == count


def test_splitting_stops_when_the_partials_run_out():
    spans = [span_of(20_000, 16, [0] * 1251)] * 5
    found = tasks_of(write(new_writer(), spans), FULL)
    segments = ceil_div(20_016, tasks.SEGMENT)
    assert {task[6] for task in found} == {-1, 0, 16 * segments, 32 * segments}
    assert sum(end - start for *_, start, end, _, _ in found) == 5 * 20_016
