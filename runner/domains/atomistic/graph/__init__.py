"""Turns frames into the graph of atoms and pairs that a model takes."""

from runner.domains.atomistic.graph.builder import build_graph, starts_of
from runner.domains.atomistic.graph.graphs import BatchGraph, CompactGraph, Graph, PairIndex, Tensors
from runner.domains.atomistic.graph.neighbours import NeighbourFinder
from runner.domains.atomistic.graph.padding import Padding
from runner.domains.atomistic.graph.rules import GraphRules, PairRuns, Pairs

__all__ = [
    "BatchGraph",
    "CompactGraph",
    "Graph",
    "GraphRules",
    "NeighbourFinder",
    "Padding",
    "PairIndex",
    "PairRuns",
    "Pairs",
    "Tensors",
    "build_graph",
    "starts_of",
]
