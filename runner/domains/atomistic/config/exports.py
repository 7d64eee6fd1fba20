"""The formats that `export` can write for a model of atoms."""

from typing import Literal

from runner.config.export_format import ExportFormat
from runner.config.options import Options, option


class LammpsOptions(Options):
    """The further keys of `export format=lammps`."""

    inputs: dict[str, list[float]] = option({}, "Fixed inputs of the model, such as {fparam:[300]}.")
    exact: bool = option(False, "Evaluate the networks themselves, without tables.")
    dynamics: Literal["mean", "first"] = option(
        "mean", "What moves a committee's atoms: its `mean`, or at less cost its `first` member."
    )
    deviation_file: str = option("model_devi.out", "Where LAMMPS writes a committee's deviation.")


EXPORT_FORMATS = {
    "deepmd": ExportFormat(
        summary="a potential for DeePMD-kit",
        suffix=".dp",
        writer="runner.domains.atomistic.export.for_deepmd:export",
    ),
    "lammps": ExportFormat(
        summary="a potential for LAMMPS's pair_style mliap",
        suffix=".pkl",
        writer="runner.domains.atomistic.export.for_lammps:export",
        options=LammpsOptions,
        committee_writer="runner.domains.atomistic.export.for_lammps:export_committee",
    ),
}
