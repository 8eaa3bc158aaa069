"""The digests that show a rerun, and the marks that tell models apart."""

import pytest
import torch

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import ConflictError, InputError
from eigenstream.core.model_mark import SAMPLES
from eigenstream.core.trail import Digest, Trail
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.hub import Hub
from eigenstream.server.models import KnownModel
from eigenstream.worker.capture.modules import named_modules
from eigenstream.worker.capture.weights import WatchedWeights
from tests import truth
from tests.messages import opening, pushing
from tests.models import gpt2

ROWS = truth.decaying_rows(60_000, 8)


def digest(rows, batch=1000, mask=None):
    trail, count = Trail(), 0
    masks = (torch.ones(len(rows), dtype=torch.bool) if mask is None else mask).split(batch)
    for part, keep in zip(rows.split(batch), masks, strict=True):
        trail = trail.after(Batch(part, mask=keep), count)
        count += int((keep & part.isfinite().all(1)).sum())
    return trail.digest(count)


def test_a_digest_depends_on_no_batching_padding_or_type():
    whole, mask = digest(ROWS), torch.arange(2 * len(ROWS)) % 2 == 0
    padded = ROWS.repeat_interleave(2, 0)
    assert whole.repeats(digest(padded.where(mask[:, None], 7), 333, mask))
    assert whole.repeats(digest(padded.where(mask[:, None], torch.nan), 4096))
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        assert whole.repeats(digest(ROWS.to(dtype), 60_000))
    assert all(whole.repeats(digest(ROWS[:count])) for count in (64, 999, 30_001))
    assert whole.repeats(digest(ROWS[:20])) is None


@pytest.mark.parametrize("shared", [0, 100, 5000, 50_000])
def test_a_twentieth_of_own_rows_tells_two_workers_apart(shared):
    own = max(shared // 20, 16)
    other = torch.cat([ROWS[:shared], ROWS[-own:]])
    assert digest(ROWS).repeats(digest(other)) is False


def test_a_digest_stays_small_and_most_late_batches_cost_nothing():
    trail, batch = Trail(), Batch(ROWS[:8192])
    idle = [trail.after(batch, 10**8 + 8192 * step) is trail for step in range(2000)]
    assert sum(idle) > 1990
    assert len(digest(ROWS).spans) < 6000


def test_a_trail_of_the_wrong_length_is_refused():
    (hub := Hub()).open(opening())
    request = pushing(ROWS[:9].repeat(1, 2)[:, :12])
    request.caches[0].trail.rows, request.caches[0].trail.spans = 9, b"short"
    with pytest.raises(InputError, match="cannot have 5 bytes"):
        hub.push(request)
    with pytest.raises(InputError, match="cannot have"):
        Digest(2**63, b"")
    with pytest.raises(InputError, match="too few weights or samples"):
        hub.open(opening(model=pb.ModelMark(sizes=[3], samples=[0.0] * SAMPLES, depths={"a": 2})))


def mark_of(model, *layers):
    return WatchedWeights(named_modules(model), [(layer, "output") for layer in layers]).mark


def test_a_transformer_is_told_from_its_fine_tune_only_where_they_differ():
    first, second = "transformer.h.0", "transformer.h.1"
    (known := KnownModel("job")).add(mark_of(gpt2(), first, second))
    known.check(mark_of(gpt2().bfloat16(), second))
    known.check(mark_of(gpt2().to("meta"), second))  # whose weights cannot be read
    with torch.no_grad():
        (tuned := gpt2()).transformer.h[1].attn.c_attn.weight.mul_(1.0001)
    known.check(mark_of(tuned, first))
    with pytest.raises(ConflictError, match=f"at or before '{second}'"):
        known.check(mark_of(tuned, first, second))
