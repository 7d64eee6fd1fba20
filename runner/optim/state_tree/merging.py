"""Merges trees: those of several ranks, and those of an optimizer before and after a fork changes it."""

import json
from collections import defaultdict
from collections.abc import Sequence

from runner.optim.state_tree.nodes import ABSENT, Node


class TreeConflict(Exception):
    """Raised if two trees hold different values for one thing. Its message is the path of that thing."""


def merge_trees(trees: Sequence[Node], path: str = "") -> Node:
    """Joins the trees of optimizers that hold different parameters. Raises `TreeConflict` with the path."""
    first = trees[0]
    kinds = {tree[0] if isinstance(tree, list) else None for tree in trees}
    if kinds in ({"each"}, {"groups"}, {"object"}):
        names = dict.fromkeys(name for tree in trees for name in tree[-1])
        parts = {name: [tree[-1][name] for tree in trees if name in tree[-1]] for name in names}
        return [*first[:-1], {name: merge_trees(part, f"{path}.{name}") for name, part in parts.items()}]
    if kinds == {"dict"}:
        by_label = defaultdict(list)
        for label, item in (pair for tree in trees for pair in tree[-1]):
            by_label[json.dumps(label)].append(item)
        items = [[json.loads(key), merge_trees(part, f"{path}[{key}]")] for key, part in by_label.items()]
        return [*first[:-1], items]
    if kinds == {"parameters"}:
        return [*first[:-1], list(dict.fromkeys(name for tree in trees for name in tree[-1]))]
    if kinds == {"sequence"} and len({len(tree[-1]) for tree in trees}) == 1:
        columns = enumerate(zip(*(tree[-1] for tree in trees), strict=True))
        return [*first[:-1], [merge_trees(column, f"{path}[{index}]") for index, column in columns]]
    if len({json.dumps(tree) for tree in trees}) > 1:
        raise TreeConflict(path.lstrip("."))
    return first


def merge_changes(built: Node, trained: Node, anew: Node, path: str = "") -> Node:
    """Returns a tree with both the changes from `built` to `trained`, and those from `built` to `anew`.

    It raises a `TreeConflict` if both have changed the same value.
    """
    if trained == built or path.endswith('."lr"'):
        return anew
    if anew == built:
        return trained
    nodes = built, trained, anew
    kinds = {node[0] if isinstance(node, list) else None for node in nodes}
    if kinds == {"dict"}:
        parts = [{json.dumps(label): item for label, item in node[-1]} for node in nodes]
        return [*anew[:-1], [[json.loads(key), item] for key, item in _changed_items(parts, path).items()]]
    if kinds in ({"object"}, {"each"}) or (kinds == {"groups"} and built[-1].keys() == anew[-1].keys()):
        return [*anew[:-1], _changed_items([node[-1] for node in nodes], path)]
    if kinds == {"sequence"} and len({len(node[-1]) for node in nodes}) == 1:
        parts = [{str(index): item for index, item in enumerate(node[-1])} for node in nodes]
        return [*anew[:-1], list(_changed_items(parts, path).values())]
    raise TreeConflict(path.replace('"', ""))


def _changed_items(parts: list[dict[str, Node]], path: str) -> dict[str, Node]:
    built, trained, anew = parts
    merged = {
        key: merge_changes(
            built.get(key, ABSENT), trained.get(key, ABSENT), anew.get(key, ABSENT), f"{path}.{key}"
        )
        for key in trained | anew
    }
    return {key: node for key, node in merged.items() if node is not ABSENT}
