"""Fetches published models from the hub or a folder. Everything but the weights is kept with the run."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.base.errors import import_extra, suggest
from runner.contracts import InputError, OptionError, kept
from runner.domains.language.lazy_stacks import StackingLazily

transformers = import_extra("transformers", "language")

_ORIGIN = "origin.json"
"""A run copies this file of each of its assets into its provenance."""


@contextmanager
def quiet() -> Iterator[None]:
    """Keeps the warnings of transformers off the console."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _from_pretrained(kind: str, name: str | Path, **options: Any) -> Any:
    """Calls `from_pretrained` of the class `kind`. Code that comes with a model is never run."""
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except ImportError as error:
        raise InputError(f"{name} needs another package: {' '.join(str(error).split())}") from error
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


def processor_of(name: str, revision: str | None, changes: Mapping[str, Any] | None = None) -> Any:
    """Returns the tokenizer of a published model, or the whole processor of a vision-language model.

    `changes` replace settings of that processor, or of the image processor within it.
    """
    folder = _kept("tokenizer", name, revision, partial(_fetch_processor, name))
    if not (folder / transformers.utils.PROCESSOR_NAME).exists():
        if changes:
            raise OptionError("data.processor", changes, f"{name} has only a tokenizer, and no processor.")
        return _from_pretrained("AutoTokenizer", folder)
    processor, of_images = _from_pretrained("AutoProcessor", folder), {}
    own = processor.to_dict()
    fixed = getattr(processor, "images_kwargs", None) or {}  # It passes these in each call.
    for key, value in (changes or {}).items():
        if fixed.get(key, value) != value:
            raise OptionError(f"data.processor.{key}", value, f"this processor always uses {fixed[key]}.")
        if key in own:
            setattr(processor, key, value)
        if hasattr(processor.image_processor, key):
            of_images[key] = value
        elif key not in own:
            known = own | processor.image_processor.to_dict()
            raise OptionError(f"data.processor.{key}", value, f"unknown. {suggest(key, known)}")
    # The default backend depends on whether torchvision is installed, and resizes to other pixels.
    processor.image_processor = _from_pretrained("AutoImageProcessor", folder, backend="pil", **of_images)
    return processor


def _fetch_processor(name: str, folder: Path, commit: str | None) -> None:
    processor = _from_pretrained("AutoTokenizer", name, revision=commit)
    if len(processor) <= len(processor.all_special_ids):
        raise InputError(f"{name} has no tokenizer. Name one with data.tokenizer.")
    config = None
    with suppress(InputError):  # A tokenizer may come without a model.
        config = _from_pretrained("AutoConfig", name, revision=commit)
    if reads_images(config):
        # A model that can be built for text alone does not need its processor.
        with suppress(InputError) if _reads_text(config) else nullcontext():
            processor = _from_pretrained("AutoProcessor", name, revision=commit)
    processor.save_pretrained(folder)


def files_of(name: str, revision: str | None) -> Path:
    """Returns a folder with the model's config, and its settings for generation if it has any."""

    def fetch(folder: Path, commit: str | None) -> None:
        _from_pretrained("AutoConfig", name, revision=commit).save_pretrained(folder)
        with suppress(OSError, ValueError):
            transformers.GenerationConfig.from_pretrained(name, revision=commit).save_pretrained(folder)

    return _kept("config", name, revision, fetch)


def config_of(name: str, revision: str | None) -> Any:
    """Returns the config of a published model."""
    return _from_pretrained("AutoConfig", files_of(name, revision))


def generation_config_of(name: str, revision: str | None) -> Any:
    """Returns a published model's settings for generation, or None if it has none."""
    with suppress(OSError, InputError):
        return transformers.GenerationConfig.from_pretrained(files_of(name, revision))
    return None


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
    if not (_reads_text(config) or reads_images(config)) or config.is_encoder_decoder:
        raise InputError(f"model.name: a {config.model_type} is no causal language model. Name one that is.")
    return config


def _reads_text(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def reads_images(config: Any) -> bool:
    """Returns whether a config is that of a vision-language model."""
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def num_positions(config: Any) -> int:
    """Returns the largest number of tokens that a model takes, or 0 if its config names no limit."""
    text = config.get_text_config()
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0


def _model_class(config: Any, vision: bool) -> str:
    """Returns the class that builds a model. Some configs have one for text alone, which is the smaller."""
    return "AutoModelForImageTextToText" if vision or not _reads_text(config) else "AutoModelForCausalLM"


def model_from(config: Any, dtype: torch.dtype, vision: bool) -> Any:
    """Builds a model of transformers with new weights."""
    kind = getattr(transformers, _model_class(config, vision))
    return kind.from_config(config, dtype=dtype, trust_remote_code=False)


def whole_config(name: str, revision: str | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the model `name`, with `changes`, as JSON data.

    With a `model_type` among the changes, nothing is taken from `name`.
    """
    entries = {} if "model_type" in changes else config_of(name, revision).to_dict()
    known = config_from(entries or {"model_type": changes["model_type"]})
    return json.loads(json.dumps(config_from(_changed(entries, known, changes, "model.config")).to_dict()))


def _changed(entries: Mapping[str, Any], known: Any, changes: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Returns `entries` with `changes`, which must be keys of the config `known` or of those inside it."""
    result = dict(entries)
    for key, value in changes.items():
        if not hasattr(known, key) and "transformers_version" not in changes:
            raise OptionError(f"{path}.{key}", value, f"unknown. {suggest(key, known.to_dict())}")
        if key in known.sub_configs and isinstance(value, Mapping) and entries.get(key):
            value = _changed(entries[key], getattr(known, key), value, f"{path}.{key}")
        result[known.attribute_map.get(key, key)] = value
    return result


def recorded_commit(name: str, revision: str | None) -> str | None:
    """Returns the commit of a hub model that the run has recorded, or else `revision`."""
    if not Path(name).is_dir() and (origin := files_of(name, revision) / _ORIGIN).exists():
        return json.loads(origin.read_bytes())["commit"]
    return revision


def weights_of(name: str, revision: str | None, config: Any, vision: bool) -> dict[str, Any]:
    """Returns the weights of a published model. They stay memory-mapped from their files.

    They are those of the commit that the run has recorded, even if the hub has a newer one by now.
    """
    revision = recorded_commit(name, revision)
    transformers.logging.disable_progress_bar()
    options = {"revision": revision, "config": config, "dtype": "auto", "output_loading_info": True}
    with StackingLazily():
        model, report = _from_pretrained(_model_class(config, vision), name, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} has no weights for {', '.join(missing[:5])}. Try model.pretrained=false.")
    return model.state_dict(keep_vars=True)
