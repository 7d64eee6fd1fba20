"""Finds the runs that `compare` shows: those below some folders that meet the conditions of `where`."""

import difflib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.store.run_record import RunRecord, as_text, read_record
from runner.store.stored_run import StoredRun, run_folders

Where = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None
_MOST_VALUES_SHOWN = 12


def find_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Reads each run at or below `folders` once, and names it by its path from their common folder."""
    paths: dict[Path, Path] = {}
    records: dict[Path, RunRecord] = {}
    for folder in folders:
        found = []
        for path in run_folders(folder, follow_links=True):
            run = StoredRun(path)
            record = records.get(run.path) or read_record(run)
            if _is_run(record):
                found.append(records.setdefault(run.path, record))
                paths.setdefault(run.path, path)
        if not found:
            problem = "is neither a run directory nor a folder of runs: no run's config.yaml was found"
            raise InputError(f"{folder} {problem if folder.exists() else 'does not exist'}.")
    root = Path(os.path.commonpath([each.parent if each in paths.values() else each for each in folders]))
    for place, record in records.items():
        record.name = str(paths[place].relative_to(root))
    return list(records.values())


def _is_run(record: RunRecord) -> bool:
    """Tells a run from a folder such as `conf/`, which merely has a file of the same name as a run's."""
    run = record.run
    if record.status not in ("planned", "damaged") or run.summary.get("status"):
        return True
    is_job = run.path.name.isdecimal() and run.sweep_folder is not None
    is_saved = record.status == "planned" and {"run_dir", "resume"} <= run.config.keys()
    return is_job or is_saved or run.provenance_file.exists()


def selected(records: Sequence[RunRecord], where: Where) -> list[RunRecord]:
    """Returns the runs that meet a condition for each key of `where`. One key may have several."""
    known = [record.experiment | record.machine | {"status": record.status} for record in records]
    keys = dict.fromkeys(key for values in known for key in values)
    wanted: dict[str, list[Any]] = {}
    for name, value in _conditions(where):
        key = _whole_key(name, value, keys)
        values = [each[key] for each in known if key in each]
        if not any(_matches(key, each, value) for each in values):
            shown = list(dict.fromkeys(map(as_text, values)))
            more = ", ..." * (len(shown) > _MOST_VALUES_SHOWN)
            problem = f"no run has this value. {key} is one of: {', '.join(shown[:_MOST_VALUES_SHOWN])}{more}"
            raise OptionError("where", f"{name}:{value}", problem)
        wanted.setdefault(key, []).append(value)
    chosen = [
        record
        for record, values in zip(records, known, strict=True)
        if all(key in values and any(_matches(key, values[key], v) for v in vs) for key, vs in wanted.items())
    ]
    if not chosen:
        raise OptionError("where", where, "no run meets all of these conditions. Leave one out.")
    return chosen


def _conditions(where: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(where, Mapping):
        yield from ((str(key), value) for key, value in where.items())
    elif isinstance(where, list | tuple):
        for each in where:
            yield from _conditions(each)
    elif isinstance(where, str) and ":" in where:
        key, _, value = where.partition(":")
        yield key.strip(), value.strip()
    elif where is not None:
        problem = "expected KEY:VALUE, as in where=optimizer:AdamW or 'where=[optimizer:AdamW,seed:0]'."
        raise OptionError("where", where, problem)


def _whole_key(name: str, value: Any, keys: Collection[str]) -> str:
    """Returns the key that is called `name`, or the only one that ends in it."""
    name = name.removesuffix("._target_")
    if len(found := _keys_called(name, keys)) == 1:
        return found[0]
    if found:
        raise OptionError(
            "where", f"{name}:{value}", f"this may be {' or '.join(found)}. Give the whole key."
        )
    spellings = {key.rpartition(".")[2]: key for key in keys} | {key: key for key in keys}
    nearest = dict.fromkeys(spellings[each] for each in difflib.get_close_matches(name, spellings))
    cure = f"Did you mean {' or '.join(nearest)}?" if nearest else "Give a key of config.yaml, or status."
    raise OptionError("where", f"{name}:{value}", f"no run has the key {name}. {cure}")


def _keys_called(name: str, keys: Collection[str]) -> list[str]:
    return [name] if name in keys else [key for key in keys if key.endswith(f".{name}")]


def short_key(key: str, keys: Collection[str], taken: Iterable[str] = ()) -> str:
    """Returns the shortest end of a dotted key that `where` would not mistake for another of `keys`."""
    parts = key.split(".")
    ends = (".".join(parts[start:]) for start in reversed(range(len(parts))) if parts[start][:1].isalpha())
    return next((end for end in ends if end not in taken and _keys_called(end, keys) == [key]), key)


def _matches(key: str, value: Any, wanted: Any) -> bool:
    if key == "note":
        return value is not None and str(wanted).lower() in str(value).lower()
    if key == "tags" and str(wanted) in map(str, value):
        return True
    if isinstance(wanted, list | tuple) and not (isinstance(value, list) and key != "tags"):
        return any(_matches(key, value, each) for each in wanted)
    if isinstance(value, str):
        # A class may be named as the table shows it, or as its config group does: HybridMuon, hybrid_muon.
        is_class = "." in value and all(part.isidentifier() for part in value.split("."))
        is_its_name = (
            value.rpartition(".")[2].replace("_", "").lower() == str(wanted).replace("_", "").lower()
        )
        return value == str(wanted) or (is_class and is_its_name)
    if isinstance(wanted, str):
        with suppress(ValueError):  # YAML would read 1e-3 as text.
            return float(wanted) == value
        with suppress(yaml.YAMLError, ValueError):
            wanted = yaml.safe_load(wanted)
    return bool(value == wanted)
