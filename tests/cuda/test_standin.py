"""The stand-in behaves as a card does. On a card, these check what it assumes of one."""

from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl
from torch import linalg

from tests import standin
from tests.standin import counts

only_on_the_stand_in = pytest.mark.skipif(not standin.active(), reason="a card does not tell")


def first_row_numbers(square):
    return square[0].long()


WAITING = {
    "to": lambda x: torch.ones(3).to("cuda"),
    "tensor": lambda x: torch.tensor([1.0], device="cuda"),
    "blocking from pinned": lambda x: torch.ones(3, pin_memory=True).cuda(),
    "cpu": lambda x: x.cpu(),
    "item": lambda x: x.sum().item(),
    "index with no axes": lambda x: x[x[0].argmax()],
    "mask": lambda x: x[x > 0],
    "number at indices": lambda x: x.__setitem__(first_row_numbers(x), 1.0),
    "fill with a tensor": lambda x: x.masked_fill(x > 0, x.sum()),
    "repeat_interleave": lambda x: x[0].repeat_interleave(first_row_numbers(x)),
    "solve": lambda x: linalg.solve(x, x),
    "inv": linalg.inv,
    "cholesky": linalg.cholesky,
    "eigvalsh": linalg.eigvalsh,
    "svdvals": linalg.svdvals,
}
# These wait in the driver or in a library, where torch's debug mode may not see it.
WAITING_UNSEEN = {
    "from pageable": lambda x: torch.ones(3).to("cuda", non_blocking=True),
    "to pageable": lambda x: torch.ones(3, 3).copy_(x, non_blocking=True),
    "to pinned with gaps": lambda x: torch.ones(3, 6).pin_memory()[:, ::2].copy_(x, True),
    "unique": torch.unique,
    "unique rows": lambda x: x.unique(dim=0),
}
NOT_WAITING = {
    "from pinned": lambda x: torch.ones(3).pin_memory().to("cuda", non_blocking=True),
    "to the host": lambda x: x.to("cpu", non_blocking=True),
    "indices": lambda x: x[first_row_numbers(x)],
    "number under a mask": lambda x: x.__setitem__(x > 0, 1.0),
    "sized repeats": lambda x: x[0].repeat_interleave(first_row_numbers(x), output_size=1),
    "qr": linalg.qr,
    "cholesky_ex": linalg.cholesky_ex,
    "solve_ex": lambda x: linalg.solve_ex(x, x),
    "solve_triangular": lambda x: linalg.solve_triangular(x, x, upper=True),
}


def waits(call):
    square = torch.eye(3, device="cuda")
    if standin.active():
        counts.reset()
        call(square)
        return counts.total("wait") > 0
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(square)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_which_calls_wait():
    waiting = WAITING | (WAITING_UNSEEN if standin.active() else {})
    assert {name for name, call in (waiting | NOT_WAITING).items() if waits(call)} == set(waiting)


def test_a_generator_repeats_itself_and_keeps_to_its_device():
    def draws(generator):
        where = {"device": generator.device, "generator": generator}
        drawn = torch.randn(9, **where), torch.rand(9, **where), torch.randint(99, (9,), **where)
        return torch.cat(drawn).tolist()

    first = draws(generator := torch.Generator("cuda").manual_seed(1))
    assert first != draws(generator)
    assert first == draws(generator.manual_seed(1))
    assert first != draws(generator.manual_seed(2))
    assert first != draws(torch.Generator().manual_seed(1))
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(3, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="wrong size"):
        generator.set_state(torch.Generator().get_state())


def test_products_of_bfloat16_may_be_summed_in_float32():
    rows = torch.randn(2, 16, 64, device="cuda").bfloat16()
    exact, wide = (rows.double() @ rows.double().mT).float().cpu(), {"out_dtype": torch.float32}
    torch.testing.assert_close(torch.bmm(rows, rows.mT, **wide).cpu(), exact, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        torch.mm(rows[0], rows[0].T, **wide).cpu(), exact[0], atol=1e-4, rtol=0
    )
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.mm(rows[0], rows[0].T, out_dtype=torch.float64)


def poll(event):
    assert not event.query()
    assert event.query()


@only_on_the_stand_in
@pytest.mark.parametrize(
    "wait",
    [
        lambda event: event.synchronize(),
        lambda event: torch.cuda.current_stream().synchronize(),
        lambda event: torch.cuda.synchronize(),
        poll,
    ],
)
def test_a_copy_to_the_host_is_wrong_until_it_is_waited_for(wait):
    ones, earlier = torch.ones(3, device="cuda"), torch.cuda.current_stream().record_event()
    copies = [values.to("cpu", non_blocking=True) for values in (ones, ones.long(), ones.bool())]
    later = torch.cuda.current_stream().record_event()
    earlier.synchronize()
    torch.cuda.Stream().synchronize()
    torch.cuda.synchronize(1)
    assert not any((copy == 1).any() for copy in copies)
    wait(later)
    assert all((copy == 1).all() for copy in copies)


@triton.jit(do_not_specialize=["value"])
def fill_kernel(out, count, value, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, value, mask=places < count)


def replayed(values):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        values.add_(1)
    graph.replay()


@only_on_the_stand_in
@pytest.mark.parametrize("order", ["none", "too early", "event", "stream", "host"])
@pytest.mark.parametrize("write", [torch.neg_, replayed, lambda x: fill_kernel[1,](x, 4, 7, 4)])
def test_a_read_on_another_stream_must_follow_the_write(write, order):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    values = torch.ones(8, device="cuda")
    early = main.record_event()
    write(values[:4])
    {
        "none": lambda: None,
        "too early": lambda: early.wait(side),
        "event": lambda: side.wait_event(main.record_event()),
        "stream": lambda: side.wait_stream(main),
        "host": main.synchronize,
    }[order]()
    races = order in ("none", "too early")
    with (
        torch.cuda.stream(side),
        pytest.raises(RuntimeError, match="race") if races else nullcontext(),
    ):
        values.sum()


@only_on_the_stand_in
def test_a_write_must_follow_another_streams_read_of_the_same_part():
    ring, side = torch.ones(2, 4).cuda(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        ring[0].sum()
    ring[0].sum()
    ring[1].zero_()
    with pytest.raises(RuntimeError, match="race"):
        ring[0].zero_()


@only_on_the_stand_in
def test_only_a_new_specialisation_compiles():
    def compiles(out, *numbers):
        counts.reset()
        fill_kernel[1,](out, *numbers)
        return counts.total("compile:fill_kernel")

    out = torch.zeros(128, device="cuda")
    assert [compiles(out, count, 2, 32) for count in (3, 5, 16, 32, 1)] == [1, 0, 1, 0, 1]
    assert [compiles(out, 3, value, 32) for value in (1, 16, 0.5)] == [0, 0, 1]
    assert [compiles(part, 3, 2, 32) for part in (out[4:], out[1:], out.double())] == [0, 1, 1]
    assert compiles(out, 3, 2, 64) == 1
