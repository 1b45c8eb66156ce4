"""Picks one model among the GGUF files of a repo, by their names alone."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from specdec_cli.errors import UsageError
from specdec_cli.models.reference import HubReference

DEFAULT_QUANT = "Q4_K_M"

_GGUF = re.compile(r"(?P<name>.+?)(?:-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d(?:_[a-z\d]{1,3})+|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![a-z\d])",
    re.IGNORECASE,
)
# Projectors, draft heads and importance matrices cannot run alone. As in llama.cpp the letter case counts, since
# "-MTP-" in a name is usually a whole model that has a head.
_SIDE_FILE = re.compile(r"mmproj|mtp-|eagle3-|dflash-|dspark-")
_LISTED_AT_MOST = 30


@dataclass(frozen=True)
class RepoModel:
    name: str  # Its path in the repo, without the shard number and .gguf.
    quant: str | None
    files: tuple[str, ...]  # Every shard, first to last, whether or not it was among the names given.


def quant_in(name: str) -> str | None:
    return next((str(quant).upper() for quant in reversed(_QUANT.findall(name))), None)


def models_among(filenames: Iterable[str], selector: str | None = None) -> list[RepoModel]:
    """A side file counts only if the selector is its very name, as for an MTP head after -md."""
    models = {}
    for filename in sorted(filenames):
        if not (match := _GGUF.fullmatch(filename)):
            continue
        name, count, suffix = match.groups()
        if _SIDE_FILE.search(filename.rpartition("/")[2]) and name.upper() != (selector or "").upper():
            continue
        quant = quant_in(name)
        if not quant and "imatrix" in name.lower():
            continue
        shards = tuple(f"{name}-{number:05}-of-{count}{suffix}" for number in range(1, int(count or 0) + 1))
        # A model published both whole and split counts once. The whole file sorts last, and so it stays.
        models[name] = RepoModel(name, quant, shards or (filename,))
    return list(models.values())


def matching_models(models: Sequence[RepoModel], selector: str | None) -> list[RepoModel]:
    """The models that the selector names, by the most exact rule that names any."""
    wanted = (selector or DEFAULT_QUANT).upper()
    return (
        [model for model in models if model.name.upper() == wanted]
        or [model for model in models if model.name.upper().endswith(f"/{wanted}")]
        or [model for model in models if model.quant == wanted]
        or [model for model in models if model.quant == f"UD-{wanted}"]
    )


def choose_model(models: Sequence[RepoModel], reference: HubReference) -> RepoModel:
    """`models` must be all of the repo's, or "the only one" would mean nothing."""
    if reference.selector is None and len(models) == 1:
        return models[0]
    matches = matching_models(models, reference.selector)
    if len(matches) == 1:
        return matches[0]
    problem = "more than one" if matches else "no"
    labels = [shortest_selector(model, models) for model in matches or models]
    choices = ", ".join(labels[:_LISTED_AT_MOST] + ["..."] * (len(labels) > _LISTED_AT_MOST))
    raise UsageError(
        f"{reference.repo} has {problem} {reference.selector or DEFAULT_QUANT} model. "
        f"Write {reference.repo}:NAME with one of: {choices}."
    )


def shortest_selector(model: RepoModel, models: Sequence[RepoModel]) -> str:
    return model.quant if model.quant and matching_models(models, model.quant) == [model] else model.name
