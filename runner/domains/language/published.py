"""Fetches published models from the hub or a folder. Everything but the weights is kept with the run."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.base.errors import import_extra, suggest
from runner.contracts import InputError, OptionError, kept

transformers = import_extra("transformers", "language")

_ORIGIN = "origin.json"
"""A run copies this file of each of its assets into its provenance."""


def _opened(kind: str, name: str | Path, **options: Any) -> Any:
    """Calls `from_pretrained` of the class `kind`. Code that comes with a model is never run."""
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} cannot be opened: {reason} Name a model of the hub, or a folder."
        ) from error


def _commit_of(name: str, revision: str | None) -> str | None:
    """Returns the commit that `revision` of a hub model stands for today. A folder has none."""
    for file in () if Path(name).is_dir() else ("config.json", "tokenizer_config.json"):
        # If the model cannot be fetched, opening it says why.
        with suppress(OSError, ValueError):
            if path := transformers.utils.cached_file(name, file, revision=revision):
                return Path(path).parent.name  # The hub's cache has a folder for each commit.
    return None


def _kept(part: str, name: str, revision: str | None, fetch: Callable[[Path, str | None], None]) -> Path:
    """Returns the folder that `fetch(folder, revision)` fills, from one commit, which it records there."""

    def fill(folder: Path) -> None:
        commit = _commit_of(name, revision)
        fetch(folder, commit or revision)
        if commit:
            (folder / _ORIGIN).write_text(json.dumps({"part": part, "name": name, "commit": commit}))

    return kept({part: name} | ({"revision": revision} if revision else {}), fill)


def tokenizer_of(name: str, revision: str | None) -> Any:
    """Returns the tokenizer of a published model."""

    def fetch(folder: Path, commit: str | None) -> None:
        tokenizer = _opened("AutoTokenizer", name, revision=commit)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{name} has no tokenizer. Name one with data.tokenizer.")
        tokenizer.save_pretrained(folder)

    return _opened("AutoTokenizer", _kept("tokenizer", name, revision, fetch))


def files_of(name: str, revision: str | None) -> Path:
    """Returns a folder with the model's config, and its settings for generation if it has any."""

    def fetch(folder: Path, commit: str | None) -> None:
        _opened("AutoConfig", name, revision=commit).save_pretrained(folder)
        with suppress(OSError, ValueError):
            transformers.GenerationConfig.from_pretrained(name, revision=commit).save_pretrained(folder)

    return _kept("config", name, revision, fetch)


def config_from(entries: Mapping[str, Any]) -> Any:
    """Builds a config of transformers, without the entries by which a model file could make it fetch code."""

    def is_unsafe(key: str) -> bool:
        return key.startswith("_") or key.endswith(("_implementation", "auto_map"))

    def plain(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {key: plain(item) for key, item in value.items() if not is_unsafe(str(key))}

    try:
        config = transformers.AutoConfig.for_model(**plain(entries))
    except Exception as error:  # Its validators raise errors of their own.
        raise InputError(f"model.config: {str(error)[:300]}") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"model.name: a {config.model_type} is no causal language model.")
    return config


def whole_config(name: str, revision: str | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the model `name`, with `changes`, as JSON data.

    With a `model_type` among the changes, nothing is taken from `name`.
    """
    entries = {} if "model_type" in changes else _opened("AutoConfig", files_of(name, revision)).to_dict()
    known = config_from(entries or {"model_type": changes["model_type"]})
    for key in changes:
        if not hasattr(known, key) and "transformers_version" not in changes:
            raise OptionError(
                f"model.config.{key}", changes[key], f"unknown. {suggest(key, known.to_dict())}"
            )
    changes = {known.attribute_map.get(key, key): value for key, value in changes.items()}
    return json.loads(json.dumps(config_from(entries | changes).to_dict()))


def recorded_commit(name: str, revision: str | None) -> str | None:
    """Returns the commit of a hub model that the run has recorded, or else `revision`."""
    if not Path(name).is_dir() and (origin := files_of(name, revision) / _ORIGIN).exists():
        return json.loads(origin.read_bytes())["commit"]
    return revision


def weights_of(name: str, revision: str | None, config: Any) -> dict[str, Any]:
    """Returns the weights of a published model. They stay memory-mapped from their files.

    They are those of the commit that the run has recorded, even if the hub has a newer one by now.
    """
    revision = recorded_commit(name, revision)
    transformers.logging.disable_progress_bar()
    model, report = _opened(
        "AutoModelForCausalLM", name, revision=revision, config=config, dtype="auto", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} has no weights for {', '.join(missing[:5])}. Try model.pretrained=false.")
    return model.state_dict(keep_vars=True)
