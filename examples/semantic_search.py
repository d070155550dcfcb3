"""Rank sentences by their meaning, with a published text encoder compiled by planish.

python examples/semantic_search.py "What should I cook tonight?"
"""

import statistics
import sys
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import planish

REPO = "Xenova/all-MiniLM-L6-v2"
THREADS = 2
QUERY = "How can I make my program run faster?"
SENTENCES = [
    "Simmer the tomatoes with garlic and basil for twenty minutes.",
    "A profiler shows where your code spends its time, so you know what to speed up.",
    "The night train to Vienna leaves from platform nine.",
    "An optimising compiler turns source code into efficient machine instructions.",
    "Interval training helps runners to finish a marathon sooner.",
    "Honeybees tell each other where flowers are by dancing.",
    "The central bank left interest rates unchanged on Thursday.",
]


def tokenize(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
    }


def embeddings(token_vectors, mask):
    """A unit vector for each text: the direction of the mean of its real tokens."""
    sums = (token_vectors * mask[:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def milliseconds(run):
    time.sleep(0.3)  # the other runtime's threads spin for a while after its last run
    times = []
    for _ in range(30):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main(query):
    model = hf_hub_download(REPO, "onnx/model.onnx")
    feed = tokenize([query, *SENTENCES])

    start = time.perf_counter()
    engine = planish.compile(model, samples=[feed], ragged="attention_mask", threads=THREADS)
    print(f"Compiled {REPO} into {len(engine.steps)} steps in {time.perf_counter() - start:.1f} s.")

    token_vectors = engine.run(feed)["last_hidden_state"]
    asked, *candidates = embeddings(token_vectors, feed["attention_mask"])
    print(f"\n{query}")
    for similarity, sentence in sorted(zip(np.dot(candidates, asked), SENTENCES), reverse=True):
        print(f"  {similarity:5.2f}  {sentence}")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    [expected] = session.run(["last_hidden_state"], feed)
    expected *= feed["attention_mask"][:, :, None]  # planish computes nothing for padding, and gives zeros there
    error = np.linalg.norm(token_vectors - expected) / np.linalg.norm(expected)

    texts, tokens = feed["input_ids"].shape
    print(f"\n{texts} texts padded to {tokens} tokens, on {THREADS} threads")
    print(f"  planish      {milliseconds(lambda: engine.run(feed)):6.1f} ms   relative error {error:.1e}")
    print(f"  onnxruntime  {milliseconds(lambda: session.run(None, feed)):6.1f} ms")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or QUERY)
