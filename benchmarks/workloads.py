"""The models and inputs that are measured."""

import argparse
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from planish.cli.timing import Arrays

MINILM = "Xenova/all-MiniLM-L6-v2"


def add_models_option(parser: argparse.ArgumentParser) -> None:
    default = Path(__file__).resolve().parents[1] / "build" / "models"
    parser.add_argument("--models", type=Path, default=default, help="the folder that keeps the exported models")


def model_path(name: str, folder: Path) -> Path:
    """MiniLM is a published file. The others are exported from PyTorch on first use."""
    if name == "minilm":
        return Path(hf_hub_download(MINILM, "onnx/model.onnx"))
    path = folder / f"{name}.onnx"
    if not path.exists():
        from exports import export

        export(name, path)
    return path


def texts(feeds: int, batch: int, tokens: int) -> list[Arrays]:
    """Prose from Python's own help, cut to equal length. Both text models have this one vocabulary."""
    paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    prose = sorted(filter(re.compile(r"[A-Z].{40,}\.").fullmatch, paragraphs))
    random.Random(0).shuffle(prose)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(tokens)
    rows = tokenizer.encode_batch([" ".join(prose[start : start + 12]) for start in range(feeds * batch)])
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in np.array([row.ids for row in rows], np.int64).reshape(feeds, batch, tokens)
    ]


def pictures(*sizes: tuple[int, int, int]) -> list[Arrays]:
    """Noisy patches of colour, for each (batch, height, width)."""
    generator, feeds = np.random.default_rng(0), []
    for batch, height, width in sizes:
        patches = np.kron(generator.normal(size=(batch, 3, height // 16, width // 16)), np.ones((16, 16)))
        feeds.append({"pixel_values": generator.normal(patches, 0.2).astype(np.float32)})
    return feeds


@dataclass(frozen=True)
class Workload:
    model: str
    description: str
    feeds: Callable[[], list[Arrays]]


WORKLOADS = {
    "minilm-query": Workload("minilm", "MiniLM-L6, 1 x 16 tokens", lambda: texts(20, 1, 16)),
    "minilm-dense": Workload("minilm", "MiniLM-L6, 8 x 128 tokens", lambda: texts(2, 8, 128)),
    "bert-dense": Workload("bert", "BERT-base, 1 x 128 tokens", lambda: texts(3, 1, 128)),
    "resnet50": Workload("resnet50", "ResNet-50, 224 x 224", lambda: pictures(*[(1, 224, 224)] * 4)),
    "vit": Workload("vit", "ViT-base, 224 x 224", lambda: pictures(*[(1, 224, 224)] * 2)),
    "unet": Workload("unet", "U-Net, three sizes", lambda: pictures((1, 256, 256), (1, 384, 640), (2, 192, 320))),
}
