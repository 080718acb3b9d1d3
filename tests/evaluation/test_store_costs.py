"""The work of the store follows what is asked of it. It is counted in bytes and in files."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import files_in, flip
from test_predictions import batch, write

import jaxckpt
from jaxckpt import PredictionReader, PredictionWriter

needs_proc = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts through /proc")


def io_count(name):
    return int(re.search(rf"{name}: (\d+)", Path("/proc/self/io").read_text())[1])


def bytes_read(action):
    before = io_count("rchar")
    action()
    return io_count("rchar") - before


@needs_proc
def test_a_read_fetches_only_its_columns_and_its_record_batches(run):
    columns = batch(range(4000), 1000) | {"tokens": [np.arange(20)] * 4000}
    write(run, columns)[:1].to_arrow()
    reader = PredictionReader(run, "eval")
    assert bytes_read(lambda: reader["ids"] == 3) < 50_000
    assert bytes_read(lambda: reader["logits"][[5, 6]]) < 3_000_000
    assert bytes_read(lambda: reader["tokens"][2000]) < 150_000
    assert bytes_read(lambda: (reader["tokens"][2001], reader[::2]["logits"].size)) < 1000


def test_damage_to_one_column_leaves_the_others_readable(run):
    write(run, batch(range(1000), 100))
    flip(max(files_in(run), key=os.path.getsize), 200_000)
    reader = PredictionReader(run, "eval")
    assert reader["ids"].tolist() == list(range(1000))
    with pytest.raises(jaxckpt.CorruptError, match="fails its checksum"):
        reader["logits"][0]


@needs_proc
def test_a_late_flush_writes_and_lists_no_more_than_an_early_one(run, monkeypatch):
    listed, costs, listdir = [], [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(n := listdir(path)) or n)
    with PredictionWriter(run, "eval") as writer:
        for row in range(30):
            listed.clear()
            before = io_count("wchar")
            writer.append({"x": [row]})
            writer.flush()
            costs.append((io_count("wchar") - before, len(listed)))
    assert np.all(np.array(costs[-1]) <= 1.1 * np.array(costs[1]))
    assert not list(run.rglob("progress*"))


@needs_proc
def test_a_hundred_readers_hold_few_files_open(run):
    with PredictionWriter(run, "eval") as writer:
        for row in range(8):
            writer.append({"x": [row]})
            writer.flush()
    before = len(os.listdir("/proc/self/fd"))
    readers = [PredictionReader(run, "eval") for _ in range(100)]
    assert all(reader["x"].tolist() == list(range(8)) for reader in readers)
    assert len(os.listdir("/proc/self/fd")) - before <= 64 + 2 * len(readers)
    del readers
    assert len(os.listdir("/proc/self/fd")) <= before
