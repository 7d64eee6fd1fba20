"""Which samples each update sees, and how they reach the device."""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__, {"Datasets": "datasets", "DatasetSource": "datasets", "Mix": "mix", "Shards": "shards"}
)
