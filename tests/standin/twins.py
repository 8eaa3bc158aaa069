"""torch code for the kernels that take Triton's interpreter too long to run in every test.

`tests/kernels/checks.py` tests the kernels themselves.
"""

import torch


def _centre(rows, mask, shift, block, squares, totals, *_, **__):
    """Everything goes into the first of the partial sums."""
    shifted = rows.float().transpose(0, 1) - shift[..., None, :]
    shifted = shifted if mask is None else shifted.where(mask[:, None], 0)
    block.copy_(shifted.view_as(block))
    squares.zero_()[..., 0, :] = shifted.square().sum(-1).view_as(squares[..., 0, :])
    totals.zero_()[..., 0, :] = shifted.sum(1).view_as(shift)


def _codes(rows, mean, basis, out, *_, **__):
    out.copy_((rows.float() - mean) @ basis.T)


def _gram(left, right, out, *_, **__):
    out.zero_()[0] = left @ right.T


def _apply(base, small, rows, out, rank, width, keep, add, *_, **__):
    out.copy_(keep * base + add * small @ rows)


def _correct(base, left, right, factor, out, *_, **__):
    out.copy_(base + factor * left @ right)


def _inverse_root(gram, work, out, rank, floor, iterations, *_, **__):
    eye = torch.eye(rank)
    gram = (gram + gram.T) / 2 + eye * (floor * gram.trace() + 1e-30)
    bound = gram.abs().sum(1).max()
    root, inverse = gram / bound, eye
    for _ in range(iterations):
        gap = eye - inverse @ root
        root, inverse = root + root @ gap / 2, inverse + gap @ inverse / 2
        if not gap.abs().max() > 1e-4:
            break
    out.copy_(inverse / bound.sqrt())


def _panel(gram, floor, mixing, order, count, *_, **__):
    from eigenstream.core.linalg.gram_schmidt import eliminate

    accepted, order[:], count[()] = eliminate(gram, floor)
    mixing.zero_()[: len(accepted)] = accepted


IN_TORCH = {
    "centre_kernel": _centre,
    "codes_kernel": _codes,
    "gram_kernel": _gram,
    "apply_kernel": _apply,
    "correct_kernel": _correct,
    "inverse_root_kernel": _inverse_root,
    "panel_kernel": _panel,
}
