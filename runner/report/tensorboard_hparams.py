"""Gives TensorBoard's HParams page a run's config."""

import re
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from runner.base.drafts import replacing
from runner.store.run_record import RunRecord, as_text

_FILE = "events.out.tfevents.0.hparams"
"""TensorBoard reads a folder's files in the order of their names, and follows only the last."""


def write_hparams(folder: Path, record: RunRecord) -> None:
    """Writes a run's keys into an event file of their own.

    TensorBoard takes the first keys that it finds for a run, so each start replaces those of the last. The
    file lists no columns: TensorBoard would show one run's list for all, and makes a complete one by itself.
    """
    # A null is left out, because TensorBoard cannot sort a column of both numbers and text.
    keys = {key: value for key, value in (record.experiment | record.machine).items() if value is not None}
    values = {key: _shown(value) for key, value in keys.items()}
    # Without a trial's id, TensorBoard names each row after its folder, and averages no two runs.
    summary = hparams_pb(values, trial_id="")
    with replacing(folder / _FILE) as draft, draft.open("wb") as file:
        for event in (Event(file_version="brain.Event:2"), Event(summary=summary)):
            RecordWriter(file).write(event.SerializeToString())


def _shown(value: Any) -> float | str:
    """Returns a number or a text. The page's columns are narrow, so a built-in class loses its module."""
    return (
        value if isinstance(value, int | float) else re.sub(r"^runner\.(\w+\.)*(?=[A-Z])", "", as_text(value))
    )
