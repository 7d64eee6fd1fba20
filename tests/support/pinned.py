"""The runs that releases stored, which are kept in ``tests/store/runs``."""

from pathlib import Path

from runner.store.stored_run import StoredRun


def data_keys(sample):
    """Return the keys that point a stored run at its data files, which now lie beside it."""
    data = StoredRun(sample).config.get("data") or {}
    paths = {split: data[split] for split in ("train", "val") if isinstance(data.get(split), str)}
    return {f"data.{split}": str(sample.parent / Path(path).name) for split, path in paths.items()}
