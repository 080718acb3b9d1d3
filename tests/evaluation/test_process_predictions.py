"""Predictions from several real `jax.distributed` processes."""

import signal

import numpy as np
import pytest
from cluster import job

import jaxckpt

ROWS = """
    def rows(ids):
        ids = np.asarray(ids)
        return {"ids": ids, "logits": np.stack([ids, -ids], 1).astype("f4")}

    def read(name):
        found = jaxckpt.PredictionReader(args[0], name).read()
        assert np.array_equal(found["logits"], rows(found["ids"])["logits"])
        return sorted(found["ids"].tolist())
"""


def test_the_parts_become_one_table_with_each_id_once(run):
    code = """
    with jaxckpt.PredictionWriter(args[0], "local", expected_rows=9) as writer:
        # The second process pads its last batch with an example of the first.
        writer.append(rows([[0, 2, 4, 6, 8], [1, 3, 5, 7, 0]][me]))
        writer.flush()
        meet("flushed")
        with pytest.raises(jaxckpt.NotFoundError, match="never closed"):
            jaxckpt.PredictionReader(args[0], "local")
        assert writer.rows == 5
    assert read("local") == list(range(9))
    assert len(os.listdir(f"{args[0]}/local.predictions")) == 1

    mesh, batch = cluster.mesh_of(2, 2), rows(range(8))
    for name, spec, ids in [
        ("all on the host", (("x", "y"),), batch["ids"]),
        ("own on the host", ("x", "y"), np.split(batch["ids"], 2)[me].tolist()),
        ("replicated ids", ("x",), cluster.placed(batch["ids"], mesh, ())),
        ("all replicated", (), batch["ids"]),
    ]:
        logits = cluster.placed(batch["logits"], mesh, spec)
        with jaxckpt.PredictionWriter(args[0], name) as writer:
            writer.append({"logits": logits, "ids": ids}, mask=np.arange(8) < 7)
            assert writer.rows == ([4, 3] if spec else [7, 0])[me], name
        assert read(name) == list(range(7)), name
    with jaxckpt.PredictionWriter(args[0], "by class") as writer:
        if me == 0:
            with pytest.raises(jaxckpt.MismatchError, match="by rows alone"):
                writer.append({"logits": cluster.placed(batch["logits"], mesh, (None, "x"))})

    # Only the second process's rows show the type of the sequences.
    ckpt, found = jaxckpt.Checkpoint(args[0]), set()
    for params in (batch["logits"], cluster.placed(batch["logits"], mesh, ("x", "y"))):
        ckpt.state = jaxckpt.State(params=params, step=3)
        with jaxckpt.PredictionWriter(ckpt, "tied") as writer:
            writer.append({"scores": [[0.5] * me]})
        reader = jaxckpt.PredictionReader(args[0], "tied", step=3)
        assert [row.tolist() for row in reader["scores"]] == [[], [0.5]]
        found.add(reader.fingerprint)
    assert len(found) == 1
    with pytest.raises(jaxckpt.CheckpointError, match="one process alone"):
        jaxckpt.PredictionWriter(ckpt, "tied", alone=True)

    if me == 1:
        with jaxckpt.PredictionWriter(args[0], "alone", alone=True) as writer:
            writer.append(rows([3]))
        assert read("alone") == [3]
    """
    job(ROWS + code, run)
    jaxckpt.verify(run)


def test_parts_that_do_not_fit_together_leave_the_earlier_result(run):
    with jaxckpt.PredictionWriter(run, "eval") as writer:
        writer.append({"ids": [7], "logits": np.array([[7, -7]], "f4")})
    code = """
    def refused(batch, match, **options):
        with pytest.raises(jaxckpt.MismatchError, match=match):
            with jaxckpt.PredictionWriter(args[0], "eval", **options) as writer:
                writer.append(batch)
        assert read("eval") == [7]

    refused(rows([0]) | {"logits": np.full((1, 2), me, "f4")}, "same id twice")
    refused(rows([me]) | {"logits": np.zeros((1, 2 + me), "f4")}, "different columns")
    refused(rows([me]), "has 2 rows, and 3 were expected", expected_rows=3)
    with pytest.raises(jaxckpt.CheckpointError, match="alone=True"):
        jaxckpt.PredictionWriter(args[0], f"eval_{me}")
    with warnings.catch_warnings(record=True, action="always") as caught:
        with jaxckpt.PredictionWriter(args[0], "twice") as writer:
            writer.append({"labels": [1, 2]})
    assert ["very same rows" in str(w.message) for w in caught] == [[True], []][me]
    """
    job(ROWS + code, run)


@pytest.mark.slow
def test_nothing_shows_if_one_is_killed_and_each_resumes_its_own_part(run):
    code = """
    with jaxckpt.PredictionWriter(args[0], "eval", resume=True, expected_rows=12) as writer:
        print("resumed", writer.rows)
        for start in range(6 * me + writer.rows, 6 * me + 6, 2):
            writer.append(rows([start, start + 1]))
            if (start, args[1]) == (8, "die"):
                meet("the first is done")
                os.kill(os.getpid(), signal.SIGKILL)
            writer.flush()
        if args[1] == "die":
            meet("the first is done")
    """
    statuses, _ = job(ROWS + code, run, "die", heartbeat=10, must_pass=False)
    assert statuses[0] != 0
    assert statuses[1] == -signal.SIGKILL
    with pytest.raises(jaxckpt.NotFoundError, match="never closed"):
        jaxckpt.PredictionReader(run, "eval")
    assert jaxckpt.PredictionWriter(run, "eval", resume=True).rows == 0
    _, outputs = job(ROWS + code, run, "live")
    assert "resumed 6" in outputs[0]
    assert "resumed 2" in outputs[1]
    assert jaxckpt.PredictionReader(run, "eval")["ids"][:].tolist() == list(range(12))
    assert len(list((run / "eval.predictions").iterdir())) == 1
