"""The digests that show a rerun, and the marks that tell models apart."""

import copy
from itertools import combinations

import peft
import peft.helpers
import pytest
import torch
from torch import nn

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


def test_short_runs_of_one_column_are_not_taken_for_each_other():
    digests = [digest(rows) for rows in (ROWS[:1600, :1] + 100).split(8)]
    assert sum(bool(own.repeats(other)) for own, other in combinations(digests, 2)) < 40
    assert digests[0].repeats(digest(ROWS[:8, :1] + 100, 3))


def test_a_server_is_not_sent_a_span_of_one_row():
    own, other = (digest(torch.cat([ROWS[:64], row])) for row in ROWS[-2:].split(1))
    assert own != other
    assert own.concealed == other.concealed
    assert own.concealed.repeats(digest(ROWS[:999]))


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


def is_refused(first, second):
    (known := KnownModel("job")).add(first)
    try:
        known.check(second)
    except ConflictError:
        return True
    return False


def test_only_the_adapter_in_use_counts():
    def lora(**options):
        return peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, **options)

    model = peft.get_peft_model(gpt2(), lora(init_lora_weights=False))
    first = mark_of(model, layer := "base_model.model.transformer.h.0")
    model.add_adapter("other", lora(init_lora_weights=False))
    assert not is_refused(first, mark_of(model, layer))
    with model.disable_adapter():
        assert is_refused(first, mark_of(model, layer))
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert is_refused(first, mark_of(model, layer))
    model.set_adapter("other")
    assert is_refused(first, mark_of(model, layer))


def test_a_part_of_the_block_that_is_listed_later_counts():
    model = nn.ModuleList([nn.ModuleDict({"mlp": nn.Linear(4, 4), "norm": nn.LayerNorm(4)})])
    first = mark_of(model, "0.mlp")
    nn.init.normal_(model[0].norm.weight)
    assert is_refused(first, mark_of(model, "0.mlp"))


def test_a_batch_norms_statistics_count_where_they_are_used_but_are_not_training():
    model = nn.Sequential(nn.BatchNorm1d(8)).eval()
    first = WatchedWeights(named_modules(model), [("0", "output")])
    model.train()(ROWS + 3)
    first.look_again()
    assert not first.mark.training
    assert not is_refused(first.mark, mark_of(model, "0"))
    assert is_refused(first.mark, mark_of(model.eval(), "0"))


def test_weights_that_cannot_be_read_do_not_hide_the_others():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].weight = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    (longer := copy.deepcopy(model))[1].extra = nn.Parameter(torch.ones(4))
    first = WatchedWeights(named_modules(model), [("1", "output")])
    assert is_refused(first.mark, mark_of(longer, "1"))
    model[1].weight.untyped_storage().resize_(0)  # as FSDP does after a forward
    first.look_again()
    assert not first.mark.training
