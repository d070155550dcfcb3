"""On one small local Ray. test_cluster.py runs this file, and `pytest tests/scale_out/cluster_cases.py` does too.

What workers run is defined inside the tests, so that it is pickled whole.
"""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from snippets import ROOT, run_page
from stand_ins import text_encoder
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import planish
from planish.ray import Predictor
from planish.system import usable_cores

sys.path.insert(0, str(ROOT / "examples"))
import ray_embed
import ray_serve
from ray_local import local_ray

WORDS = ["<s>", "one", "two", "three", "four"]
TEXTS = ["one", "two three four one", "", "four four", "three two one"]
PLUGIN = """
import numpy as np
import planish.plugin as trtp

@trtp.register("my::Pad")
def describe(x: trtp.TensorDesc) -> trtp.TensorDesc:
    y = x.like()
    y.shape_expr[1] += 1
    return y

@trtp.impl("my::Pad")
def compute(x, outputs):
    np.asarray(outputs[0])[...] = np.pad(x, [(0, 0), (0, 1)], "wrap")
"""
PADDER = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]> g (float[n, t] x) => (float[n, u] y) { y = my.Pad(x) }'


@pytest.fixture(autouse=True, scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT / "examples")]), prepend=os.pathsep)
        # Other tests may keep the machine busy, or full.
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")
        patch.setenv("RAY_raylet_start_wait_time_s", "300")
        patch.setenv("RAY_worker_register_timeout_seconds", "300")
        with local_ray(num_cpus=3, object_store_memory=100 << 20):
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            ray.data.DataContext.get_current().use_datasource_v2 = False  # which starts processes for each file read
            yield


@pytest.fixture(scope="module")
def engine():
    return planish.compile(text_encoder(), ragged="attention_mask", tune="off")


@pytest.fixture(scope="module")
def alone():
    """The vectors of one row's tokens, from an engine that knows nothing of raggedness."""
    plain = planish.compile(text_encoder(), tune="off")
    return lambda ids: plain([list(ids)], [[1] * len(ids)], [[0] * len(ids)])[0]


@pytest.fixture(scope="module")
def tokenizer():
    made = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return made


def table_of(count):
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, 1000, rng.integers(1, 6)) for _ in range(count)]
    return pa.table({"id": range(count), "input_ids": ids, "token_type_ids": [row * 0 for row in ids]})


def assert_each_row_once(rows, table, alone):
    assert sorted(row["id"] for row in rows) == table["id"].to_pylist()
    for row in rows:
        expected = alone(table["input_ids"][row["id"]].as_py())
        np.testing.assert_allclose(row["last_hidden_state"], expected, atol=1e-5, strict=True)


def assert_embeds(vector, text, tokenizer, alone):
    total = alone(tokenizer.encode(text).ids).sum(axis=0)
    np.testing.assert_allclose(vector, total / np.linalg.norm(total), atol=1e-5)


def test_a_killed_worker_loses_no_row(engine, alone, tmp_path):
    mark = tmp_path / "killed"

    class Mortal(Predictor):
        def __call__(self, batch):
            results = super().__call__(batch)
            if 30 in batch["id"] and not mark.exists():  # in the middle of a block
                mark.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            facts = {"pid": os.getpid(), "threads": self._columns.engine.threads}
            return results | {name: [fact] * len(batch["id"]) for name, fact in facts.items()}

    table = table_of(60)
    blocks = ray.data.from_arrow([table.slice(start, 20) for start in range(0, 60, 20)])
    pool = ray.data.ActorPoolStrategy(size=1)
    rows = blocks.map_batches(Mortal, fn_constructor_args=[engine], batch_size=3, compute=pool, num_cpus=0.5).take_all()
    assert_each_row_once(rows, table, alone)
    assert next(row["pid"] for row in rows if row["id"] == 30) != int(mark.read_text())
    assert {row["threads"] for row in rows} == {1}


def test_tasks_open_one_engine_for_each_worker(engine, alone, tmp_path):
    log = tmp_path / "opened"

    class Counted(Predictor):
        def _open(self, threads):
            with log.open("a") as file:
                print(os.getpid(), threads, file=file)
            return super()._open(threads)

    engine.save(tmp_path / "encoder.planish")
    table = table_of(24)
    blocks = ray.data.from_arrow([table.slice(0, 0), *(table.slice(start, 2) for start in range(0, 24, 2))])
    rows = blocks.map_batches(Counted(tmp_path / "encoder.planish"), batch_size=2, num_cpus=2).take_all()
    assert_each_row_once(rows, table, alone)
    pids, threads = zip(*(map(int, line.split()) for line in log.read_text().splitlines()))
    assert len(set(pids)) == len(pids) < 12
    assert set(threads) == {min(2, usable_cores())}


def test_a_bad_row_fails_the_job_with_its_cause(engine):
    rows = ray.data.from_arrow(pa.table({"input_ids": [[1], None], "token_type_ids": [[0], [0]]}))
    with pytest.raises(Exception, match="in row 1 of the batch, column 'input_ids' has a null"):
        rows.map_batches(Predictor(engine), batch_size=2).take_all()


def test_the_manuals_page():
    onnx.save(text_encoder(), "model.onnx")
    pq.write_table(table_of(5), "tokens.parquet")
    Path("my_plugins.py").write_text(PLUGIN)
    __import__("my_plugins")
    planish.compile(onnx.parser.parse_model(PADDER), tune="off").save("padder.planish")
    names = run_page("docs/ray.md", {"rows": ray.data.from_arrow(pa.table({"x": [[1.0, 2.0], [3.0]]}))})
    assert [row["y"].tolist() for row in names["padded"].take_all()] == [[1, 2, 1], [3, 3]]


def test_the_example_embeds_a_parquet_file(engine, tokenizer, alone, tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "texts.parquet")
    ray_embed.embed_file(str(tmp_path / "texts.parquet"), str(tmp_path / "out"), engine, tokenizer)
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(TEXTS)
    for row in rows:
        assert_embeds(row["embedding"], row["text"], tokenizer, alone)


def test_the_example_serves_concurrent_requests_in_batches(engine, tokenizer, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ray_serve.start(engine, tokenizer, port)
    bodies = [*(text.encode() for text in TEXTS * 4), b"\xff"]
    with ThreadPoolExecutor(len(bodies)) as clients:
        for _ in range(50):  # on a busy machine, requests may arrive too far apart to share a batch
            *answers, refusal = clients.map(lambda body: ray_serve.ask(body, port), bodies)
            assert "UTF-8" in refusal["error"]
            for answer, text in zip(answers, TEXTS * 4, strict=True):
                assert_embeds(answer["embedding"], text, tokenizer, alone)
            if any(answer["batch_size"] > 1 for answer in answers):
                return
    pytest.fail("no two requests ran together")
