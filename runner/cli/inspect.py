"""Implements the command `inspect`, which shows the data of an experiment without training."""

from dataclasses import replace
from pathlib import Path

from runner.base.errors import InputError
from runner.cli import overrides, training
from runner.config.options import OptionError, Options, option
from runner.config.settings import Settings
from runner.config.training import Training
from runner.experiment.launcher import Launcher


class InspectOptions(Options):
    """Holds the options of the command `inspect`."""

    samples: int | None = option(
        None,
        "The number of samples to read from each split. With null, it reads up to 50,000 samples or 16 "
        "million tokens.",
        minimum=1,
    )
    output: str = option("inspect.png", "The image file for the histograms: PNG, PDF or SVG.")

    def check(self) -> None:
        if Path(self.output).suffix.lower() not in (".png", ".pdf", ".svg"):
            raise OptionError("output", self.output, "must end in .png, .pdf or .svg.")


def inspect(arguments: list[str], launcher: Launcher) -> int:
    """Composes a config as training would, and prints a report on its data."""
    options, others = overrides.split_options(InspectOptions, arguments)
    if launcher.cluster:
        raise InputError("inspect runs in one process. Start it without torchrun or srun.")

    def show(settings: Settings) -> None:
        given = settings.training
        on_one_cpu = Training(
            device="cpu", processes=1, weighting=given.weighting, batch_size=given.batch_size
        )
        output = str(Path(options.output).expanduser().resolve())
        settings = replace(settings, training=on_one_cpu)
        print(launcher.start("inspect", settings, samples=options.samples, output=output))

    return training.run_hydra(others, launcher, instead=show, own_keys=InspectOptions.declared())
