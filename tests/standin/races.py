"""Refuses two streams' use of the same memory, if one writes and nothing puts them in order.

Each storage remembers the last step at which each stream read or wrote each range of its bytes.
"""

from tests.standin import streams


def queue(stream, read=(), written=()):
    """Give a stream a step that reads some tensors and writes others, given by their hosts."""
    with streams.lock:
        step = stream.step()
        for writes, hosts in ((False, read), (True, written)):
            for host in hosts:
                if host.numel():
                    _use(host, writes, stream, step)


def span(host):
    """The addresses of a tensor's first byte and of the one after its last."""
    start, axes = host.data_ptr(), zip(host.shape, host.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in axes)
    return start, start + (last + 1) * host.itemsize if host.numel() else start


def _use(host, writes, stream, step):
    uses, (start, stop) = vars(host.untyped_storage()).setdefault("uses", {}), span(host)
    for other in uses.keys() - {stream}:
        for (wrote, first, end), earlier in uses[other].items():
            clash = (writes or wrote) and first < stop and start < end
            if clash and not stream.follows(other, earlier):
                raise RuntimeError(
                    f"A race: {stream} {'writes' if writes else 'reads'} a tensor of shape "
                    f"{tuple(host.shape)} that {other} may still {'write' if wrote else 'read'}"
                )
    uses.setdefault(stream, {})[writes, start, stop] = step
