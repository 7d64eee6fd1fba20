"""Decides which samples each update sees, and loads them.

`plan.py` orders the samples into batches, `splitter.py` splits a batch over the ranks, and `loader.py` reads
and collates this rank's part. The exported classes let users train on data of their own.
"""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__, {"Datasets": "datasets", "DatasetSource": "dataset_source", "Mix": "mix", "Shards": "shards"}
)
