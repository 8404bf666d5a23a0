"""The largest eigenvalue of a symmetric operator, from few products and in the memory of a few vectors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepsize.torch.measuring.objective import dot

_NEGLIGIBLE = 1e-3  # An eigenvalue under this share of the largest in size is found to an absolute error.
_LEAST_OVERLAP = 1 / 3  # Noise usually overlaps a given direction by more than this share of the typical overlap.
_MARGIN, _NARROW_MARGIN = 0.5, 0.02  # An eigenvalue higher than the estimate by this share must be ruled out.
_HINT_IS_EIGENVECTOR = 0.48  # The hint is half of the start, so a squared overlap near 0.5 is all of it.


class Eigenvalue(NamedTuple):
    """An estimate, which approaches the largest eigenvalue from below."""

    value: float
    error: float
    products: int
    converged: bool


def largest_eigenvalue(
    multiply: Callable[[Tensor], Tensor], hint: Tensor, *, tolerance: float, most_products: int, seed: int
) -> Eigenvalue:
    """Run the Lanczos recurrence from equal parts of `hint` and noise.

    A gradient as the hint saves products, since it leans toward sharp directions; the noise reaches
    those that it misses. No basis is kept: losing orthogonality only repeats eigenvalues already found.
    """
    generator = torch.Generator(hint.device).manual_seed(seed)
    noise = torch.randn(hint.shape, generator=generator, dtype=hint.dtype, device=hint.device)
    vector = _unit(_unit(noise).add_(_unit(hint), alpha=math.copysign(1, dot(noise, hint))))
    del noise
    previous = None
    diagonal: list[float] = []
    couplings: list[float] = []
    rounding = 0.0
    while True:
        image = multiply(vector)
        if previous is not None:
            # By symmetry this is the last coupling again, so the difference shows how exact the products are.
            overlap = dot(image, previous)
            rounding = max(rounding, abs(overlap - couplings[-1]))
            image.sub_(previous, alpha=overlap)
        diagonal.append(dot(image, vector))
        image.sub_(vector, alpha=diagonal[-1])
        couplings.append(math.sqrt(dot(image, image)))
        if not math.isfinite(couplings[-1]):
            raise ValueError(
                "The Hessian is not finite here: the loss has a cusp (a norm or a root at zero), or overflows. "
                "Measure in a wider dtype, or after a few updates."
            )
        value, error, converged = _estimate(diagonal, couplings, tolerance, len(vector), torch.finfo(vector.dtype).eps)
        if converged or len(diagonal) == most_products:
            return Eigenvalue(value, error + rounding, len(diagonal), converged)
        previous, vector = vector, image.div_(couplings[-1])


def _unit(vector: Tensor) -> Tensor:
    return vector / (math.sqrt(dot(vector, vector)) or 1)


def _estimate(
    diagonal: list[float], couplings: list[float], tolerance: float, dimension: int, precision: float
) -> tuple[float, float, bool]:
    """Return the top Ritz value, its error, and whether to stop."""
    values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(couplings[:-1], -1))
    residuals = couplings[-1] * np.abs(vectors[-1])
    top, error, radius = float(values[-1]), float(residuals[-1]), float(np.abs(values).max())
    if couplings[-1] <= precision * radius:  # The vectors so far span all that the start can reach.
        return top, error, True
    scale = max(abs(top), _NEGLIGIBLE * radius)
    # The Kato-Temple bound. The second eigenvalue is taken to be as high as its own residual allows,
    # and no lower than zero, where most of a Hessian's are.
    if len(values) > 1 and (gap := min(float(top - values[-2] - residuals[-2]), scale)) > error:
        error *= error / gap
    # A small error says that `top` is an eigenvalue, not that it is the largest. If the hint was
    # that very eigenvector, it has told nothing of the others, and the noise must rule out more.
    margin = _NARROW_MARGIN if vectors[0, -1] ** 2 > _HINT_IS_EIGENVECTOR else _MARGIN
    overlap = _overlap_above(top + margin * scale, diagonal, couplings)
    return top, error, error <= tolerance * scale and overlap <= _LEAST_OVERLAP / math.sqrt(2 * dimension)


def _overlap_above(level: float, diagonal: list[float], couplings: list[float]) -> float:
    """Bound the start's overlap with eigenvectors above `level`: a larger one would have shown by now."""
    before, growth, total = 0.0, 1.0, 1.0
    for entry, coupling, last_coupling in zip(diagonal, couplings, [0.0, *couplings], strict=False):
        before, growth = growth, ((level - entry) * growth - last_coupling * before) / coupling
        if (total := total + growth * growth) > 1e60:
            break
    return 1 / math.sqrt(total)
