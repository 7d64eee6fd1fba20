"""Sends each row and picture of a run to the console, the metrics file and TensorBoard."""

import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from runner.base.errors import import_extra
from runner.config.settings import Settings
from runner.report.console import in_a_line
from runner.report.metrics import LogEntry, LogFile
from runner.store.files import safe_name
from runner.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


class Reporter:
    """Reports nothing: the reporter of every rank but the first."""

    @property
    def entries(self) -> list[LogEntry]:
        return []

    def show_progress(self, step: int, total_steps: int) -> None:
        """Moves the progress bar."""

    def log_metrics(
        self, step: int, split: str, values: Mapping[str, Any], headline: Mapping[str, Any]
    ) -> None:
        """Records `values`, and shows `headline` on the console."""

    def log_figure(self, step: int, name: str, figure: "Figure") -> None:
        pass

    def log_histogram(self, step: int, name: str, values: Sequence[float]) -> None:
        pass

    def log_samples(self, step: int, source: str, ids: Sequence[int]) -> None:
        """Records which samples an update used."""

    def sync(self) -> dict[str, int]:
        """Makes what was reported durable, and returns the length of each file of rows."""
        return {}

    def close(self) -> None:
        pass


class MainReporter(Reporter):
    def __init__(
        self, directory: RunDirectory, settings: Settings, step: int, log_bytes: Mapping[str, int]
    ) -> None:
        self._directory, self._stack = directory, ExitStack()
        self._files: dict[str, LogFile] = {}
        for name in ("metrics.jsonl", "samples.jsonl"):
            if name == "metrics.jsonl" or settings.diagnostics.samples or (directory.path / name).exists():
                file = LogFile(directory.path / name, log_bytes.get(name, 0))
                self._files[name] = self._stack.enter_context(closing(file))
        self._rows = directory.rows
        self._wandb: Any = None
        self._sends_images = settings.logging.wandb_images
        if settings.logging.wandb_project:
            self._wandb = self._stack.enter_context(_wandb_run(directory, settings))
        self._bar: Any = None
        self._total_steps = 0
        self._tensorboard: Any = None
        if settings.logging.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what a killed run logged after its last checkpoint.
            writer = SummaryWriter(str(directory.path / "tensorboard"), purge_step=step + 1, flush_secs=10)
            self._tensorboard = self._stack.enter_context(writer)

    @property
    def entries(self) -> list[LogEntry]:
        return self._rows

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
        self._rows.append({"step": step, "split": split, **values})
        self._files["metrics.jsonl"].add(self._rows[-1])
        if self._wandb:
            self._wandb.log({"step": step} | {f"{split}/{k}": v for k, v in values.items() if v is not None})
        if self._tensorboard:
            for name, value in values.items():
                if isinstance(value, int | float):
                    self._tensorboard.add_scalar(f"{split}/{name}", value, step)
        in_bar = split == "train" and self._bar is not None and not self._bar.disable
        if in_bar:
            self._bar.set_postfix_str(in_a_line(headline, most=2), refresh=False)
        place = f"{step}/{self._total_steps}" if self._total_steps else step
        log.log(
            logging.DEBUG if in_bar else logging.INFO, "step %s %-5s %s", place, split, in_a_line(headline)
        )

    def log_figure(self, step: int, name: str, figure: "Figure") -> None:
        path = self._directory.plots_folder / f"{safe_name(name)}.png"
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=110)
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
        self._stack.close()


def _wandb_run(directory: RunDirectory, settings: Settings) -> Any:
    """It is plotted against our step, which may go back on a resume where its own may not."""
    run = import_extra("wandb", "wandb").init(
        project=settings.logging.wandb_project,
        entity=settings.logging.wandb_entity,
        name=settings.logging.wandb_name,
        id=settings.logging.wandb_id,
        resume="allow" if settings.logging.wandb_id else None,
        group=directory.path.name,
        dir=directory.path,
        config=settings.as_dict(),
        settings={"console": "off"},
    )
    run.define_metric("*", step_metric="step")
    return run
