"""Weights from the Hugging Face Hub, kept in its cache so that they also load offline."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from himamba_cli.errors import HimambaError
from himamba_cli.models.header import check_ours

ADDRESS = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^@]+))?(?:@(.+))?", re.ASCII)
PAGE = re.compile(
    r"https://(?:huggingface|hf)\.co/([^/?#]+/[^/?#]+)(?:/(?:tree|blob|resolve)/([^/?#]+)/?([^?#]+)?)?/?(?:[?#].*)?"
)
USUAL_FILE = "model.safetensors"
FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".onnx")


class Address(NamedTuple):
    spec: str
    repository: str
    file: str | None
    revision: str


def parse(spec: str) -> Address | None:
    """`owner/name[:file][@revision]`, unless it is plainly the mistyped path of a file; or the link to one."""
    if page := PAGE.fullmatch(spec):
        return Address(spec, page[1], page[3] and unquote(page[3]), unquote(page[2] or "main"))
    match = ADDRESS.fullmatch(spec)
    if not match or match[1].endswith(FILE_SUFFIXES):
        return None
    return Address(spec, match[1], match[2], match[3] or "main")


@cache
def download(address: Address, *, only_ours: bool = False) -> Path:
    """Once in a process, which then waits once for a silent network, and keeps to one revision."""
    from huggingface_hub import errors, hf_hub_download

    spec = address.spec
    try:
        file = remote_file(address)
        if only_ours:
            check_header(address, file)
        return Path(hf_hub_download(address.repository, file, revision=address.revision))
    except HimambaError:
        raise
    except Exception as error:  # the HTTP library under huggingface-hub, and so its errors, vary with the release
        if cached := cached_files(address):
            return cached[choose(address, list(cached))]
        match error:
            case errors.GatedRepoError():
                cause = "the repository is gated; ask for access, and log in with `hf auth login`"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                cause = "no such file, folder or Hub repository; for a private one, log in with `hf auth login`"
            case errors.RevisionNotFoundError():
                cause = f"the repository has no revision {address.revision}"
            case errors.HfHubHTTPError():  # a mirror or proxy does not say what is missing
                cause = f"no such file here, and the Hub answered {error.response.status_code}; check the name"
            case errors.OfflineModeIsEnabled():
                cause = "no such file here or in the Hub's cache, and HF_HUB_OFFLINE is set"
            case _:
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                cause = f"no such file here, and the Hub did not deliver it ({reason}); check the name and connection"
        raise HimambaError(f"{spec}: {cause}") from error


def remote_file(address: Address) -> str:
    """Asks once. A download would retry for half a minute before it admitted that there is no connection."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, list_repo_files

    file = address.file or USUAL_FILE
    try:
        get_hf_file_metadata(hf_hub_url(address.repository, file, revision=address.revision))
    except errors.EntryNotFoundError:
        if address.file:
            raise HimambaError(f"{address.spec}: the repository has no file {file}") from None
        return choose(address, list_repo_files(address.repository, revision=address.revision))
    return file


def check_header(address: Address, file: str) -> None:
    """Reads the start of the file, so that gigabytes of another program's weights are not fetched to be refused."""
    from huggingface_hub import errors, parse_safetensors_file_metadata

    try:
        header = parse_safetensors_file_metadata(address.repository, file, revision=address.revision)
    except errors.SafetensorsParsingError:
        raise HimambaError(f"{address.spec}: {file} is not a weights file; use himamba's .safetensors") from None
    check_ours(address.spec, header.metadata or {})


def cached_files(address: Address) -> dict[str, Path]:
    from huggingface_hub import constants, scan_cache_dir

    return {
        name: file.file_path
        for repository in (scan_cache_dir().repos if Path(constants.HF_HUB_CACHE).is_dir() else ())
        if (repository.repo_type, repository.repo_id) == ("model", address.repository)
        for revision in repository.revisions
        if address.revision in (revision.commit_hash, *revision.refs)
        for file in revision.files
        if (name := file.file_path.relative_to(revision.snapshot_path).as_posix()) == (address.file or name)
    }


def choose(address: Address, files: list[str]) -> str:
    if (wanted := address.file or USUAL_FILE) in files:
        return wanted
    weights = sorted(file for file in files if file.endswith(".safetensors"))
    if not weights:
        raise HimambaError(f"{address.spec}: the repository holds no .safetensors file")
    if len(weights) > 1:
        listed = ", ".join(weights[:8])
        raise HimambaError(f"{address.spec}: it holds several models ({listed}); name one as {address.repository}:FILE")
    return weights[0]
