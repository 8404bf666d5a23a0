"""Keeping a trial's uploads from the Hugging Face Hub. Downloads go on as ever."""

import re
from concurrent.futures import Future
from typing import Any

from stepsize.adapting.common import intercept
from stepsize.trials.trial import Trial, TrialNotObeyedError

_OWNER = "stepsize-trial"  # Of the repositories that a trial believes it has made.
_OF_THE_HUB = re.compile(r"^\w+://[^/]+/api/|\.git/info/lfs/")
_READ = re.compile(r"/paths-info/|/api/validate-yaml")  # The Hub takes these by POST.


def withhold_uploads(trial: Trial, hf_api: Any) -> None:
    """Let `HfApi`, which every `push_to_hub` calls, report success without sending anything."""

    def create_repo(_: Any, api: Any, repo_id: str, **__: Any) -> Any:
        return hf_api.RepoUrl(f"{api.endpoint}/{_OWNER}/{repo_id.rpartition('/')[2]}", endpoint=api.endpoint)

    def commit(_: Any, api: Any, *__: Any, run_as_future: bool = False, **___: Any) -> Any:
        info = hf_api.CommitInfo(f"{api.endpoint}/{_OWNER}/none/commit/0", "", "", "0", api.endpoint)
        future: Future[Any] = Future()
        future.set_result(info)
        return future if run_as_future else info

    intercept(trial, hf_api.HfApi, "create_repo", create_repo)
    for name in ("create_commit", "upload_file", "upload_folder"):
        intercept(trial, hf_api.HfApi, name, commit)
    for name in vars(hf_api.HfApi).keys() & {"create_branch", "create_tag", "_validate_yaml"}:  # That sends the card.
        intercept(trial, hf_api.HfApi, name, lambda *_, **__: None)
    # huggingface_hub's plain functions were bound to HfApi's own methods on import, and so get past those,
    # as do threads that the trial starts.
    intercept(trial, type(hf_api.get_session()), "send", _refuse_writes, everywhere=True)


def withhold_cards(trial: Trial, repocard: Any) -> None:
    """`push_to_hub` reads the card of the repository that it has just made: say that it has none."""

    def download(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if repo_id.startswith(f"{_OWNER}/"):
            raise repocard.EntryNotFoundError(f"{repo_id} has no card.")
        return original(repo_id, *args, **kwargs)

    intercept(trial, repocard, "hf_hub_download", download)


def _refuse_writes(send: Any, client: Any, request: Any, **options: Any) -> Any:
    url = str(request.url)
    changes = request.method not in ("GET", "HEAD") and _OF_THE_HUB.search(url) and not _READ.search(url)
    if changes or "/xet-write-token/" in url:
        raise TrialNotObeyedError(
            "A trial tried to change a repository on the Hugging Face Hub, and was stopped before it did: "
            "put that call under `if not trial.scratch:`, or make it on an HfApi(), which skips it in a search."
        )
    return send(client, request, **options)
