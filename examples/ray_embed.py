"""Embed the column "text" of a Parquet file with Ray Data. Needs the extras `ray` and `hub`, and tokenizers.

python examples/ray_embed.py texts.parquet embeddings/
python examples/ray_embed.py    # on a few texts of its own
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import ray
from huggingface_hub import hf_hub_download
from ray_local import local_ray
from tokenizers import Tokenizer

import planish
from planish.ray import Predictor

REPO = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
TEXTS = [
    "Simmer the tomatoes with garlic and basil for twenty minutes.",
    "A profiler shows where your code spends its time.",
    "The night train to Vienna leaves from platform nine.",
    "Cook the sauce slowly.",
    "Measure a program before you try to make it faster.",
    "Which track does the sleeper to Austria go from?",
]


def load_encoder():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    return planish.compile(hf_hub_download(REPO, "onnx/model.onnx"), ragged="attention_mask"), tokenizer


class Embedder:
    """One for each worker. The texts of a batch run together, and none of them is padded."""

    def __init__(self, engine, tokenizer):
        self.predictor, self.tokenizer = Predictor(engine), tokenizer

    def embed(self, texts):
        """A unit vector for each text: the direction of the mean of its tokens."""
        rows = self.tokenizer.encode_batch(list(texts))
        tokens = {"input_ids": [row.ids for row in rows], "token_type_ids": [row.type_ids for row in rows]}
        sums = np.stack([vectors.sum(axis=0) for vectors in self.predictor(tokens)["last_hidden_state"]])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def __call__(self, batch):
        return {**batch, "embedding": self.embed(text or "" for text in batch["text"])}


def embed_file(source, destination, engine, tokenizer):
    texts = ray.data.read_parquet(source)
    texts.map_batches(Embedder, fn_constructor_args=[engine, tokenizer], batch_size=64).write_parquet(destination)


def show_neighbours(folder):
    rows = pyarrow.dataset.dataset(folder).head(100).to_pylist()
    vectors = np.stack([row["embedding"] for row in rows])
    for row, similarities in zip(rows[:6], vectors @ vectors.T - np.eye(len(rows))):
        print(f"{row['text']}\n  {similarities.max():5.2f}  {rows[similarities.argmax()]['text']}")


def main(source=None, destination=None):
    engine, tokenizer = load_encoder()
    with tempfile.TemporaryDirectory() as folder, local_ray():
        if source is None:
            pq.write_table(pa.table({"text": TEXTS}), source := Path(folder, "texts.parquet"))
        destination = str(Path(destination or Path(folder, "embeddings")).absolute())
        embed_file(str(source), destination, engine, tokenizer)
        show_neighbours(destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
