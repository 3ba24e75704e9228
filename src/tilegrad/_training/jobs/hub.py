"""Downloads weights from the Hugging Face Hub."""

from pathlib import Path

from tilegrad._errors import InputError, extra
from tilegrad._training.jobs import weight_files
from tilegrad._training.storage.folders import WEIGHTS

PREFIX, CONFIG = "hf:", "config.json"


def download(repository: str) -> Path:
    """The path of the repository's weights in the hub's cache. Its config.json is beside them."""
    hub = extra("huggingface_hub", "hub", f"{PREFIX}{repository}")
    errors = extra("huggingface_hub.errors", "hub", f"{PREFIX}{repository}")

    def first_found() -> Path:
        failures = []
        for name in weight_files.NAMES:
            try:
                return Path(hub.hf_hub_download(repository, name))
            except errors.EntryNotFoundError as error:  # Offline, a later one may be cached.
                failures.append(error)
        raise failures[0]

    try:
        hub.hf_hub_download(repository, CONFIG)
        path = first_found()
        for shard in weight_files.shards(path) if path.name.endswith(weight_files.INDEX) else ():
            hub.hf_hub_download(repository, shard)
        return path
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated; ask for access on its Hugging Face page, and set HF_TOKEN to "
            "a token of that account"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"Hugging Face has no model {repository}; check the name, which is OWNER/NAME. "
            "For a private model, set HF_TOKEN"
        ) from error
    except Exception as error:  # Each of the hub's HTTP clients has errors of its own.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = "check the connection and the free space, and try again"
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, errors.LocalEntryNotFoundError
        ):
            advice = f"give a model that has {CONFIG} and {WEIGHTS}"
        raise InputError(
            f"cannot fetch {repository} from Hugging Face ({cause}); {advice}"
        ) from error
