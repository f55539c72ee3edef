"""FlashAssign with `mma.sync`, for every card from the T4 up."""

from typing import Any

from numba import float32, int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Batch, device, specialized
from flashkm_numba.gpu.kernels.doubts import Doubts
from flashkm_numba.gpu.kernels.screen import NOTES, loading, sifting
from flashkm_numba.gpu.kernels.screen_jobs import SCHEDULING, Job, Operands
from flashkm_numba.gpu.kernels.top_two import TRACKER_SIZE
from flashkm_numba.gpu.ptx import (
    load4,
    load_matrices,
    mma_k8,
    mma_k16,
    start_copy4,
    store4,
    wait_for_copies,
)
from flashkm_numba.gpu.tiles import Screen
from flashkm_numba.interface import Array


@specialized
def mma_kernel(screen: Screen, kind: int) -> Any:
    """Each warp keeps its rows in registers, and the block shares each stage of centers.

    With two stages, the next one lands while this one is multiplied. With one, a block waits for
    its copies, and the other block on the multiprocessor fills the gap.
    """
    count_jobs, find_job, visited = SCHEDULING[kind]
    find_rows, load_fragments, start_scores = loading(screen, kind)
    begin_rows, absorb_scores, finish_rows = sifting(screen, kind)
    n_rows, n_scores, n_words = screen.thread_rows, screen.n_scores, screen.n_words
    stage_words, threads, resident = screen.stage_words, screen.threads, screen.resident
    ahead = screen.n_stages == 2
    has_k16, n_copies = screen.kind == "mma_k16", -(-stage_words // (4 * threads))

    @device
    def send_stage(
        operands: Operands, job: Job, panel: int, chunk: int, shared: Array, to: int
    ) -> None:
        stage = visited(operands, job, panel) * operands.n_chunks + chunk
        for i in range(n_copies):
            word = int32(4 * (i * threads + cuda.threadIdx.x))
            if word < stage_words and ahead:
                start_copy4(shared, to + word, operands.panels, stage * stage_words + word)
            elif word < stage_words:
                store4(shared, word, load4(operands.panels, stage * stage_words + word))

    @device
    def next_stage(
        operands: Operands, job: Job, panel: int, chunk: int, shared: Array, at: int
    ) -> int:
        """The word at which this stage starts, once it has landed. The last one started `at`."""
        at = int32(stage_words - at if ahead else 0)
        if not ahead or (panel == job.first_panel and chunk == 0):
            if not ahead:
                cuda.syncthreads()
            send_stage(operands, job, panel, chunk, shared, at)
        if ahead:
            wait_for_copies()
        cuda.syncthreads()
        wraps = chunk + 1 == operands.n_chunks
        if ahead and panel + wraps < job.end_panel:
            following = int32(0 if wraps else chunk + 1)
            send_stage(operands, job, int32(panel + wraps), following, shared, stage_words - at)
        return at

    @device
    def multiply_16x8x16(
        scores: Array, r: int, j: int, fragments: Array, word: int, b0: int, b1: int
    ) -> None:
        a0, a1 = fragments[r, word], fragments[r + 1, word]
        a2, a3 = fragments[r, word + 1], fragments[r + 1, word + 1]
        c = scores[r, j], scores[r, j + 1], scores[r + 1, j], scores[r + 1, j + 1]
        if has_k16:
            c = mma_k16(a0, a1, a2, a3, b0, b1, c[0], c[1], c[2], c[3])
        else:
            c = mma_k8(a0, a1, b0, c[0], c[1], c[2], c[3])
            c = mma_k8(a2, a3, b1, c[0], c[1], c[2], c[3])
        scores[r, j], scores[r, j + 1], scores[r + 1, j], scores[r + 1, j + 1] = c

    @device
    def multiply(scores: Array, fragments: Array, shared: Array, at: int) -> None:
        """One `load_matrices` brings 16 features of 16 centers, for all of the warp's rows."""
        lane_word = int32(at + (cuda.laneid >> 4) * (32 * n_words) + (cuda.laneid & 15) * 4)
        for step in range(n_words // 2):
            for i in range(n_scores // 4):
                b = load_matrices(shared, lane_word + 64 * (i * n_words + step))
                for pair in range(n_rows // 2):
                    multiply_16x8x16(scores, 2 * pair, 4 * i, fragments, 2 * step, b[0], b[1])
                    multiply_16x8x16(scores, 2 * pair, 4 * i + 2, fragments, 2 * step, b[2], b[3])

    @cuda.jit(launch_bounds=(threads, screen.blocks_per_multiprocessor))
    def flash_assign_mma(operands: Operands, doubts: Doubts, batch: Batch) -> None:
        shared = cuda.shared.array(0, uint32)
        notes = cuda.local.array((n_rows, NOTES), int32)
        fragments = cuda.local.array((n_rows, n_words), uint32)
        scores = cuda.local.array((n_rows, n_scores), float32)
        tracker = cuda.local.array((n_rows, TRACKER_SIZE), int32)
        n_chunks, at = 1 if resident else operands.n_chunks, int32(0)
        for index in range(cuda.blockIdx.x, count_jobs(operands, doubts), cuda.gridDim.x):
            job = find_job(operands, doubts, batch, index)
            if job.first_panel == job.end_panel:
                continue
            find_rows(operands, doubts, job, notes)
            begin_rows(operands, doubts, job, tracker)
            if resident:
                load_fragments(operands, notes, 0, fragments)
            for panel in range(job.first_panel, job.end_panel):
                for chunk in range(n_chunks):
                    if not resident:
                        load_fragments(operands, notes, chunk, fragments)
                    at = next_stage(operands, job, panel, chunk, shared, at)
                    if chunk == 0:
                        start_scores(shared, at, notes, scores)
                    multiply(scores, fragments, shared, at)
                absorb_scores(operands, doubts, job, panel, scores, tracker)
            finish_rows(operands, doubts, job, tracker)

    return flash_assign_mma
