"""Keeps downloaded or derived files in the run directory, so that a run can resume without their source."""

import functools
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.base.drafts import drafts_in, publish, replacing
from runner.base.errors import InputError
from runner.base.fingerprint import file_checksum, fingerprint
from runner.base.followed import present
from runner.base.locks import Lock
from runner.base.stamps import Stamp, has_settled, stamp

log = logging.getLogger(__name__)

_folder: Path | None = None
_may_write = False


@contextmanager
def keeping_assets(folder: Path, may_write: bool) -> Iterator[None]:
    """Makes `kept` look in `folder` within the context. It adds new entries there only if `may_write`."""
    global _folder, _may_write
    previous = _folder, _may_write
    _folder, _may_write = folder, may_write
    try:
        yield
    finally:
        _folder, _may_write = previous


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="runner-assets-")


def kept(key: object, fill: Callable[[Path], object]) -> Path:
    """Returns a folder of files that are made once and then kept in the run directory, such as a tokenizer.

    The files are synced to the disk, and have checksums. Files that are lost or damaged are made again, and
    must then be the same. Outside training, a folder that the run does not have yet is temporary.

    Args:
        key: JSON data that identifies the content. The same key gives the same folder.
        fill: Writes the files into the empty folder that it is given. It is only called if they are needed.
    """
    name = fingerprint(key)[:16]
    in_run = present(_folder) / name if _folder else None
    if in_run and _may_write:
        return _filled(in_run, fill, _checksum_file(in_run), key)
    if in_run and in_run.exists() and _is_intact(in_run, _checksum_file(in_run)):
        return in_run
    temporary = Path(_scratch().name) / name
    return _filled(temporary, fill, _checksum_file(in_run or temporary), key)


def _checksum_file(folder: Path) -> Path:
    """Returns the path of a folder's checksums, which `sha256sum -c` reads too."""
    return folder.with_name(f"{folder.name}.sha256")


def _checksums(folder: Path) -> str:
    """Returns a line for each file in a folder, with its SHA-256. A process reads each file only once."""
    lines = []
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        checksum = _checksum(path, stamp(path)) if has_settled(stamp(path)) else file_checksum(path)
        lines.append(f"{checksum}  {path.relative_to(folder.parent)}\n")
    return "".join(lines)


@functools.cache
def _checksum(path: Path, _: Stamp | None) -> str:
    return file_checksum(path)


def _recorded(record: Path) -> str | None:
    """Returns the checksums in the file `record`, or None if that is missing or is itself damaged."""
    with suppress(FileNotFoundError, UnicodeError):
        if re.fullmatch(r"([0-9a-f]{64}  .+\n)+", text := record.read_text("utf-8")):
            return text
    return None


def _is_intact(folder: Path, record: Path) -> bool:
    """Tells whether an existing folder matches its checksums. One that never had any is taken as it is."""
    if not record.exists():
        return True
    recorded = _recorded(record)
    # A library may have added files of its own, such as a cache.
    return recorded is not None and set(recorded.splitlines()) <= set(_checksums(folder).splitlines())


def _filled(folder: Path, fill: Callable[[Path], object], record: Path, key: object) -> Path:
    """Returns `folder`, after filling it if it is missing or does not match the checksums in `record`."""
    own_record = _checksum_file(folder)
    if folder.exists() and own_record.exists() and _is_intact(folder, own_record):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Lock(folder.with_name(f".{folder.name}.lock")):
        if not (folder.exists() and _is_intact(folder, own_record)):
            _fill(folder, fill, record, key)
        # The record comes last, so that a folder without one is complete.
        if _recorded(own_record) is None:
            with replacing(own_record) as draft:
                draft.write_text(_checksums(folder), "utf-8")
    return present(folder)


def _fill(folder: Path, fill: Callable[[Path], object], record: Path, key: object) -> None:
    """Fills a draft and renames it to `folder`. If the folder was made before, the files must be the same."""
    expected = _recorded(record)
    lost = f"{record.with_suffix('')}, which holds {key}, is missing or damaged"
    cure = "Restore it from a copy of the run."
    with drafts_in(folder.parent) as scratch:
        (draft := scratch / folder.name).mkdir()
        try:
            fill(draft)
        except InputError as error:
            if not record.exists():
                raise
            raise InputError(f"{lost}, and cannot be made again: {error} {cure}") from error
        if expected not in (None, _checksums(draft)):
            raise InputError(
                f"{lost}, and its source now gives other files. {cure} To go on with today's files, which "
                f"may change the result, remove that folder and {record.name}."
            )
        if expected is not None:
            log.info("%s, so it has been made again.", lost)
        # If locks do not work across nodes, another process may have been first.
        if not (folder.exists() and _is_intact(folder, _checksum_file(folder))):
            try:
                publish(draft, folder)
            except OSError:
                if not (folder.exists() and _is_intact(folder, _checksum_file(folder))):
                    raise
