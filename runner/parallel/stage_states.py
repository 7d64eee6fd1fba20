"""Gives each of the pipeline stages that share a rank its own copy of the model's changing state.

Every stage runs the code between the planned modules. On one set of modules, a `BatchNorm` there would count
each micro-batch once for each stage of the rank. An attribute would carry a value from one stage to the next,
which by then works on another micro-batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from runner.parallel.buffers import RunningBuffers

_Table = dict[Any, Any]


def _replaced(table: _Table, by_id: Mapping[int, Any]) -> _Table:
    return {key: by_id.get(id(value), value) for key, value in table.items()} if by_id else table


def _is_same(one: _Table, other: _Table) -> bool:
    return one.keys() == other.keys() and all(value is other[key] for key, value in one.items())


class StageStates:
    """Gives each of `stages` its own attributes, forward hooks and running buffers in the modules of `model`.

    Any other object that an attribute refers to, such as a list, stays shared. The hooks go with the
    attributes, since a model may note in an attribute that it has registered them.
    """

    def __init__(self, model: nn.Module, buffers: RunningBuffers, stages: Sequence[int]) -> None:
        self._buffers, self._stages = buffers, stages
        tables = (
            t for m in model.modules() for t in (vars(m), m._buffers, m._forward_pre_hooks, m._forward_hooks)
        )
        self._tables: list[_Table] = [table for table in tables if isinstance(table, dict)]

    def _read(self) -> list[_Table]:
        return list(map(dict, self._tables))

    def _write(self, contents: Sequence[_Table]) -> None:
        for table, content in zip(self._tables, contents, strict=True):
            table.clear()
            table.update(content)

    @contextmanager
    def apart(self) -> Iterator[Callable[[int], None]]:
        """Starts each stage from the model's present state, and yields a function that switches to a stage.

        Afterwards the model has each buffer, and each module's attributes, from the last stage that changed
        them.
        """
        if len(self._stages) == 1:
            yield lambda stage: None
            return
        final, originals = self._read(), self._buffers.current()
        copies = {stage: {id(b): b.detach().clone() for b in originals.values()} for stage in self._stages}
        starts = {stage: [_replaced(table, copies[stage]) for table in final] for stage in self._stages}
        latest: dict[int | None, list[_Table]] = dict(starts.items())
        current: int | None = None

        def switch_to(stage: int) -> None:
            nonlocal current
            if stage != current:
                latest[current], current = self._read(), stage
                self._write(latest[stage])

        buffers = {}
        try:
            yield switch_to
            for stage in self._stages:
                switch_to(stage)
                buffers[stage] = self._buffers.current()
                back = {id(copies[stage][id(buffer)]): buffer for buffer in originals.values()}
                for index, table in enumerate(self._read()):
                    if not _is_same(table, starts[stage][index]):
                        final[index] = _replaced(table, back)
        finally:
            self._write(final)
        self._buffers.merge_stages(originals, buffers)
