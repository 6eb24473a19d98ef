"""Weights as Q4_K blocks, the one 4-bit format that the engine computes quickly on a CPU.

A block has 8 groups of 32 weights. A weight is stored as a level from 0 to 15, and stands for
`level * step - drop`. Each group has its own step and drop, of 6 bits each.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

BLOCK, _GROUP, _TOP = 256, 32, 15
_REFITS = 5


def q4_k(weights: Floats) -> Bytes:
    """One row of 144 bytes for each block of `weights`."""
    # With a group in each column, numpy works along long rows, which is several times quicker.
    groups = np.ascontiguousarray(weights.reshape(-1, _GROUP).T)
    step, drop = _fitted(groups)
    step_unit, steps, step = _in_six_bits(step)
    drop_unit, drops, drop = _in_six_bits(drop)
    levels = _levels(groups, step, drop).astype(np.uint8)
    paired = (levels[:, 0::2] | levels[:, 1::2] << 4).T.reshape(-1, BLOCK // 2)
    # The last four steps and drops are split up, to fill the spare bits of the first four.
    scales = [
        steps[:, :4] | steps[:, 4:] >> 4 << 6,
        drops[:, :4] | drops[:, 4:] >> 4 << 6,
        steps[:, 4:] & 15 | drops[:, 4:] << 4,
    ]
    return np.hstack([step_unit, drop_unit, *scales, paired], dtype=np.uint8)


def _fitted(groups: Floats) -> tuple[Floats, Floats]:
    """Fit each group's step and drop: first from its range, then by least squares, in turns.

    The engine fits them in the same way. A small model's replies change with the rounding.
    """
    drop = np.maximum(-groups.min(axis=0), 0)
    step, mean = (groups.max(axis=0) + drop) / _TOP, groups.mean(axis=0)
    levels, moving = np.zeros_like(groups), np.ones(len(step), bool)
    for _ in range(_REFITS):
        before, levels = levels, _levels(groups, step, drop)
        squares = np.einsum("ij,ij->j", levels, levels)
        products = np.einsum("ij,ij->j", levels, groups + drop)
        np.divide(products, squares, out=step, where=moving & (squares > 0))
        np.maximum(step * levels.mean(axis=0) - mean, 0, out=drop, where=moving)
        moving &= (levels != before).any(axis=0)
    return step, drop


def _levels(groups: Floats, step: Floats, drop: Floats) -> Floats:
    return _rounded(groups + drop, step, _TOP)


def _rounded(values: Floats, unit: Floats, most: int) -> Floats:
    """The nearest multiples of `unit`. Halves are rounded up."""
    multiples: Floats = np.divide(values, unit, out=np.zeros_like(values), where=unit > 0)
    multiples += 0.5
    return np.floor(multiples, out=multiples).clip(0, most, out=multiples)


def _in_six_bits(values: Floats) -> tuple[Bytes, Bytes, Floats]:
    """Quantise each block's 8 values to six bits.

    Return the block's 16-bit unit, the multiples of that unit, and the values that they stand for.
    """
    blocks = values.reshape(-1, BLOCK // _GROUP)
    exact = blocks.max(axis=1, keepdims=True) / 63
    unit, multiples = exact.astype(np.float16), _rounded(blocks, exact, 63)
    return unit.view(np.uint8), multiples.astype(np.uint8), (multiples * unit).ravel()
