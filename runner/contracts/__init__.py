"""Defines the interface between the training engine and a domain. A custom domain imports only this package.

A domain is a kind of data with its own statistics, loss and metrics. It consists of:

- a `Source` for each split, which reads samples by their index;
- a `Data`, which holds the splits and creates the task. `Options` declares its config keys;
- a `Task`, which collates samples, calls the model, and computes the loss and the metrics.

A *token* is the unit of a sample's size: an atom, a mesh point, a grid cell or a token of text. A *key* of a
random draw is its seed. The *layout* is the number of processes, the sharding and the micro-batch size. It
must not change the result.

A model is any `nn.Module`. It, or any module inside it, may list its repeated blocks as name patterns, such
as `repeated_blocks = ("blocks.*",)`, where `*` stands for one part of a name. The engine shards and
recomputes those blocks one by one, so all ranks must run the same ones. A model that calls autograd inside
its forward pass, as for forces, sets `repeated_blocks = None`, and is sharded as a whole.
"""

from runner.base.assets import kept
from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.base.heartbeat import beat
from runner.base.moments import deviation, merge_moments, moments_of
from runner.base.seeds import derive_key
from runner.config.export_format import ExportFormat
from runner.config.options import OptionError, Options, option
from runner.config.prompt import Prompt
from runner.contracts.data import Data, Draw, Purpose, Quantity, Source, Statistic, Statistics
from runner.contracts.fine_tuning import Member
from runner.contracts.generation import Answer, Decoding, Generative
from runner.contracts.hooks import Measurement, Review
from runner.contracts.lazy_loading import load_lazily
from runner.contracts.losses import sample_losses, sum_over_update
from runner.contracts.protocols import ElementwiseOptimizer, Exportable, SelfDescribing, Traceable
from runner.contracts.task import Task
from runner.contracts.token_slices import Exchange, Sliceable
from runner.contracts.updates import Callback, MicroBatch, Outcome, UpdateRule
from runner.contracts.values import Arrays, Batch, Forward, Progress, Recipe, named_tensors

__all__ = [
    "Answer",
    "Arrays",
    "Batch",
    "Callback",
    "Data",
    "Decoding",
    "Draw",
    "ElementwiseOptimizer",
    "Exchange",
    "ExportFormat",
    "Exportable",
    "Forward",
    "Generative",
    "InputError",
    "Measurement",
    "Member",
    "MicroBatch",
    "OptionError",
    "Options",
    "Outcome",
    "Progress",
    "Prompt",
    "Purpose",
    "Quantity",
    "Recipe",
    "Review",
    "SelfDescribing",
    "Sliceable",
    "Source",
    "Statistic",
    "Statistics",
    "Task",
    "Traceable",
    "UpdateRule",
    "beat",
    "derive_key",
    "deviation",
    "fingerprint",
    "kept",
    "load_lazily",
    "merge_moments",
    "moments_of",
    "named_tensors",
    "option",
    "sample_losses",
    "sum_over_update",
]  # fmt: skip
