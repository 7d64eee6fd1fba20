"""Plays the pipeline's schedules without processes, by the rules of NCCL and of `Link`."""

import math
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, product

import pytest

from runner.parallel.mesh import Mesh
from runner.parallel.schedule import Pass, Receive, Send, evaluation_schedule, training_schedule
from tests.support.marks import slow_except

RANKS = slow_except(range(2, 9), 2, 3)
CHUNKS_AND_MICRO_BATCHES = list(product(range(1, 5), range(1, 18)))
HOST_WAITS = ("for headers", "for each pass", "for the device", "for each send")
"""From the least to the most: a host that runs ahead of its device; a CPU, or a model that reads a value;
`diagnostics.timers=2`, which also waits for the sends; and a backend that has no asynchronous operations."""
COSTS = [(1, 1), (1, 3), (2, 1)]
"""The times of a stage's forward and backward pass."""


def meshes(p, v):
    return [Mesh(pipeline=p, chunks=v, rank=rank) for rank in range(p)]


def schedules(p, v, m):
    return [training_schedule(mesh, m) for mesh in meshes(p, v)]


def events(lists, host_waits):
    """Returns what must have ended before each pass, header and transfer can end.

    Two ranks share one gloo group for the headers and one communicator for the tensors. On both, the n-th
    operation of one rank meets the n-th of the other, whatever it was meant for, and ends only when both have
    been posted and the one before has ended. A transfer also follows the work that its ranks' compute streams
    had at that time. A receiver's host waits for the header, and its compute stream for the tensors.
    """
    after, ends = defaultdict(list), defaultdict(list)
    for rank, actions in enumerate(lists):
        host, stream, latest, counts = [], [], {}, Counter()
        for action in actions:
            if isinstance(action, Pass):
                if host_waits == "for the device":
                    host = [*host, *latest.values()]
                after[action] = host + stream
                stream = [action]
                host = host if host_waits == "for headers" else stream
                continue
            pair, number = (min(rank, action.peer), max(rank, action.peer)), counts[action.peer]
            counts[action.peer] += 1
            header, transfer = ("header", pair, number), ("transfer", pair, number)
            ends[transfer].append((isinstance(action, Send), action.needed_by))
            after[header] += host + [("header", pair, number - 1)] * (number > 0)
            if isinstance(action, Receive) or host_waits == "for each send":
                host = [header]
            after[transfer] += host + stream + [("transfer", pair, number - 1)] * (number > 0)
            latest[pair] = transfer
            if host_waits == "for each send":
                host = [transfer]
            elif isinstance(action, Receive):
                stream = [transfer]
                host = host if host_waits == "for headers" else stream
    for transfer, both in ends.items():
        assert sorted(both) == [(False, both[0][1]), (True, both[0][1])], f"{transfer} pairs {both}"
    return after


def play(lists, host_waits, costs=()):
    """Returns the time that all ranks take for each of `costs`. Raises a `CycleError` for a deadlock."""
    after = events(lists, host_waits)
    order, times = list(TopologicalSorter(after).static_order()), []
    for cost in costs:
        end = {}
        for event in order:
            start = max(map(end.__getitem__, after[event]), default=0)
            end[event] = start + cost[event.is_backward] if isinstance(event, Pass) else start
        times.append(max(end.values()))
    return times


@pytest.mark.parametrize("p", RANKS)
def test_no_schedule_deadlocks_and_the_idle_time_is_the_formula(p):
    for v, m in CHUNKS_AND_MICRO_BATCHES:
        lists = schedules(p, v, m)
        # With m < p the formula (p - 1) / (m·v) is out of reach. The last stage starts after p·v - 1 forward
        # passes, makes m of each kind, and is followed by p·v - 1 backward passes. That bound is met.
        idle = p - 1 if m >= p else p * v - 1 + m - m * v
        for host_waits in HOST_WAITS[:2]:
            assert play(lists, host_waits, COSTS) == [(m * v + idle) * sum(cost) for cost in COSTS], (v, m)
        for host_waits in HOST_WAITS[2:]:
            play(lists, host_waits)


