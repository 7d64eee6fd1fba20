"""Implements the command `convert`, which turns a DeePMD-kit input into an experiment file."""

import shlex
from pathlib import Path
from typing import Any

from runner.config.options import OptionError, Options, option
from runner.config.recipes import locate
from runner.store.run_directory import to_yaml


class ConvertOptions(Options):
    """Holds the options of the command `convert`."""

    output: str | None = option(
        None,
        (
            "The file to write, which must be in a folder named `experiment`. With null, it is "
            "`conf/experiment/NAME.yaml`, with the name of the input."
        ),
    )


def convert(path: Path, keys: dict[str, Any], launcher: object) -> int:
    """Writes the experiment, and prints what it left out and the command that trains it."""
    chosen = ConvertOptions.parse(keys).output or f"conf/experiment/{path.stem}.yaml"
    output = Path(chosen).expanduser().resolve()
    if output.parent.name != "experiment" or output.suffix != ".yaml":
        raise OptionError(
            "output", chosen, "must have the form FOLDER/experiment/NAME.yaml, or Hydra would not find it."
        )
    if output.exists():
        raise OptionError("output", chosen, "exists already. Remove it, or name another file.")
    experiment, left_out = locate("runner.domains.atomistic.convert_deepmd")(path)
    notes = [f"Not carried over: {' '.join(line.split())}" for line in left_out]
    output.parent.mkdir(parents=True, exist_ok=True)
    header = "".join(f"# {line}\n" for line in ("@package _global_", *notes))
    # Hydra would evaluate a name from the input that looks like an interpolation.
    output.write_text(header + to_yaml(experiment).replace("${", "\\${"), encoding="utf-8")
    command = ["python", "-m", "runner", "--config-dir", str(output.parents[1]), f"experiment={output.stem}"]
    print(*notes, f"Wrote {output}. Train with:", shlex.join(command), sep="\n")
    return 0
