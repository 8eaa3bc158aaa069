"""Copies to, from and between devices."""

import torch

from tests.standin import races, streams


def cause_of_wait(target, source, non_blocking):
    """Only a non-blocking copy whose host side is pinned, and needs no repacking, is queued."""
    if not target.numel() or target.is_cuda == source.is_cuda:
        return None
    host = source if target.is_cuda else target
    alike = (target.dtype, target.stride()) == (source.dtype, source.stride())
    packed = host.shape == target.shape and (host.is_contiguous() or alike)
    if non_blocking and packed and host.is_pinned():
        return None
    return "to_device" if target.is_cuda else "to_host"


def copy(target, source, waits):
    """`target.copy_(source)`, where at least one is on a device."""
    stream = streams.current((source if source.is_cuda else target).device)
    other = streams.current(target.device) if target.is_cuda else stream
    read, written = ([side.host] if side.is_cuda else [] for side in (source, target))
    stream.wait_stream(other)  # between devices, torch makes each current stream wait for the other
    races.queue(stream, read, written)
    other.wait_stream(stream)
    if waits:
        stream.finish()
    values = source.host if source.is_cuda else source
    if target.is_cuda:
        target.host.copy_(values)
    elif waits:
        target.copy_(values)
    else:
        _deliver_late(target.data, torch.empty_like(target).copy_(values), stream)


def _deliver_late(target, values, stream):
    """Every number is wrong until the host has waited for the copy."""
    write = torch.inference_mode()(target.copy_)
    write(values * torch.nan if values.is_floating_point() or values.is_complex() else ~values)
    stream.when_finished(lambda: write(values))
