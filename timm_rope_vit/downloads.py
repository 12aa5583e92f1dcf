"""Say in a few lines why a download from the Hub failed, whichever library asked for it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError, RepositoryNotFoundError

_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class DownloadError(LocalEntryNotFoundError):
    """The Hub did not deliver a file. Only `is_absent` shows that the repository lacks it."""

    is_absent = False


@contextmanager
def explained_downloads() -> Iterator[None]:
    try:
        yield
    except DownloadError:
        raise
    except Exception as error:  # each version of huggingface_hub passes on the errors of its own HTTP client
        # Few of them name the repository, but the call that raised them does.
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        call = next((frame.f_locals for frame in frames if frame.f_code.co_name == "hf_hub_download"), None)
        if call is None:
            raise
        raise _explained(error, call["repo_id"], call["filename"]) from error


def _explained(error: BaseException, repository: str, file: str) -> DownloadError:
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    responses = (getattr(link, "response", None) for link in chain)
    status = next((response.status_code for response in responses if response is not None), None)
    if status in _REFUSALS:
        cause = f"the Hub answered {status}"
        remedy = "Check the name; a private or gated model needs `hf auth login`. Or choose other weights"
    else:
        cause = f"the Hub answered {status}" if status else str(chain[-1]).partition("\n")[0].rstrip(".")
        remedy = (
            f"Check your connection and HF_HUB_OFFLINE. Or run `hf download {repository} --local-dir FOLDER` "
            "on another machine, and give that folder as the model"
        )
    failure = DownloadError(f"Cannot download {file} from {repository} ({cause or type(error).__name__}). {remedy}.")
    # A mirror may answer 404 without the Hub's header, which huggingface_hub then reports as a failed connection.
    is_remote = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
    failure.is_absent = is_remote or (status == HTTPStatus.NOT_FOUND and not isinstance(error, RepositoryNotFoundError))
    return failure
