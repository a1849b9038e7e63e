"""Finding where the microphones are from a recording, up to a turn and a mirror image.

Classical scaling places them from the distances that reverberation shows. They are then moved until each talker's
delays are also those of a plane wave. That is tried as a line, a plane and a solid, and the simplest that fits is kept.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchiva.core.spans import Audio
from torchiva.geometry.evidence import Evidence, gather_evidence

MOST_MICROPHONES = 16
GAP_ERROR = (0.0015, 0.04)  # of a distance from reverberation: metres, and a share of it
LEAD_ERROR = (0.0008, 0.012)  # of a talker's lead: metres, and a share of the array's size
DIMENSION_COST = 1.5  # for each further coordinate, in squared errors
ITERATIONS = 60
SMALLEST, CLOSEST = 0.014, 0.002  # metres across, and between two microphones
LEAST_CLARITY, WORST_MISFIT = 0.1, 2.0  # beyond which the estimate is refused. The second is for each term.
CLEAR, MUDDLE = 0.9, 12.0  # below this clarity, errors grow at this rate


class GeometryError(ValueError):
    """The recording does not show where its microphones are."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the array cannot be estimated, as {cause}")


class Estimate(NamedTuple):
    """`positions` (mic, 3), their likely `error` in metres, and the `evidence` that they rest on."""

    positions: np.ndarray
    error: float
    evidence: Evidence


def estimate_positions(audio: Audio, sample_rate: int) -> Estimate:
    """The first microphone lies towards +x of the centre, and a line or a plane lies level."""
    if (channels := len(audio.read(0, min(1, audio.samples)))) > MOST_MICROPHONES:
        raise GeometryError(f"it has {channels} channels, and the limit is {MOST_MICROPHONES}")
    evidence = gather_evidence(audio, sample_rate)
    mics = len(evidence.gaps)
    if mics < 2:
        raise GeometryError("fewer than two channels hold a sound of their own")
    if not len(evidence.leads):
        raise GeometryError("no sound reaches all the channels with steady delays")
    fits = [_refine(_classical_scaling(evidence.gaps, rank), evidence) for rank in range(1, min(4, mics))]
    positions = min(fits, key=lambda each: misfit(each, evidence) + DIMENSION_COST * _unknowns(*each.shape))
    size = distances(positions).max()
    if size < SMALLEST:
        raise GeometryError("the channels differ only in level, as in a studio mix")
    if distances(positions)[np.triu_indices(mics, 1)].min() < CLOSEST:
        raise GeometryError("two of the channels sound as if they were at one point")
    per_term = misfit(positions, evidence) / _terms(evidence)
    if evidence.clarity < LEAST_CLARITY or per_term > WORST_MISFIT:
        raise GeometryError("the channels do not sound like microphones close together on one clock")
    doubt = 1 + MUDDLE * max(0, CLEAR - evidence.clarity)
    error = float((GAP_ERROR[0] + GAP_ERROR[1] * size) * doubt * np.sqrt((0.6 + per_term) / mics))
    return Estimate(_with_unusable(_upright(positions), evidence.usable), error, evidence)


def misfit(positions: np.ndarray, evidence: Evidence) -> float:
    """The sum of robustly squared errors of `positions` (mic, rank), each over its usual size."""
    return float(sum(2 * np.log1p(errors**2 / 2).sum() for errors in _errors(positions, evidence)[:2]))


def distances(positions: np.ndarray) -> np.ndarray:
    return np.linalg.norm(positions[:, None] - positions, axis=-1)


