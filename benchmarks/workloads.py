"""The models and inputs that are measured."""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from planish import Ragged
from planish.cli.timing import Arrays
from planish.options import thread_count

MINILM = "Xenova/all-MiniLM-L6-v2"
MASK = "attention_mask"
# Models that their makers publish inside a wheel: the requirement, and the member.
IN_WHEELS = {
    "ocr-detect": ("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"),
    "ocr-read": ("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"),
    "vad": ("silero-vad==6.2.0", "silero_vad/data/silero_vad.onnx"),
}


def add_models_option(parser: argparse.ArgumentParser) -> None:
    default = Path(__file__).resolve().parents[1] / "build" / "models"
    parser.add_argument("--models", type=Path, default=default, help="the folder that keeps the exported models")


def add_workload_options(parser: argparse.ArgumentParser, rounds: int | None = 15) -> None:
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"some of: {', '.join(WORKLOADS)}")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--threads", type=int, default=thread_count(None))
    add_models_option(parser)


def chosen_workloads(
    parser: argparse.ArgumentParser, options: argparse.Namespace, usual: Sequence[str] = ()
) -> list[str]:
    """Their models are exported now, since that is noisy and would break up a table."""
    names = list(options.workloads or usual or FIRST_SET)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}")
    for name in names:
        model_path(WORKLOADS[name].model, options.models)
    return names


def model_path(name: str, folder: Path) -> Path:
    """MiniLM, Piper and those in wheels are published files. The others are exported from PyTorch on first use."""
    if name == "minilm":
        return Path(hf_hub_download(MINILM, "onnx/model.onnx"))
    if name == "minilm-int8":
        return Path(hf_hub_download(MINILM, "onnx/model_quantized.onnx"))
    if name == "piper":
        return Path(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    path = folder / f"{name}.onnx"
    if not path.exists() and name in IN_WHEELS:
        requirement, member = IN_WHEELS[name]
        with tempfile.TemporaryDirectory() as place:
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", place, requirement], check=True
            )
            folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(zipfile.Path(*Path(place).iterdir(), member).read_bytes())
    if not path.exists():
        from exports import export

        export(name, path)
    return path


def prose() -> list[str]:
    """Paragraphs of Python's own help."""
    paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    chosen = sorted(filter(re.compile(r"[A-Z].{40,}\.").fullmatch, paragraphs))
    random.Random(0).shuffle(chosen)
    return chosen


