"""Downloads the weights that a Hugging Face Hub id names: `hf://org/name[@revision][/file]`."""

import re
from collections.abc import Sequence

from jaxckpt._errors import CheckpointError, NotFoundError
from jaxckpt._formats.folders import HUB_FILES
from jaxckpt._formats.parsing import parsing, read_json
from jaxckpt._storage.locating import locate
from jaxckpt._storage.location import Location

_ID = re.compile(r"hf://(?P<repo>[\w.-]+(/[\w.-]+)?)(@(?P<revision>[^/]+))?(/(?P<file>.+)|/)?")


def is_hub_id(path: object) -> bool:
    return isinstance(path, str) and path.startswith("hf://")


def _parsed(hub_id: str) -> re.Match[str]:
    match = _ID.fullmatch(hub_id)
    if match is None:
        raise CheckpointError(f"{hub_id} is not of the form hf://org/name[@revision][/file].")
    return match


def repository_of(hub_id: str) -> str:
    return _parsed(hub_id)["repo"]


def download_beside(hub_id: str, patterns: Sequence[str]) -> Location:
    """Downloads the files beside a model's weights that match, and returns their local folder."""
    from huggingface_hub import snapshot_download

    match = _parsed(hub_id)
    start = "".join((match["file"] or "").rpartition("/")[:2])
    wanted = [start + pattern for pattern in patterns]
    root = snapshot_download(match["repo"], revision=match["revision"], allow_patterns=wanted)
    return locate(root) / start


def download(hub_id: str) -> Location:
    """Downloads a model's weights to the Hub's local cache.

    Returns:
        The weights file. For a sharded model, the index file, with the shards beside it.
    """
    match = _parsed(hub_id)
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise CheckpointError(
            f'Reading {hub_id} needs the "hub" extra of jaxckpt: pip install huggingface_hub'
        ) from None

    def fetch(name: str) -> Location:
        return locate(hf_hub_download(match["repo"], name, revision=match["revision"]))

    names = [match["file"]] if match["file"] else HUB_FILES
    network_error = None
    for name in names:
        try:
            file = fetch(name)
        except errors.LocalEntryNotFoundError as error:
            # The Hub is unreachable, but one of the other file names may already be cached.
            network_error = error
            continue
        except errors.EntryNotFoundError:
            continue
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise NotFoundError(
                f"{hub_id} does not exist, or needs you to log in to Hugging Face."
            ) from error
        if name.endswith(".index.json"):
            with parsing(file, "index of shards"):
                shards = sorted(set(read_json(file)["weight_map"].values()))
            for shard in shards:
                fetch(name[: name.rfind("/") + 1] + shard)
        return file
    if network_error is not None:
        raise ConnectionError(f"Cannot fetch {hub_id}: {network_error}") from network_error
    raise NotFoundError(
        f"{hub_id} has none of {', '.join(names)}. Name its file: hf://{match['repo']}/<file>."
    )
