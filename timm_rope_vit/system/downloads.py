"""Say in a few lines why a download from the Hub failed, whichever library asked for it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError, RepositoryNotFoundError

_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_FILE_URL = re.compile(r"/(?P<repository>[\w.-]+(?:/[\w.-]+)?)/resolve/(?P<revision>[^/]+)/(?P<file>[^?]+)")


class DownloadError(LocalEntryNotFoundError):
    """The Hub did not deliver a file. Only `is_absent` shows that the repository lacks it."""

    is_absent = False
    is_offline = False  # the Hub was not reached at all


@contextmanager
def explained_downloads(repository: str | None = None) -> Iterator[None]:
    """Around code that may download. `repository` is for a failure that holds no request, as in offline mode."""
    try:
        yield
    except DownloadError:
        raise
    except Exception as error:  # each version of huggingface_hub passes on the errors of its own HTTP client
        if requested := _requested_file(error):
            raise download_error(error, *requested) from error
        if isinstance(error, EntryNotFoundError):
            raise download_error(error, repository or "USER/REPO", "the model") from error
        raise


def download_error(error: BaseException, repository: str, file: str) -> DownloadError:
    """`repository` may end in @REVISION."""
    repository, _, revision = repository.removesuffix("@main").partition("@")
    chain = _causes(error)
    responses = (getattr(link, "response", None) for link in chain)
    status = next((response.status_code for response in responses if response is not None), None)
    if status in _REFUSALS:
        cause = f"the Hub answered {status}"
        remedy = "Check the name; a private or gated model needs `hf auth login`. Or choose other weights"
    else:
        cause = f"the Hub answered {status}" if status else str(chain[-1]).partition("\n")[0].rstrip(".")
        wanted = f"{repository} --revision {revision}" if revision else repository
        remedy = (
            f"Check your connection and HF_HUB_OFFLINE. Or run `hf download {wanted} --cache-dir FOLDER` "
            "on another machine, and set HF_HUB_CACHE to a copy of that folder"
        )
    failure = DownloadError(f"Cannot download {file} from {repository} ({cause or type(error).__name__}). {remedy}.")
    # A mirror may answer 404 without the Hub's header, which huggingface_hub then reports as a failed connection.
    is_remote = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
    failure.is_absent = is_remote or (status == HTTPStatus.NOT_FOUND and not isinstance(error, RepositoryNotFoundError))
    failure.is_offline = status is None and not is_remote
    return failure


def _requested_file(error: BaseException) -> tuple[str, str] | None:
    """The repository and the file that a failed request asked for."""
    for cause in _causes(error):
        with suppress(AttributeError, RuntimeError):  # httpx raises the second for an error that has no request
            if address := _FILE_URL.search(str(cause.request.url)):  # type: ignore[attr-defined]
                return f"{address['repository']}@{address['revision']}", address["file"]
    return None


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    return chain
