"""Keep what is meant to be private out of a public repository on the hub."""

from grpo.errors import InputError


def refuse_if_public(name: str, kind: str, token: str | None = None) -> None:
    """Raise if this model or Space exists and is public. The hub applies `private` only to one that it creates."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    api = HfApi(token=token)
    full_name = name if "/" in name else api.get_full_repo_name(name)
    try:
        is_private = api.repo_info(full_name, repo_type=kind).private
    except RepositoryNotFoundError:
        return
    if not is_private:
        raise InputError(f"hub_private_repo is set, and {full_name} is public. Make it private, or name another")
