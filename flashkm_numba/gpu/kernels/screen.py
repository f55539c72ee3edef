"""The steps of FlashAssign on tensor cores that do not depend on the card.

A row's *score* for a center is |x|^2 / 2 + |c|^2 / 2 - x.c of their float16 versions. It starts as
the two norms and the tensor cores add the rest. Four neighboring lanes, a *quad*, share a row:
each holds a quarter of its features (`fragments`) and a quarter of a panel's `scores`.

The kinds of pass differ in their jobs (`screen_jobs`), and in what they keep of the scores.
"""

from functools import cache
from typing import Any

from numba import int32, int64, uint32

from flashkm_numba.bits import bits_float32, float32_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.doubts import Doubts
from flashkm_numba.gpu.kernels.screen_best import keeping_best
from flashkm_numba.gpu.kernels.screen_candidates import listing_candidates
from flashkm_numba.gpu.kernels.screen_gaps import noting_gaps
from flashkm_numba.gpu.kernels.screen_jobs import (
    BEST,
    BEST_IN_REACH,
    CANDIDATES,
    GAPS,
    Job,
    Operands,
    placing,
)
from flashkm_numba.gpu.ptx import load2, load4
from flashkm_numba.gpu.tiles import Screen
from flashkm_numba.interface import Array

# A thread's notes on each of its rows, in a local array `notes[n_rows, NOTES]` of int32.
ROW, NORM = 0, 1
NOTES = 2


@cache
def loading(screen: Screen, kind: int) -> tuple[Any, Any, Any]:
    """`find_rows`, `load_fragments` and `start_scores`: all that comes before a multiply."""
    n_rows, n_scores, n_words = screen.thread_rows, screen.n_scores, screen.n_words
    depth, vector, resident = screen.depth, screen.vector, screen.resident
    bias_word, load = screen.width * depth // 2, load4 if vector == 4 else load2
    of_doubts, reordered = kind == CANDIDATES, kind != BEST
    _, place_in_job = placing(screen)

    @device
    def find_rows(operands: Operands, doubts: Doubts, job: Job, notes: Array) -> None:
        for r in range(n_rows):
            row = place_in_job(job, r)
            if of_doubts:
                row = uint32(doubts.queue[row, 0])
            elif reordered:
                row = uint32(operands.order[row])
            notes[r, ROW] = row
            notes[r, NORM] = float32_bits(load2(operands.row_info, 2 * int64(row))[0])

    @device
    def load_fragments(operands: Operands, notes: Array, chunk: int, fragments: Array) -> None:
        for r in range(n_rows):
            row = uint32(notes[r, ROW])
            piece = row if resident else row * uint32(operands.n_chunks) + uint32(chunk)
            first = int64(piece) * (depth // 2) + int32(cuda.laneid & 3) * vector
            for i in range(n_words // vector):
                words = load(operands.words, first + 4 * i * vector)
                for j in range(vector):
                    fragments[r, i * vector + j] = words[j]

    @device
    def start_scores(shared: Array, stage_word: int, notes: Array, scores: Array) -> None:
        for i in range(n_scores // 4):
            biases = load4(shared, int32(stage_word + bias_word + 4 * (cuda.laneid & 3)) + 16 * i)
            for j in range(4):
                for r in range(n_rows):
                    scores[r, 4 * i + j] = bits_float32(biases[j]) + bits_float32(notes[r, NORM])

    return find_rows, load_fragments, start_scores


def sifting(screen: Screen, kind: int) -> tuple[Any, Any, Any]:
    """`begin_rows` before a job, `absorb_scores` after each panel, and `finish_rows` at the end.

    In between, they keep what they like in a thread's `tracker[n_rows, TRACKER_SIZE]` of int32.
    """
    if kind == CANDIDATES:
        return listing_candidates(screen)
    if kind == GAPS:
        return noting_gaps(screen)
    return keeping_best(screen, skipping=kind == BEST_IN_REACH)
