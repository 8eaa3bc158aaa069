"""Rules for operators that leave positions where they are."""

from __future__ import annotations

from eigenstream.worker.capture.positions.labels import (
    Origin,
    Unlabelled,
    labels_of,
    merged,
)
from eigenstream.worker.capture.positions.rules.operation import Operation, rule


@rule("masked_fill where floor_divide rsub _prelu_kernel complex")
def elementwise(op: Operation) -> Origin:
    return merged(map(op.origin, op.inputs), op.ndim)


@rule("""
    _to_copy alias detach lift_fresh zeros_like ones_like full_like rand_like randn_like fill zero
    bernoulli uniform normal native_dropout _softmax _safe_softmax _log_softmax cumsum cumprod tril
    triu glu hardswish log_sigmoid_forward mish masked_scatter index_fill native_layer_norm
    _fused_rms_norm native_group_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update
    _transformer_encoder_layer_fwd _native_multi_head_attention mkldnn_rnn_layer _cudnn_rnn
    _grouped_mm linalg_solve_triangular
""")
def _same(op: Operation) -> list[Origin]:
    """The first output lies as the first input does, though it may have other channels."""
    first = op.origin(op.inputs[0])
    return [Unlabelled.UNSEEN if first is Unlabelled.CONSTANT else first]


@rule("""
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d reflection_pad2d replication_pad2d avg_pool3d
    max_pool3d_with_indices _adaptive_avg_pool3d
""")
def _resample(op: Operation) -> Origin:
    """A map's positions are not followed through these, but it stays its own sample's."""
    labels = labels_of(op.origin(op.inputs[0]))
    whole = all(x.of_samples and x.index.numel() == len(x.index) for x in labels)
    return labels if labels and whole else Unlabelled.UNSEEN


@rule("copy")
def _copy(op: Operation) -> Origin:
    source = op.origin(op.inputs[1])
    kept = source in (Unlabelled.CONSTANT, Unlabelled.FREE) and labels_of(op.origin(op.inputs[0]))
    return kept or merged([source], op.ndim)
