"""A convolution of images that are split over a square grid of ranks, checked against the whole.

mpirun -n 16 python halo_convolution.py
"""

import math

import numpy as np

import oxccl

CLOCKWISE = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]
TILE_HEIGHT, TILE_WIDTH = 6, 7
REACH_Y, REACH_X = 1, 2


def convolve(padded: np.ndarray, filters: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(padded, filters.shape[2:], axis=(2, 3))
    return np.einsum("nchwyx,ocyx->nohw", windows, filters)


with oxccl.Communicator.from_env("cpu") as comm:
    side = math.isqrt(comm.size)
    if side * side != comm.size:
        raise SystemExit(f"{comm.size} ranks do not make a square")
    row, column = divmod(comm.rank, side)
    rows = slice(row * TILE_HEIGHT, (row + 1) * TILE_HEIGHT)
    columns = slice(column * TILE_WIDTH, (column + 1) * TILE_WIDTH)

    # Integers, so that the two results can be compared exactly.
    random = np.random.default_rng(0)
    images = random.integers(-99, 100, (2, 3, side * TILE_HEIGHT, side * TILE_WIDTH))
    filters = random.integers(-99, 100, (4, 3, 2 * REACH_Y + 1, 2 * REACH_X + 1))

    # Past the grid's edge there is no neighbour, and the border is filled with zeros.
    places = [(row + down, column + right) for down, right in CLOCKWISE]
    neighbours = [y * side + x if 0 <= y < side and 0 <= x < side else -1 for y, x in places]
    widths = [REACH_Y, REACH_Y, REACH_X, REACH_X]
    tile = images[:, :, rows, columns].copy()
    split = convolve(comm.halo_exchange(tile, neighbours, neighbours, widths, widths), filters)

    padded = np.pad(images, [(0, 0), (0, 0), (REACH_Y, REACH_Y), (REACH_X, REACH_X)])
    is_equal = np.array_equal(split, convolve(padded, filters)[:, :, rows, columns])
    equal_tiles = int(comm.all_reduce(np.array(int(is_equal))))
    if comm.rank == 0:
        print(f"{equal_tiles} of {comm.size} tiles equal the unsplit convolution")
    raise SystemExit(equal_tiles != comm.size)
