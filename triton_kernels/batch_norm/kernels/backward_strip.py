"""Backward's loop over a strip, which both of its kernels run. `backward.py` has the formulas."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Float, Pointer, Tile
from ...matrix import Strides
from .activation import activation_backward, slope_gradient
from .addressing import locate_tile
from .bit_mask import apply_relu_mask
from .column_sums import sum_columns
from .factors import ColumnFactors, ignoring_padding, per_element
from .image_scale import ImageScale, load_image_scale
from .memory import load_strided_tile, load_tile, store_tile
from .merge_sums import Sums
from .strip import PADDED_COLUMN_MAJOR, Strip


class BackwardInputs(NamedTuple):
    grad_output: Pointer
    grad_strides: Strides
    x: Pointer  # None if nothing depends on it
    residual: Pointer  # given only to recompute the activation
    residual_strides: Strides
    passed: Pointer  # shows where ReLU let its input through: the ReLU mask, or else y. None to recompute.
    slope: Float
    slopes: ColumnFactors | None  # PReLU's
    image_scale: ImageScale


class TrainingFactors(NamedTuple):
    """`Factors`, and two more: `grad_input = (dz - mean_dz - (x - mean) * projection) * scale`."""

    mean: Tile
    scale: Tile
    shift: Tile
    mean_dz: Tile
    projection: Tile  # mean(dz * xhat) * invstd


@triton.jit
def backward_strip(
    inputs: BackwardInputs,
    strip: Strip,
    column_factors: ColumnFactors,
    grad_input: Pointer,
    grad_residual: Pointer,
    SUM: tl.constexpr,
    SUM_SLOPES: tl.constexpr,
    SUBTRACT_MEANS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    TILE: tl.constexpr,
    GRAD_ACCESS: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
    IMAGES_PER_RUN: tl.constexpr,
) -> Sums:
    """Read a strip once, and write the gradients that are given. The sums are zero unless they are asked for.

    With SUBTRACT_MEANS the factors are `TrainingFactors`, and otherwise `Factors`. A sweep that does not sum
    starts from the last tile, which the sweep that sums has left in L2.
    """
    WRITES: tl.constexpr = grad_input is not None or grad_residual is not None
    SCALED: tl.constexpr = inputs.image_scale.pointer is not None
    NARROWS: tl.constexpr = grad_input is not None and grad_input.dtype != inputs.grad_output.dtype
    dz_total = tiles.zeros(inputs.grad_output, TILE.columns, TILE.rows)
    dz_centred_total = dz_total
    slope_total = dz_total
    tile_count = (strip.stop_row - strip.start_row + TILE.rows - 1) // TILE.rows
    for iteration in range(tile_count):
        tile_index = iteration if SUM else tile_count - 1 - iteration
        at = locate_tile(strip, strip.start_row + tile_index * TILE.rows, TILE)
        spread = per_element(column_factors, at, TILE) if WRITES else ignoring_padding(column_factors)
        if SUBTRACT_MEANS:
            mean, scale, shift, mean_dz, projection = spread
        else:
            mean, scale, shift = spread
        if ACTIVATION == "prelu":
            slope = (per_element(inputs.slopes, at, TILE) if WRITES else ignoring_padding(inputs.slopes))[0]
        else:
            slope = inputs.slope

        # `grad` starts as the gradient of y, and goes back through the epilogue to become `dz`.
        if SCALED:
            image_scale = load_image_scale(inputs.image_scale, strip, at, TILE, IMAGES_PER_RUN)
        grad = load_strided_tile(inputs.grad_output, inputs.grad_strides, at, TILE, GRAD_ACCESS)
        if inputs.x is not None:
            centred = load_tile(inputs.x, at, TILE) - mean
        if SCALED and ACTIVATION_FIRST:
            grad *= image_scale

        if inputs.passed is not None:
            if inputs.passed.dtype.element_ty == tl.uint8:
                grad = apply_relu_mask(inputs.passed, strip, at, grad, TILE, MULTIPLY=NARROWS)
            else:  # ReLU's output is positive exactly where its input is, so y serves for v.
                grad = activation_backward(grad, load_tile(inputs.passed, at, TILE), slope, ACTIVATION)
        elif ACTIVATION is not None:
            v = centred * scale + shift
            if SCALED and not ACTIVATION_FIRST:
                v *= image_scale
            if inputs.residual is not None:
                v += load_strided_tile(inputs.residual, inputs.residual_strides, at, TILE, RESIDUAL_ACCESS)
            if SUM_SLOPES:
                term = slope_gradient(grad, v)
                slope_total += tl.where(at.summed, term, 0.0) if TILE.view == PADDED_COLUMN_MAJOR else term
            grad = activation_backward(grad, v, slope, ACTIVATION)

        if grad_residual is not None:
            store_tile(grad_residual, at, grad, TILE)
        dz = grad * image_scale if SCALED and not ACTIVATION_FIRST else grad
        if grad_input is not None:
            unscaled = dz - mean_dz - centred * projection if SUBTRACT_MEANS else dz
            store_tile(grad_input, at, unscaled * scale, TILE)
        if SUM:
            if TILE.view == PADDED_COLUMN_MAJOR:  # In other views, dz is already zero where it is not summed.
                dz, centred = tl.where(at.summed, dz, 0.0), tl.where(at.summed, centred, 0.0)
            dz_total += dz
            dz_centred_total += dz * centred
    return Sums(
        dz=sum_columns(strip, dz_total, TILE),
        dz_centred=sum_columns(strip, dz_centred_total, TILE),
        slope=sum_columns(strip, slope_total, TILE),
    )
