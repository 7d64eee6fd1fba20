"""The formats that `export` can write for a model of atoms."""

from typing import Literal

from runner.config.export_format import ExportFormat
from runner.config.options import Options, option


class LammpsOptions(Options):
    """The further keys of `export format=lammps`."""

    inputs: dict[str, list[float]] = option(
        {}, "Fixed values for the model's extra inputs, such as {fparam:[300]}."
    )
    exact: bool = option(
        False, "Evaluates the networks themselves, and not the faster tables that approximate them."
    )
    dynamics: Literal["mean", "first"] = option(
        "mean",
        "Which forces move the atoms under a committee: the `mean` of all members, or those of the "
        "`first`, which is faster.",
    )
    deviation_file: str = option(
        "model_devi.out", "The file in which LAMMPS records how far a committee's members disagree."
    )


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
