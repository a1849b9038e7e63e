"""The papers' equations, one bin and one source at a time, in NumPy. Spectrograms are (mic, freq, frame)."""

import numpy as np


def demix(filters, x):
    return np.einsum("fsm,mft->sft", filters, x)


def identity(x):
    return np.tile(np.eye(len(x), dtype=complex), (x.shape[1], 1, 1))


def power(y):
    return (abs(y) ** 2).sum(1)


def covariance(frames, weights=1.0):
    return (frames * weights) @ frames.conj().T / frames.shape[1]


def minimal_distortion(filters):
    return np.array([np.diag(np.linalg.inv(matrix)[0]) @ matrix for matrix in filters])


class Averages:
    """Running means with forgetting, unbiased from the first block. Without `forget`, there is no memory."""

    def __init__(self, forget=None, remaining=1):
        self.forget, self.remaining, self.sums, self.blocks = forget, remaining, {}, 0

    def __call__(self, key, value):
        if self.forget is None:
            return value
        self.sums[key] = self.forget * self.sums.get(key, 0) + (1 - self.forget) * value
        return self.sums[key] / (1 - self.forget**self.blocks)


def loaded(matrix, loading):
    return matrix + loading * np.trace(matrix).real * np.eye(len(matrix))


def auxiliary_weights(y, pilot, average, exponent):
    """Thesis 3.29 and 5.3, with the pilot at the output's mean power."""
    squared = power(y)
    if pilot is not None:
        level = average("y", squared.mean(1, keepdims=True)) / average("p", (pilot**2).mean(1, keepdims=True))
        squared = 0.1 * squared + 0.9 * pilot**2 * level
    return squared**-exponent


def auxiva_step(filters, x, pilot, average, loading, exponent=0.5):
    """Thesis 3.29 to 3.31, with Ono's iterative projection."""
    weights = auxiliary_weights(demix(filters, x), pilot, average, exponent)
    for k, matrix in enumerate(filters):
        for i in range(len(matrix))[:: 1 if pilot is None else -1]:
            v = loaded(average((k, i), covariance(x[:, k], weights[i])), loading)
            w = np.linalg.solve(matrix @ v, np.eye(len(matrix))[i])
            matrix[i] = w.conj() / np.sqrt((w.conj() @ v @ w).real)
    return minimal_distortion(filters)


def auxive_step(filters, x, pilot, average, loading):
    """Janský et al., 7 and 13 to 16. Only the first row of `filters` is used."""
    weights, restored = auxiliary_weights(demix(filters[:, :1], x), pilot, average, 0.5), []
    for k, matrix in enumerate(filters):
        c = loaded(average(("c", k), covariance(x[:, k])), loading)
        v = loaded(average(("v", k), covariance(x[:, k], weights[0])), loading)
        w = matrix[0].conj()
        w = w / np.sqrt((w.conj() @ c @ w).real)
        a = c @ w / (w.conj() @ c @ w)
        w = np.linalg.solve(v, a)
        w = w / (a.conj() @ w)
        matrix[0] = w.conj()
        restored.append([(c @ w)[0] / (w.conj() @ c @ w) * w.conj()])
    return np.array(restored)


def gradient_step(filters, x, pilot, average, loading, mix=(1, 0), normalization="gradient", steering=None):
    """Thesis 3.22 to 3.26, 3.38, 3.41, 4.10 and 5.3, with the default learning rates."""
    y = demix(filters, x)
    score = y / np.sqrt(mix[0] * power(y) + (0 if pilot is None else mix[1] * pilot**2))[:, None]
    steps, sizes = np.zeros_like(filters), []
    for k, matrix in enumerate(filters):
        scored = score[:, k] @ y[:, k].conj().T / x.shape[2]
        relative = np.diag(np.diag(scored)) - scored
        steps[k] = relative @ matrix
        sizes.append(np.linalg.norm(relative))
        if steering is not None:
            g, z = matrix[0].conj(), steering[k]
            norms, inner = np.linalg.norm(g) * np.linalg.norm(z), (g.conj() @ z).real
            steps[k, 0] -= 0.001 * ((inner / norms - 1) * (z - g * inner / np.linalg.norm(g) ** 2) / norms).conj()
    for k in range(len(filters)):
        level = np.trace(loaded(average(k, covariance(x[:, k])), loading)).real / len(x)
        rate = 1.5 / np.linalg.norm(steps) if normalization == "gradient" else 1 / np.sqrt(level)
        filters[k] += min(rate, 0.15 / sizes[k]) * average.remaining**2 * steps[k]
    return minimal_distortion(filters)


def steered_start(steering):
    start = []
    for z in steering:
        beam = z.conj() / len(z)
        start.append([beam, *(5 * (np.eye(len(z))[i] - z[i] * beam) for i in range(1, len(z)))])
    return np.array(start)


def batch(step, x, n_iter, pilot=None, start=None, **settings):
    filters, level = identity(x) if start is None else start.copy(), np.sqrt(np.mean(abs(x) ** 2))
    for done in range(n_iter):
        average = Averages(remaining=1 - done / n_iter)
        restored = step(filters, x / level, None if pilot is None else pilot / level, average, 0, **settings)
    return demix(restored, x)


def online(step, x, forget, block, sources, pilot=None, start=None, **settings):
    """Each block is filtered and then learned from, at the level of the loudest block so far."""
    filters, average, peak, outputs = identity(x) if start is None else start.copy(), Averages(forget), 0, []
    restored = identity(x)[:, :sources] * (np.arange(sources) == 0)[:, None]
    for first in range(0, x.shape[2], block):
        frames = slice(first, first + block)
        outputs.append(demix(restored, x[..., frames]))
        peak = max(peak, np.sqrt(np.mean(abs(x[..., frames]) ** 2)))
        average.blocks += 1
        loading = 1e-4 + np.exp(-average.blocks * block / len(x))
        guide = None if pilot is None else pilot[:, frames] / peak
        restored = step(filters, x[..., frames] / peak, guide, average, loading, **settings)
    return np.concatenate(outputs, 2)
