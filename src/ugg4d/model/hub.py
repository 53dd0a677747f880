"""Files from a local directory or the Hugging Face hub."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from ugg4d.runtime.errors import UserError, get_first_line

type HubFile = tuple[str, str]
"""A directory or hub repository, and a path within it."""

PINNED_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": "b8fff7315c768468a5333511427288870b2e9635",
}
"""The commits of the frozen models that nano and release need. Other repositories are read at `main`."""

_METADATA_TIMEOUT = 60  # seconds
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def fetch_file(source: str, name: str) -> Path:
    return fetch_files([(source, name)])[0]


def fetch_files(files: Sequence[HubFile]) -> list[Path]:
    """Return the local paths of `files`, and download those that are not cached.

    The files of one repository come from one commit, so they have a common root directory.
    """
    names: dict[str, list[str]] = {}
    for source, name in files:
        names.setdefault(source, []).append(name)
    roots = {source: root for source in names if (root := _find_local_root(source, names[source]))}
    if missing := {source: names[source] for source in names if source not in roots}:
        roots |= _download_files(missing)
    return [roots[source] / name for source, name in files]


def fetch_shards(source: str, subdirectory: str, weights_name: str) -> list[Path]:
    """Return the paths of a transformers or diffusers model's config.json, then `weights_name` or its shards."""
    names = [weights_name]
    if not _find_local_root(source, [f"{subdirectory}/{weights_name}"]):
        index = json.loads(fetch_file(source, f"{subdirectory}/{weights_name}.index.json").read_bytes())
        names = sorted(set(index["weight_map"].values()))
    return fetch_files([(source, f"{subdirectory}/{name}") for name in ("config.json", *names)])


def _find_local_root(source: str, names: Sequence[str]) -> Path | None:
    """Return the directory or cached snapshot of `source` that contains all of `names`."""
    return next((root for root in _list_roots(source, names[0]) if all((root / n).is_file() for n in names)), None)


def _list_roots(source: str, name: str) -> Iterator[Path]:
    """Yield the directories that may contain `name`, in order of preference."""
    if Path(source).is_dir():
        yield Path(source)
    elif revision := PINNED_REVISIONS.get(source):
        # This is the documented cache layout. The client's look-up would add its HTTP library to every start.
        yield Path(constants.HF_HUB_CACHE, "--".join(["models", *source.split("/")]), "snapshots", revision)
    elif Path(constants.HF_HUB_CACHE).is_dir():
        from huggingface_hub import scan_cache_dir, try_to_load_from_cache

        with _explain_download_error(source, name):
            path = try_to_load_from_cache(source, name, constants.HF_HUB_CACHE)
        if isinstance(path, str):
            yield _get_root(path, name)
        # Any program's download moves `main` to the latest commit, whose snapshot may lack the other files.
        for repository in scan_cache_dir(constants.HF_HUB_CACHE).repos:
            if (repository.repo_type, repository.repo_id) == ("model", source):
                revisions = sorted(repository.revisions, key=lambda revision: -revision.last_modified)
                yield from (revision.snapshot_path for revision in revisions)


def _get_root(path: str, name: str) -> Path:
    return Path(path).parents[name.count("/")]


def _download_files(names: dict[str, list[str]]) -> dict[str, Path]:
    """Download each repository's `names` from one commit, and return each repository's snapshot directory."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    files = [(source, name) for source in names for name in names[source]]
    size, revisions = 0, dict(PINNED_REVISIONS)
    for source, name in files:
        if Path(source).is_dir() and not Path(source, name).is_file():
            raise UserError(f"{source} has no {name}")
    for source, name in files:
        with _explain_download_error(source, name):
            url = hf_hub_url(source, name, revision=revisions.get(source))
            metadata = get_hf_file_metadata(url, timeout=_METADATA_TIMEOUT)
        revisions.setdefault(source, metadata.commit_hash or "main")
        size += 0 if _find_local_root(source, [name]) else metadata.size or 0
    cache = Path(constants.HF_HUB_CACHE)
    with _explain_download_error(*files[0]):
        cache.mkdir(parents=True, exist_ok=True)
    description = f"{size / 1e9:.2f} GB of {' and '.join(names)}"
    if (free := shutil.disk_usage(cache).free) < size:
        raise UserError(f"{cache} has {free / 1e9:.2f} GB free, too little for {description}: change HF_HOME")
    print(f"downloading {description} to {cache}", file=sys.stderr)
    roots = {}
    for source, name in files:
        with _explain_download_error(source, name):
            roots[source] = _get_root(hf_hub_download(source, name, revision=revisions[source]), name)
    return roots


@contextmanager
def _explain_download_error(source: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # huggingface_hub also raises its HTTP library's exceptions
        raise UserError(f"could not download {name} of {source}: {describe_download_error(error)}") from error


def describe_download_error(error: BaseException) -> str:
    """Return the cause of a failed download and a remedy. Follows `__cause__`, as the libraries wrap errors."""
    from huggingface_hub import errors

    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if isinstance(error, errors.HFValidationError):
        return "it is neither a directory nor a valid hub repository name"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated: accept its terms on its page, then run `hf auth login`"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "the repository has no such file"
    if status in (401, 403, 404):
        return "there is no such repository, or access is denied: check the name, or run `hf auth login`"
    if status == 429:
        return "too many requests (HTTP 429): wait a few minutes, or run `hf auth login`"
    if status >= 500:
        return f"server error (HTTP {status}): try again later"
    # Xet, the hub's backend for large files, reports OS errors only as text.
    if disk_error := next((text for text in map(os.strerror, _DISK_ERRORS) if text in str(error)), None):
        return f"{constants.HF_HUB_CACHE} is not writable ({disk_error}): change HF_HOME"
    if error.__cause__ is not None:
        return describe_download_error(error.__cause__)
    return f"{get_first_line(error).rstrip('.')}; check the connection to {constants.ENDPOINT}"
