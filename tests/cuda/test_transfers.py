"""Copies that do not drain the device, and the order of work on several streams."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from eigenstream.core.transfers import Marker, Reading, to_device, to_host
from tests import standin
from tests.standin import counts

CUDA = torch.device("cuda")
VALUES = torch.arange(12.0).view(3, 4)


@dataclass(frozen=True)
class Pair:
    values: torch.Tensor
    name: str


def assert_waits(**expected):
    """Since the counts were reset. Only the stand-in can tell."""
    if standin.active():
        assert counts.total("wait") + counts.total("aside") == sum(expected.values())
        assert {kind: counts.total(kind.replace("_", ":", 1)) for kind in expected} == expected


def after_long_work(values):
    """The same values, which a card has yet to write."""
    size = 8 if standin.active() else 8192
    zeros = torch.zeros(size, size, device=values.device)
    return values + (zeros @ zeros)[0, 0].to(values.dtype)


def test_a_copy_to_the_device_does_not_wait_and_leaves_its_source_free():
    source = VALUES.clone()
    after_long_work(torch.zeros(1, device=CUDA))
    copied = to_device(source.T, CUDA)
    source.zero_()
    assert_waits()
    assert copied.is_cuda
    assert torch.equal(copied.cpu(), VALUES.T)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_reading_waits_once_and_only_when_asked(mode):
    with mode():
        values = after_long_work(to_device(VALUES, CUDA))
        reading = Reading((Pair(values.T[::2], "rows"), values.sum().long(), values > 5, 7))
        values.zero_()
    assert_waits()
    pair, total, flags, number = reading.get()
    reading.get()
    assert_waits(wait_event=1)
    assert torch.equal(pair.values, VALUES.T[::2])
    assert torch.equal(flags, VALUES > 5)
    assert (pair.name, int(total), number) == ("rows", 66, 7)


def test_a_reading_is_pickled_as_its_values():
    reading = Reading(after_long_work(to_device(VALUES, CUDA)))
    assert torch.equal(pickle.loads(pickle.dumps(reading)).get(), VALUES)


def test_another_thread_reads_aside_what_was_queued_before_a_marker():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    values = after_long_work(to_device(VALUES, device))
    marker = Marker(device)

    def doubled():
        with marker.aside():
            return to_host(2 * values)

    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(doubled).result(), 2 * VALUES)
    assert_waits(aside_event=1, aside_synchronize=1)


def test_off_cuda_nothing_waits():
    with Marker(VALUES.device).aside():
        assert to_host((to_device(VALUES, VALUES.device),))[0] is VALUES
    assert_waits()
