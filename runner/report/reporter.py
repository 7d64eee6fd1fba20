"""Sends each row and picture of a run to the console, the metrics file and TensorBoard."""

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from runner.base.settings import Logging
from runner.report.console import in_a_line
from runner.report.metrics import MetricsFile, Row
from runner.store.files import safe_name, to_json
from runner.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


class Reporter:
    """Reports nothing: the reporter of every rank but the first."""

    @property
    def rows(self) -> list[Row]:
        return []

    def advance(self, step: int, total_steps: int) -> None:
        """Moves the progress bar."""

    def row(self, step: int, split: str, values: Mapping[str, Any], headline: Mapping[str, Any]) -> None:
        """Records `values`, and shows `headline` on the console."""

    def figure(self, step: int, name: str, figure: "Figure") -> None:
        pass

    def sync(self) -> int:
        """Makes what was reported durable, and returns the length of the metrics file."""
        return 0

    def close(self) -> None:
        pass


class MainReporter(Reporter):
    def __init__(self, directory: RunDirectory, options: Logging, step: int, metrics_bytes: int) -> None:
        self._directory, self._stack = directory, ExitStack()
        self._metrics = MetricsFile(directory.metrics_file, metrics_bytes)
        self._stack.callback(self._metrics.close)
        self._bar: Any = None
        self._total_steps = 0
        self._tensorboard: Any = None
        if options.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what a killed run logged after its last checkpoint.
            writer = SummaryWriter(str(directory.path / "tensorboard"), purge_step=step + 1, flush_secs=10)
            self._tensorboard = self._stack.enter_context(writer)

    @property
    def rows(self) -> list[Row]:
        return self._metrics.rows

    def advance(self, step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        if self._bar is None:
            bar = tqdm(
                initial=step, unit="step", file=sys.stdout, disable=None, dynamic_ncols=True, leave=False
            )
            self._bar = self._stack.enter_context(bar)
        if not self._bar.disable:
            self._bar.total = total_steps
            self._bar.update(step - self._bar.n)

    def row(self, step: int, split: str, values: Mapping[str, Any], headline: Mapping[str, Any]) -> None:
        self._metrics.add(to_json({"step": step, "split": split, **values}))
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

    def figure(self, step: int, name: str, figure: "Figure") -> None:
        path = self._directory.path / "plots" / f"{safe_name(name)}.png"
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=110)
        if self._tensorboard:
            from matplotlib.image import imread

            self._tensorboard.add_image(name, imread(path)[..., :3], step, dataformats="HWC")

    def sync(self) -> int:
        if self._tensorboard:
            self._tensorboard.flush()
        return self._metrics.sync()

    def close(self) -> None:
        self._stack.close()
