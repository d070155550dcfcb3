"""The files behind the argument MODEL: a model with its external data, or an engine, on disk or on the hub."""

import posixpath
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

from planish.cache.store import Cache
from planish.cli.terminal import is_verbose
from planish.errors import ModelError, PlanishError, log
from planish.frontends import models
from planish.frontends.models import DeclaredShapes
from planish.frontends.sources import Source
from planish.reuse import remembered
from planish.serialization.engine_file import EngineFile

T = TypeVar("T")

# No protobuf message of ONNX begins as a zip does.
_ZIP_MAGIC = b"PK\x03\x04"


def local_path(model: str, cache: bool | None = None) -> Path:
    return _download_model(model, cache) if model.startswith("hf://") else Path(model)


def is_engine(path: Path) -> bool:
    if path.is_fifo():  # looking would use the bytes up
        return False
    try:
        with path.open("rb") as file:
            if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
                return False
            # A damaged zip is left for the loader to describe.
            with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(file) as archive:
                if any(name.endswith("/archive_format") for name in archive.namelist()):
                    return False  # from torch.export
                if any(name.endswith("/data.pkl") for name in archive.namelist()):
                    raise ModelError(f"{str(path)!r} is a PyTorch file.", "Export it with torch.export first.")
            return True
    except OSError as error:
        raise ModelError(f"cannot open {str(path)!r}: {error.strerror}.") from None


def is_pytorch(path: Path) -> bool:
    return path.suffix.lower() == ".pt2"


def declared_shapes(path: Path) -> DeclaredShapes:
    """Read the shapes of the inputs of a model or an engine, without a build."""
    if not is_engine(path):
        return models.declared_shapes(path)
    return {port.name: None if port.dims is None else port.shape for port in EngineFile.open(path).interface().inputs}


def files_behind(model: Path, others: Iterable[Path], cache: bool | None) -> Iterator[Path]:
    """List all that a command reads. The model is opened only if its data is asked for."""
    yield from (model, *others)
    yield from (model.parent / name for name in _external_files(model, cache))


def found_in(model: Path, cache: bool | None, find: Callable[..., T], *details: object) -> T:
    """Look into an ONNX model, unless the cache knows the answer. `cache` is the flag, which is None if not given."""
    found = Cache.find(cache is not False)
    return remembered(found, Source.of(model, found.folder if found else None), find, *details)


def _external_files(path: Path, cache: bool | None) -> list[str]:
    """List a model's files of data, relative to its folder. Those outside it are left for the importer to refuse."""
    if not path.is_file() or is_engine(path) or zipfile.is_zipfile(path):
        return []
    return found_in(path, cache, _locations)


def _locations(source: Source) -> list[str]:
    # Running an engine, from a file or from the cache, must not import onnx.
    from planish.frontends.onnx.messages import external_tensors, location_of
    from planish.frontends.onnx.reading import ModelFile

    names = {posixpath.normpath(location_of(tensor)) for tensor in external_tensors(ModelFile(source).model)}
    return sorted(name for name in names if name.split("/")[0] not in ("", ".", ".."))


def _download_model(address: str, cache: bool | None) -> Path:
    try:
        from huggingface_hub import errors, parse_hf_uri
    except ImportError:
        message = "hf:// models need planish's extra 'hub', which is not installed or too old."
        raise PlanishError(message, "Run: pip install --upgrade huggingface_hub") from None
    forms = "Write hf://owner/repo/path, or hf://owner/repo@revision/path."
    try:
        uri = parse_hf_uri(address)
    except errors.HfUriError as error:
        raise ModelError(f"{address!r} names no file: {error}", forms) from None
    file = PurePosixPath(uri.path_in_repo)
    if not uri.is_repo or not file.name or ".." in file.parts:
        raise ModelError(f"{address!r} names no file of a repository.", forms)
    path = _download(uri.id, uri.type, uri.revision, file)
    # The cache keeps a folder per commit. Asking for that commit puts the data beside its own model.
    commit = path.parents[len(file.parts) - 1].name
    for name in _external_files(path, cache):
        _download(uri.id, uri.type, commit, file.parent / name)
    return path


def _download(repo: str, kind: str, revision: str | None, file: PurePosixPath) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    if not is_verbose():
        log.root.getChild("huggingface_hub").setLevel("ERROR")
    log.info("Fetching %s from %s", file, repo)
    try:
        return Path(huggingface_hub.hf_hub_download(repo, str(file), repo_type=kind, revision=revision))
    except errors.RepositoryNotFoundError as error:
        hint = "Check the name. For a private or gated one, log in with `hf auth login`."
        raise ModelError(f"the hub has no repository {repo!r} that you may read.", hint) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"the repository {repo!r} has no revision {revision!r}.") from error
    except errors.LocalEntryNotFoundError as error:
        message = f"{str(file)!r} of {repo!r} is not in the cache, and the hub is out of reach or refuses it."
        raise ModelError(message, "Check the name and the network, and that HF_HUB_OFFLINE is not set.") from error
    except errors.EntryNotFoundError as error:
        raise ModelError(f"the repository {repo!r} has no file {str(file)!r}.") from error
    except Exception as error:  # the hub's HTTP client, which changes between its releases, has errors of its own
        raise ModelError(f"cannot fetch {str(file)!r} of {repo!r}: {error}") from error
