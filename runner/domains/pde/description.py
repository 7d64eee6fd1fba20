"""What a task knows about one data set of fields. The data object makes it, and the task reads it."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.domains.pde.matching import Matcher
from runner.domains.pde.options import SteppingOptions
from runner.domains.pde.source import FieldSource, Form


@dataclass(frozen=True, kw_only=True)
class FieldDescription:
    """The splits of one data set, and the options that decide how a model is given their samples."""

    train: FieldSource | None
    """None if a trained model is used without its training data."""
    val: FieldSource | None
    test: FieldSource | None
    channels_first: bool
    normalises_coordinates: bool
    symmetries: Sequence[str]
    vectors: Sequence[Sequence[str]]
    mask_input: bool | None
    location: str | None
    """The value of `data.location`, which is None unless the user has chosen."""
    matcher: Matcher
    stepping: SteppingOptions | None
    """How a model steps along a trajectory, or None for pairs of an input and a solution."""

    @property
    def splits(self) -> list[FieldSource]:
        """The splits that exist, in the order train, val, test."""
        return [split for split in (self.train, self.val, self.test) if split is not None]

    @property
    def form(self) -> Form:
        """The form of the first split. The other splits may differ from it in the size of their grid."""
        return self.splits[0].form