@pytest.mark.parametrize("p", RANKS)
def test_evaluation_passes_through_all_stages_in_turn(p):
    for v, host_waits in product(range(1, 5), HOST_WAITS):
        assert play([evaluation_schedule(mesh) for mesh in meshes(p, v)], host_waits, [(1, 0)]) == [p * v]


@pytest.mark.parametrize("p", RANKS)
def test_each_pass_runs_once_between_its_messages_and_few_are_in_flight(p):
    for v, m in CHUNKS_AND_MICRO_BATCHES:
        for rank, actions in enumerate(schedules(p, v, m)):
            passes = [action for action in actions if isinstance(action, Pass)]
            # In this order, gradients and batch statistics add up as they do in one process.
            for stage, is_backward in product(range(rank, p * v, p), (False, True)):
                assert [x.micro_batch for x in passes if x[::2] == (stage, is_backward)] == list(range(m))
            assert len(passes) == 2 * m * v
            assert_each_pass_has_its_messages(actions, p, p * v)
            in_flight = max(accumulate(-1 if each.is_backward else 1 for each in passes))
            if v == 1:
                assert in_flight == min(p - rank, m)
            elif m >= p:
                largest_group = math.ceil(m / (m // p))
                assert in_flight == min((v - 1) * largest_group + 2 * (p - 1 - rank) + 1, m * v)


def assert_each_pass_has_its_messages(actions, p, num_stages):
    ready, result = set(), None
    for action in actions:
        if isinstance(action, Receive):
            ready.add(action.needed_by)
        elif isinstance(action, Send):
            assert action == result
            result = None
        else:
            stage, index, is_backward = action
            step = -1 if is_backward else 1
            assert result is None
            if 0 <= stage - step < num_stages:
                ready.remove(action)
            if is_backward:
                ready.remove((stage, index))
            else:
                ready.add((stage, index))
            if 0 <= stage + step < num_stages:
                result = Send((stage + step) % p, Pass(stage + step, index, is_backward))
    assert not ready and result is None


def test_the_player_finds_deadlocks_and_messages_that_meet_the_wrong_receive():
    def needing(rank, sends_first):
        """Each rank of a ring of three runs one pass, whose result the next rank needs for a second one."""
        send = Send((rank + 1) % 3, Pass(3 + (rank + 1) % 3, 0))
        receive = Receive((rank - 1) % 3, Pass(3 + rank, 0))
        return [Pass(rank, 0), *([send, receive] if sends_first else [receive, send]), Pass(3 + rank, 0)]

    for host_waits in HOST_WAITS:
        with pytest.raises(CycleError):
            play([needing(rank, sends_first=False) for rank in range(3)], host_waits)
    all_send = [needing(rank, sends_first=True) for rank in range(3)]
    assert play(all_send, "for each pass", [(1, 1)]) == [2]
    with pytest.raises(CycleError):
        play(all_send, "for each send")

    # Two sends that are received late do no harm, until a host waits for its whole device.
    late = [[Pass(r, 0), Send((r + 1) % 3, Pass(r, 2)), Pass(r, 1)] for r in range(3)]
    late = [[*actions, Receive((r - 1) % 3, Pass((r - 1) % 3, 2))] for r, actions in enumerate(late)]
    play(late, "for each pass")
    with pytest.raises(CycleError):
        play(late, "for the device")

    # The textbook's 1F1B sends each result at once, so that two sends meet on one communicator.
    first, last = map(list, schedules(2, 1, 2))
    at = last.index(Receive(0, Pass(1, 1)))
    last[at], last[at + 1] = last[at + 1], last[at]
    with pytest.raises(AssertionError, match="pairs"):
        play([first, last], "for headers")