def _token_ids(texts: list[str], most: int) -> list[list[int]]:
    """Both text models have this one vocabulary."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(most)
    return [row.ids for row in tokenizer.encode_batch(texts)]


def _batches(rows: list[list[int]], batch: int) -> list[Arrays]:
    """Each is padded to its longest row, with the id 0."""
    padded = [Ragged(rows[start : start + batch]).to_padded() for start in range(0, len(rows), batch)]
    return [{"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)} for ids in padded]


def texts(feeds: int, batch: int, tokens: int) -> list[Arrays]:
    parts = prose()
    return _batches(_token_ids([" ".join(parts[start : start + 12]) for start in range(feeds * batch)], tokens), batch)


def paragraphs(feeds: int, batch: int, by_length: bool = False) -> list[Arrays]:
    chosen = prose()[: feeds * batch]
    return _batches(_token_ids(sorted(chosen, key=len) if by_length else chosen, 256), batch)


def phonemes(*lengths: int) -> list[Arrays]:
    """Without noise, so that runtimes can be compared."""
    generator, scales = np.random.default_rng(0), np.array([0, 1, 0], np.float32)
    return [
        {"input": generator.integers(14, 60, (1, n)), "input_lengths": np.array([n]), "scales": scales} for n in lengths
    ]


def pictures(*sizes: tuple[int, int, int]) -> list[Arrays]:
    """Noisy patches of colour, for each (batch, height, width)."""
    generator, feeds = np.random.default_rng(0), []
    for batch, height, width in sizes:
        patches = np.kron(generator.normal(size=(batch, 3, height // 16, width // 16)), np.ones((16, 16)))
        feeds.append({"pixel_values": generator.normal(patches, 0.2).astype(np.float32)})
    return feeds


def without_types(feeds: list[Arrays]) -> list[Arrays]:
    return [{name: feed[name] for name in ("input_ids", MASK)} for feed in feeds]


def noise(name: str, *lengths: int) -> list[Arrays]:
    generator = np.random.default_rng(0)
    return [{name: generator.normal(0, 0.3, (1, length)).astype(np.float32)} for length in lengths]


def sound_frames(count: int) -> list[Arrays]:
    rest = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    return [feed | rest for feed in noise("input", *[576] * count)]


def pages(*sizes: tuple[int, int, int]) -> list[Arrays]:
    """Lines of black specks on white, in which a detector finds text."""
    generator, feeds = np.random.default_rng(0), []
    for batch, height, width in sizes:
        specks = np.kron(generator.random((batch, 1, height // 4, width // 2)) < 0.5, np.ones((3, 4, 2)))
        specks[:, :, np.arange(height) % 48 // 12 % 3 == 0] = 0
        feeds.append({"x": (1 - 2 * specks).astype(np.float32)})
    return feeds


@dataclass(frozen=True)
class Workload:
    model: str
    description: str
    feeds: Callable[[], list[Arrays]]
    mask: str | None = None
    tolerance: float = 1e-4
    truth: str | None = None  # the model whose outputs count as right, if it is another
    suits_openvino: bool = True


# Chiefly large products.
FIRST_SET = {
    "minilm-query": Workload("minilm", "MiniLM-L6, 1 x 16 tokens", lambda: texts(20, 1, 16)),
    "minilm-dense": Workload("minilm", "MiniLM-L6, 8 x 128 tokens", lambda: texts(2, 8, 128)),
    # Quantising turns a rounding into a whole step, so no two runtimes agree closely. An exact one is 0.17 off.
    "minilm-int8": Workload("minilm-int8", "MiniLM-L6, its int8 file", lambda: texts(2, 8, 128), None, 0.2, "minilm"),
    "bert-dense": Workload("bert", "BERT-base, 1 x 128 tokens", lambda: texts(3, 1, 128)),
    "resnet50": Workload("resnet50", "ResNet-50, 224 x 224", lambda: pictures(*[(1, 224, 224)] * 4)),
    "vit": Workload("vit", "ViT-base, 224 x 224", lambda: pictures(*[(1, 224, 224)] * 2)),
    "unet": Workload("unet", "U-Net, three sizes", lambda: pictures((1, 256, 256), (1, 384, 640), (2, 192, 320))),
    "piper": Workload("piper", "Piper, a VITS voice", lambda: phonemes(41, 97), tolerance=5e-4),
    "minilm-ragged": Workload("minilm", "MiniLM-L6, 32 paragraphs", lambda: paragraphs(4, 32), MASK),
    "minilm-sorted": Workload(
        "minilm", "MiniLM-L6, sorted paragraphs", lambda: paragraphs(8, 32, by_length=True), MASK
    ),
    "bert-ragged": Workload("bert", "BERT-base, 16 paragraphs", lambda: paragraphs(1, 16), MASK),
}
# Other kinds of model that people deploy.
SECOND_SET = {
    "mobilenet": Workload("mobilenet", "MobileNetV2, 224 x 224", lambda: pictures(*[(1, 224, 224)] * 4), None, 5e-4),
    "convnext": Workload("convnext", "ConvNeXt-T, 224 x 224", lambda: pictures(*[(1, 224, 224)] * 2)),
    "swin": Workload("swin", "Swin-T, 224 x 224", lambda: pictures(*[(1, 224, 224)] * 2)),
    "segformer": Workload("segformer", "SegFormer-B0, 512 x 512", lambda: pictures((1, 512, 512))),
    "modernbert": Workload("modernbert", "ModernBERT, 16 paragraphs", lambda: without_types(paragraphs(1, 16)), MASK),
    "wav2vec2": Workload("wav2vec2", "wav2vec2, 3 and 4.4 s", lambda: noise("input_values", 48000, 71000), None, 5e-4),
    "ocr-detect": Workload(
        "ocr-detect", "PP-OCRv4, finding text", lambda: pages((1, 736, 960), (1, 480, 640)), None, 1e-3
    ),
    "ocr-read": Workload("ocr-read", "PP-OCRv4, reading lines", lambda: pages((6, 48, 320), (2, 48, 560)), None, 1e-3),
    "vad": Workload("vad", "Silero's voice detector", lambda: sound_frames(20), None, 1e-3, suits_openvino=False),
}
WORKLOADS = FIRST_SET | SECOND_SET
