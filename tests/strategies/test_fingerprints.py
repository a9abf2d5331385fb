"""The sums by which ranks compare their weights."""

import torch

from runner.strategies.base import fingerprints


def test_any_swap_of_two_numbers_shows():
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in [(40,), (9, 7), (2, 3, 4), (300, 2)] * 10]
    before = fingerprints(tensors)
    assert fingerprints([each.clone() for each in reversed(tensors)]) == before[::-1]
    for each in tensors:
        places = torch.randperm(each.numel(), generator=generator)[:2]
        each.view(-1)[places] = each.view(-1)[places.flip(0)]
    assert all(now != then for now, then in zip(fingerprints(tensors), before, strict=True))


def test_many_tensors_need_no_more_large_allocations_than_one():
    """Each would leave a hole in the heap that the next does not fit into."""
    tensors = [torch.ones(512, 512) for _ in range(20)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        fingerprints(tensors)
    assert len([event for event in trace.events() if event.self_cpu_memory_usage >= tensors[0].nbytes]) == 1
