"""Sends a run's metrics and figures to the console, the run directory, TensorBoard and W&B."""

import html
import logging
import math
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from runner.base import slurm_job
from runner.base.drafts import replacing
from runner.base.errors import import_extra
from runner.base.followed import lost_folder, steady
from runner.base.secrets import masked
from runner.base.signals import SignalWatch
from runner.config.settings import Settings
from runner.contracts import Answer, Prompt
from runner.report.console import format_metrics, printable
from runner.report.metrics import LogEntry, LogFile
from runner.report.service import Service
from runner.report.wandb_run import is_wandb_in_use, reset_wandb, start_wandb, wandb_arguments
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

    def log_answer(self, step: int, name: str, prompt: Prompt, answer: Answer) -> None:
        """Shows a prompt and its answer on the console, and sends them to TensorBoard and W&B as text."""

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
    wrote to the log files after that state is dropped. TensorBoard and W&B are each behind a `Service`.
    """

    def __init__(
        self,
        directory: RunDirectory,
        settings: Settings,
        step: int,
        log_bytes: Mapping[str, int],
        signals: SignalWatch,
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
        self._bar: Any = None
        self._total_steps = 0
        self._sends_images = settings.logging.wandb_images
        self._wandb: Service | None = None
        self._tensorboard: Service | None = None
        with self._stack as stack:
            if settings.logging.wandb_project:
                arguments = wandb_arguments(directory, settings, read_record(directory))
                reset = None if is_wandb_in_use() else reset_wandb
                self._wandb = Service("W&B", signals, lambda run: run.finish(), reset)
                stack.callback(self._wandb.close)
                # A job that continues a run may have waited for days, with nobody there to correct it.
                self._wandb.start(partial(start_wandb, arguments, step == 0 and not slurm_job.is_restart()))
            if settings.logging.tensorboard:
                folder, record = steady(directory.path / "tensorboard"), read_record(directory)
                outdated = _outdated_metrics(record, tests)
                self._tensorboard = Service("TensorBoard", signals, lambda writer: writer.close())
                stack.callback(self._tensorboard.close)
                self._tensorboard.start(partial(_start_tensorboard, folder, record, step))
                # TensorBoard shows a metric's last value, which would pass for the extended run's result.
                self._send_scalars(step, dict.fromkeys(outdated, math.nan))
            self._stack = stack.pop_all()

    @property
    def entries(self) -> list[LogEntry]:
        return self._entries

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
        self._send_metrics(step, {f"{split}/{name}": v for name, v in values.items() if v is not None})
        level = logging.INFO
        if split == "train" and self._bar is not None and not self._bar.disable:
            # The progress bar shows the training metrics, so their line goes only to the log file.
            self._bar.set_postfix_str(format_metrics(headline, limit=2), refresh=False)
            level = logging.DEBUG
        log.log(level, "step %s %-5s %s", self._position(step), split, format_metrics(headline))

    def _position(self, step: int) -> str:
        return f"{step}/{self._total_steps}" if self._total_steps else str(step)

    def log_figure(self, step: int, name: str, figure: "Figure") -> None:
        path = self._directory.plots_folder / f"{safe_name(name)}.png"
        with replacing(path) as draft:
            figure.savefig(draft, dpi=110)
        file, tag = steady(path), f"plots/{name}"
        if self._wandb and self._sends_images:
            wandb = import_extra("wandb", "wandb")
            self._wandb.send(lambda run: run.log({"step": step, tag: wandb.Image(str(file))}))
        if self._tensorboard:
            from matplotlib.image import imread

            self._tensorboard.send(
                lambda writer: writer.add_image(tag, imread(file)[..., :3], step, dataformats="HWC")
            )

    def log_answer(self, step: int, name: str, prompt: Prompt, answer: Answer) -> None:
        asked = "".join(f"[{path.name}] " for path in prompt.images) + prompt.prompt
        note = f" (cut off by {answer.cut_by})" if answer.cut_by else ""
        # `repr` escapes control characters, and keeps each entry of the log on one line.
        log.info("step %s %s %r -> %r%s", self._position(step), name, asked, answer.text, note)
        tag, text = f"val/{name}", printable(masked(f"Prompt:\n{asked}\n\nAnswer{note}:\n{answer.text}"))
        if self._wandb:
            wandb, page = import_extra("wandb", "wandb"), f"<pre>{html.escape(text)}</pre>"
            self._wandb.send(lambda run: run.log({"step": step, tag: wandb.Html(page)}))
        if self._tensorboard:
            # TensorBoard renders Markdown. No text can close a code block whose fence is longer than its own.
            fence = "```" + max(re.findall("`+", text), default="")
            self._tensorboard.send(lambda writer: writer.add_text(tag, f"{fence}\n{text}\n{fence}", step))

    def log_histogram(self, step: int, name: str, values: Sequence[float]) -> None:
        # TensorBoard raises an error for a histogram without a finite value.
        finite = np.array([value for value in values if math.isfinite(value)])
        if self._tensorboard and finite.size:
            self._tensorboard.send(lambda writer: writer.add_histogram(name, finite, step))

    def log_samples(self, step: int, source: str, ids: Sequence[int]) -> None:
        self._files["samples.jsonl"].add({"step": step, "source": source, "ids": list(ids)})

    def sync(self) -> dict[str, int]:
        if self._tensorboard:
            self._tensorboard.send(lambda writer: writer.flush())
        return {name: file.sync() for name, file in self._files.items()}

    def close(self) -> None:
        try:
            with self._stack:
                self._log_results()
        except OSError:
            if not lost_folder():  # That is reported already, and this error would hide the message.
                raise

    def _log_results(self) -> None:
        """Sends the final metrics to TensorBoard and W&B, if the run has reached its end."""
        if not (self._tensorboard or self._wandb) or lost_folder() or not self._directory.is_finished:
            return
        record = read_record(self._directory)
        self._send_metrics(record.step, _final_metrics(record))

    def _send_metrics(self, step: int, values: dict[str, Any]) -> None:
        if self._wandb:
            self._wandb.send(lambda run: run.log({"step": step} | values))
        self._send_scalars(step, values)

    def _send_scalars(self, step: int, values: dict[str, Any]) -> None:
        def add(writer: Any) -> None:
            for name, value in values.items():
                if isinstance(value, int | float):
                    writer.add_scalar(name, value, step)

        if self._tensorboard:
            self._tensorboard.send(add)


def _start_tensorboard(folder: Path, record: RunRecord, step: int) -> Any:
    """Writes the run's keys, and returns a `SummaryWriter` for the steps after `step`."""
    from torch.utils.tensorboard import SummaryWriter

    from runner.report.tensorboard_hparams import write_hparams

    write_hparams(folder, record)
    # TensorBoard reads the starts in the order of their files' names, which count whole seconds.
    if any(folder.glob(f"events.out.tfevents.{int(now := time.time()):010d}.*")):
        time.sleep(1 - now % 1)
    # Purging hides what a killed run logged after its last checkpoint.
    return SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)


def _final_metrics(record: RunRecord) -> dict[str, float]:
    """Returns a run's results, under names that TensorBoard's HParams page lists before all others."""
    values = {"objective": record.objective, "step": record.step, **record.metrics}
    return {f"final/{name}": math.nan if value is None else value for name, value in values.items()}


def _outdated_metrics(record: RunRecord, tests: Sequence[LogEntry]) -> set[str]:
    """Returns the names of the final metrics that the run has logged at an earlier end."""
    stops = (event for event in record.run.provenance["events"] if event["event"] == "stop")
    if not any(stop["reason"].startswith(("finished", "stopped early")) for stop in stops):
        return set()
    names = {*_final_metrics(record), *(f"final/test/{name}" for entry in tests for name in entry)}
    return names - {"final/test/step", "final/test/split"}