def _errors(positions: np.ndarray, evidence: Evidence) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scaled errors of the gaps (pair,) and the leads (talker, mic), and the slownesses (talker, rank)."""
    centred = positions - positions.mean(0)
    slowness = evidence.leads @ np.linalg.pinv(centred, rcond=0.02).T
    length = np.linalg.norm(slowness, axis=1, keepdims=True) + 1e-12
    slowness = slowness / (length if positions.shape[1] == 3 else length.clip(1))
    gap_scale, lead_scale = _scales(evidence)
    gaps = ((distances(centred) - evidence.gaps) / gap_scale)[np.triu_indices(len(centred), 1)]
    return gaps, (slowness @ centred.T - evidence.leads) / lead_scale, slowness


def _scales(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The usual errors of the gaps (mic, mic) and of each talker's leads (talker, 1). A poor fit's are larger."""
    gaps = (GAP_ERROR[0] + GAP_ERROR[1] * evidence.gaps) * (1 + MUDDLE / 1.5 * (CLEAR - evidence.explained).clip(0))
    size = np.ptp(evidence.leads, axis=1).max(initial=0)
    return gaps, (LEAD_ERROR[0] + LEAD_ERROR[1] * size) * np.sqrt(1 + 6 / evidence.heard)[:, None]


def _refine(positions: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Iteratively reweighted least squares, with each distance majorized as in SMACOF (de Leeuw, 1977)."""
    (mics, rank), (gap_scale, lead_scale) = positions.shape, _scales(evidence)
    for _ in range(ITERATIONS):
        _, lead_errors, slowness = _errors(positions, evidence)
        apart = distances(positions)
        pair_weights = (1 - np.eye(mics)) / gap_scale**2 / (1 + ((apart - evidence.gaps) / gap_scale) ** 2 / 2)
        talker_weights = 1 / lead_scale**2 / (1 + (lead_errors**2).mean(1, keepdims=True) / 2)
        pulls = _laplacian(pair_weights * evidence.gaps / (apart + 1e-9))
        matrix = np.kron(_laplacian(pair_weights) + 1, np.eye(rank)) + np.kron(
            np.eye(mics), (slowness * talker_weights).T @ slowness
        )
        wanted = pulls @ positions + evidence.leads.T @ (slowness * talker_weights)
        positions = np.linalg.solve(matrix, wanted.ravel()).reshape(mics, rank)
    return positions


def _laplacian(weights: np.ndarray) -> np.ndarray:
    return np.diag(weights.sum(1)) - weights


def _classical_scaling(gaps: np.ndarray, rank: int) -> np.ndarray:
    centring = np.eye(len(gaps)) - 1 / len(gaps)
    values, vectors = np.linalg.eigh(-centring @ gaps**2 @ centring / 2)
    return (vectors * np.sqrt(values.clip(0.002 * values.max())))[:, ::-1][:, :rank]


def _unknowns(mics: int, rank: int) -> float:
    return mics * rank - rank * (rank + 1) / 2


def _terms(evidence: Evidence) -> float:
    mics = len(evidence.gaps)
    return mics * (mics - 1) / 2 + len(evidence.leads) * (mics - 1)


def _upright(positions: np.ndarray) -> np.ndarray:
    """(mic, 3), thinnest along z, with the first microphone that is off centre on +x, and the next towards +y."""
    centred = positions - positions.mean(0)
    turned = np.pad(centred @ np.linalg.svd(centred)[2].T, ((0, 0), (0, 3 - positions.shape[1])))
    plane = turned[:, 0] + 1j * turned[:, 1]
    plane = plane * np.exp(-1j * np.angle(plane[(abs(plane) > 0.3 * abs(plane).max()).argmax()]))
    side = np.sign(plane.imag[(abs(plane.imag) > 0.3 * abs(plane.imag).max()).argmax()]) or 1
    return np.stack([plane.real, side * plane.imag, turned[:, 2]], 1)


def _with_unusable(positions: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Faulty channels will be left out, so they are put wherever there is room along x."""
    places = list(positions)
    for channel in np.flatnonzero(~usable):
        spots = np.linspace(-1, 1, 41)[:, None] * [max(0.03, abs(positions).max()), 0, 0]
        places.insert(channel, spots[np.linalg.norm(spots[:, None] - places, axis=-1).min(1).argmax()])
    return np.array(places)
