"""Independent float64 answers, in NumPy, and rows whose answer is known."""

import numpy as np
import torch


def spectrum_rows(count, variances, seed=0):
    """float64 Gaussian rows with these variances, rotated: aligned data would hide rounding."""
    generator, width = np.random.default_rng(seed), len(variances)
    rotation = np.linalg.qr(np.random.default_rng(width).standard_normal((width, width))).Q
    spread = np.sqrt(np.asarray(variances, np.float64))
    return torch.from_numpy(generator.standard_normal((count, width)) * spread @ rotation)


def decaying_rows(count, width, seed=0):
    return (spectrum_rows(count, 1 / np.arange(1.0, width + 1) ** 1.5, seed) + 0.5).float()


def wide(values):
    return (
        values.double().numpy() if isinstance(values, torch.Tensor) else np.asarray(values, float)
    )


def covariance(rows, center=True):
    rows = wide(rows)
    return np.atleast_2d(np.cov(rows.T)) if center else rows.T @ rows / len(rows)


def pca(rows, rank, center=True):
    """The leading variances, and their directions as rows."""
    values, vectors = np.linalg.eigh(covariance(rows, center))
    return values[::-1][:rank], vectors.T[::-1][:rank]


def excess(components, rows, center=True):
    """Variance left out, over what exact PCA of that rank leaves out, minus one."""
    basis, matrix = np.linalg.qr(wide(components).T).Q, covariance(rows, center)
    outside = np.eye(len(matrix)) - basis @ basis.T
    best = np.linalg.eigvalsh(matrix)[: -basis.shape[1]].sum()
    return np.trace(outside @ matrix @ outside) / best - 1


def distance(components, others):
    """The sine of the largest angle between two subspaces."""
    first, second = (np.linalg.qr(wide(rows).T).Q for rows in (components, others))
    return np.linalg.norm(first - second @ (second.T @ first), 2)


def variances_along(components, rows):
    return (wide(rows) @ wide(components).T).var(0, ddof=1)


def ridge(features, targets, penalty, weights=None):
    """Weights, as outputs × features, and the unpenalised intercept."""
    x, y = wide(features), wide(targets)
    roots = np.sqrt(np.ones(len(x)) if weights is None else weights)[:, None]
    x_mean, y_mean = (np.average(each, 0, weights) for each in (x, y))
    stacked = np.vstack([roots * (x - x_mean), penalty**0.5 * np.eye(x.shape[1])])
    padded = np.vstack([roots * (y - y_mean), np.zeros((x.shape[1], y.shape[1]))])
    weight = np.linalg.lstsq(stacked, padded)[0].T
    return weight, y_mean - weight @ x_mean


def blobs(count, width, classes, seed=0, noise=1.0):
    """Features and integer labels, sorted by class."""
    labels = np.arange(count) * classes // count
    centres = np.random.default_rng(classes).standard_normal((classes, width)) * 0.5
    spread = noise * np.random.default_rng(seed).standard_normal((count, width))
    return (centres[labels] + spread + 1).astype(np.float32), labels
