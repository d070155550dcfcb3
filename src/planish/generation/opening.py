"""`compile` and `load` for generators. Only a build imports PyTorch and transformers."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from planish import compiler
from planish.backends.choosing import find_devices
from planish.cache.digests import NoFingerprint, digest_of_file, installed
from planish.cache.store import Cache
from planish.engine import Engine
from planish.errors import InputError, UnsupportedError
from planish.generation.contexts import Decoder
from planish.generation.folders import folder_of, has_distant_shards
from planish.generation.generator import Generator
from planish.generation.prompts import is_chat
from planish.ir.types import F32
from planish.options import BuildOptions, thread_count
from planish.reuse import built_once
from planish.serialization.engine_file import EngineFile
from planish.system.files import drop_pages, lies_on_disk

_PRECISIONS = "f32", "int8", "int4"
# What transformers may read of a folder.
_SUFFIXES = ".json", ".safetensors", ".bin", ".txt", ".model", ".jinja", ".spm", ".tiktoken"


@compiler.falling_back
def compile(
    model: Any,
    *,
    precision: str = "f32",
    samples: Sequence[Any] | None = None,
    tokenizer: Any = None,
    threads: int | None = None,
    tune: str = "default",
    target: str | Sequence[str] | None = None,
    cache: bool = True,
) -> Generator:
    """Compile a decoder or an encoder-decoder of transformers into a generator.

    model: "hf://owner/repo", a folder, or a module.
    precision: "f32" loses nothing, and keeps weights of 16 bits so. "int8" and "int4" round the weights.
    samples: texts, messages, lists of tokens or an encoder's features, to round for and to measure the loss on.
    tokenizer: that of a module.
    threads, tune, target, cache: as for `planish.compile`.
    """
    if precision not in _PRECISIONS:
        hint = f"The choices are: {', '.join(map(repr, _PRECISIONS))}."
        raise UnsupportedError(f"precision={precision!r} is not supported for generation.", hint)
    given = _listed(samples) if precision != "f32" else []
    options, threads, found = BuildOptions(tune=tune, fallback=False), thread_count(threads), Cache.find(cache)
    devices = find_devices("cpu", target, threads)
    if any(device.kind != "cpu" for device in devices):
        raise UnsupportedError(f"generation runs on CPUs only, so target={target!r} is not supported.")
    if isinstance(model, str | os.PathLike):
        model = folder_of(model)

    def build() -> EngineFile:
        if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
            raise UnsupportedError(f"building a generator needs {missing[0]}.", "pip install torch transformers")
        from planish.generation.building import build_generator

        return build_generator(model, tokenizer, precision, given, devices, options, threads, found)

    def recipe() -> object:
        if not isinstance(model, Path) or tokenizer is not None:
            raise NoFingerprint
        described = [compiler.described(each, options) for each in devices]
        return _identity(model), precision, given, options, described, installed("transformers", "tokenizers")

    with compiler.within_limits():
        file = built_once(found, recipe, build)
    return _generator(compiler.start(file, devices[0], devices[0].target_name, found))


def load(
    path: str | os.PathLike[str], threads: int | None = None, rebuild: bool = False, cache: bool = True
) -> Generator:
    """Open a saved generator, as `planish.load` opens an engine. That needs no PyTorch and no transformers."""
    with compiler.within_limits():
        return _generator(compiler.open_file(EngineFile.open(path), threads, None, rebuild, cache))


def _generator(engine: Engine) -> Generator:
    generator = Generator(Decoder(engine), engine.file.attachments)
    # Checking the cache's entry has brought all of it in, but a text reads only a few rows of an embedding.
    for member in engine.file.members.values():
        drop_pages(member.array())
    return generator


def _listed(samples: Any) -> list[Any]:
    if not isinstance(samples, list | tuple | None):
        raise InputError(f"samples is a list of texts, not a {type(samples).__name__}.")
    return [_plain(sample, f"samples[{number}]") for number, sample in enumerate(samples or ())]


def _plain(sample: Any, name: str) -> Any:
    if isinstance(sample, str) or is_chat(sample):
        return sample
    with suppress(ValueError):
        array = np.asarray(sample)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size):
            return array.tolist()
        if array.ndim == 2 and array.dtype.kind == "f":
            return array.astype(F32)
    raise InputError(f"{name} is no text, no list of messages or of tokens, and no matrix of features.")


def _identity(folder: Path) -> list[tuple[str, str]]:
    if has_distant_shards(folder):
        raise NoFingerprint
    digests = []
    for path in sorted([*folder.glob("*"), *folder.glob("*/*.jinja")]):
        if path.suffix in _SUFFIXES and path.is_file():
            with path.open("rb") as file:
                if not lies_on_disk(file):
                    raise NoFingerprint
                digests.append((str(path.relative_to(folder)), digest_of_file(file)))
    return digests
