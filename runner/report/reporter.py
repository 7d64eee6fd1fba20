"""Sends a run's metrics and figures to the console, the run directory, TensorBoard and W&B."""

import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from runner.base.drafts import replacing
from runner.base.errors import import_extra
from runner.base.followed import lost_folder, steady
from runner.config.settings import Settings
from runner.report.console import format_metrics
from runner.report.metrics import LogEntry, LogFile
from runner.report.wandb_run import start_wandb
from runner.store.files import safe_name
from runner.store.run_directory import RunDirectory
from runner.store.run_record import RunRecord, read_record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


class Reporter:
    """Defines what a run can report, and reports nothing itself. Every rank except rank 0 uses this class."""

    @property
    def entries(self) -> list[LogEntry]:
        """The entries of `metrics.jsonl`, including those from before the run resumed."""
        return []

    def show_progress(self, step: int, total_steps: int) -> None:
        """Moves the progress bar."""

    def log_metrics(
        self, step: int, split: str, values: Mapping[str, Any], headline: Mapping[str, Any]
    ) -> None:
        """Records `values` as one log entry, and shows the first few of `headline` on the console."""

    def log_figure(self, step: int, name: str, figure: "Figure") -> None:
        """Saves a figure as `plots/NAME.png`, and sends it to TensorBoard and W&B as far as configured."""

    def log_histogram(self, step: int, name: str, values: Sequence[float]) -> None:
        """Sends a histogram of `values` to TensorBoard."""

    def log_samples(self, step: int, source: str, ids: Sequence[int]) -> None:
        """Records in `samples.jsonl` which samples an update used."""

    def sync(self) -> dict[str, int]:
        """Forces the log files onto the disk, and returns the length of each in bytes."""
        return {}

    def close(self) -> None:
        """Closes the files, the progress bar, TensorBoard and W&B."""


class MainReporter(Reporter):
    """The reporter of rank 0.

    `step` and `log_bytes` come from the state in which the run starts or resumes. Whatever an earlier job
    wrote to the log files after that state is dropped.
    """

    def __init__(
        self, directory: RunDirectory, settings: Settings, step: int, log_bytes: Mapping[str, int]
    ) -> None:
        self._directory = directory
        self._stack = ExitStack()
        self._files: dict[str, LogFile] = {}
        # An extended run has ended before. Its log is about to lose the entry of that test.
        tests = [entry for entry in directory.rows if entry["split"] == "test"]
        names = ["metrics.jsonl"]
        if settings.diagnostics.samples or (directory.path / "samples.jsonl").exists():
            names.append("samples.jsonl")
        for name in names:
            file = LogFile(directory.path / name, log_bytes.get(name, 0))
            self._files[name] = self._stack.enter_context(closing(file))
        self._entries = directory.rows
        self._wandb: Any = None
        self._sends_images = settings.logging.wandb_images
        if settings.logging.wandb_project:
            self._wandb = self._stack.enter_context(start_wandb(directory, settings, read_record(directory)))
        self._bar: Any = None
        self._total_steps = 0
        self._writer: Any = None
        if settings.logging.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            from runner.report.tensorboard_hparams import write_hparams

            write_hparams(directory.path / "tensorboard", record := read_record(directory))
            # Purging hides what a killed run logged after its last checkpoint.
            folder = steady(directory.path / "tensorboard")
            # TensorBoard reads the starts in the order of their files' names, which count whole seconds.
            if any(folder.glob(f"events.out.tfevents.{int(now := time.time()):010d}.*")):
                time.sleep(1 - now % 1)
            writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)
            self._writer = self._stack.enter_context(writer)
            if _has_ended_before(record):
                # TensorBoard shows a metric's last value, which would pass for the extended run's result.
                names = [*_final_metrics(record), *(f"final/test/{name}" for each in tests for name in each)]
                for name in set(names) - {"final/test/step", "final/test/split"}:
                    writer.add_scalar(name, math.nan, step)

    @property
    def entries(self) -> list[LogEntry]:
        return self._entries

    @property
    def _tensorboard(self) -> Any:
        """TensorBoard's writer, unless the run directory is gone: all ranks are about to report that."""
        return None if self._writer is None or lost_folder() else self._writer

    def show_progress(self, step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        if self._bar is None:
            is_hidden = sys.stdout is None or sys.stdout.closed or not sys.stdout.isatty()
            bar = tqdm(
                initial=step, unit="step", file=sys.stdout, disable=is_hidden, dynamic_ncols=True, leave=False
            )
            self._bar = self._stack.enter_context(bar)
        if not self._bar.disable:
            self._bar.total = total_steps
            self._bar.update(step - self._bar.n)

    def log_metrics(
        self, step: int, split: str, values: Mapping[str, Any], headline: Mapping[str, Any]
    ) -> None:
        entry = {"step": step, "split": split, **values}
        self._entries.append(entry)
        self._files["metrics.jsonl"].add(entry)
        if self._wandb:
            self._wandb.log({"step": step} | {f"{split}/{k}": v for k, v in values.items() if v is not None})
        if tensorboard := self._tensorboard:
            for name, value in values.items():
                if isinstance(value, int | float):
                    tensorboard.add_scalar(f"{split}/{name}", value, step)
        level = logging.INFO
        if split == "train" and self._bar is not None and not self._bar.disable:
            # The progress bar shows the training metrics, so their line goes only to the log file.
            self._bar.set_postfix_str(format_metrics(headline, limit=2), refresh=False)
            level = logging.DEBUG
        position = f"{step}/{self._total_steps}" if self._total_steps else step
        log.log(level, "step %s %-5s %s", position, split, format_metrics(headline))

    def log_figure(self, step: int, name: str, figure: "Figure") -> None:
        path = self._directory.plots_folder / f"{safe_name(name)}.png"
        with replacing(path) as draft:
            figure.savefig(draft, dpi=110)
        if self._wandb and self._sends_images:
            self._wandb.log({"step": step, f"plots/{name}": import_extra("wandb", "wandb").Image(str(path))})
        if self._tensorboard:
            from matplotlib.image import imread

            self._tensorboard.add_image(f"plots/{name}", imread(path)[..., :3], step, dataformats="HWC")

    def log_histogram(self, step: int, name: str, values: Sequence[float]) -> None:
        if self._tensorboard:
            self._tensorboard.add_histogram(name, np.array(values), step)

    def log_samples(self, step: int, source: str, ids: Sequence[int]) -> None:
        self._files["samples.jsonl"].add({"step": step, "source": source, "ids": list(ids)})

    def sync(self) -> dict[str, int]:
        if self._tensorboard:
            self._tensorboard.flush()
        return {name: file.sync() for name, file in self._files.items()}

    def close(self) -> None:
        try:
            with self._stack:
                self._log_results()
        except OSError:
            if not lost_folder():  # That is reported already, and TensorBoard would hide the message.
                raise

    def _log_results(self) -> None:
        """Sends the final metrics to TensorBoard and W&B, if the run has reached its end."""
        if not (self._writer or self._wandb) or lost_folder() or not self._directory.is_finished:
            return
        record = read_record(self._directory)
        metrics = _final_metrics(record)
        if self._wandb:
            self._wandb.log({"step": record.step} | metrics)
        for name, value in metrics.items() if self._writer else ():
            self._writer.add_scalar(name, value, record.step)


def _final_metrics(record: RunRecord) -> dict[str, float]:
    """Returns a run's results, under names that TensorBoard's HParams page lists before all others."""
    values = {"objective": record.objective, "step": record.step, **record.metrics}
    return {f"final/{name}": math.nan if value is None else value for name, value in values.items()}


def _has_ended_before(record: RunRecord) -> bool:
    stops = (event for event in record.run.provenance["events"] if event["event"] == "stop")
    return any(stop["reason"].startswith(("finished", "stopped early")) for stop in stops)
