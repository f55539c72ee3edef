"""FlashAssign for Hopper: the copy engine feeds a ring of stages, and warpgroups multiply.

One block stays on each multiprocessor. Its last warpgroup is the *producer*: a single thread of
it asks for the stages of centers in the order that they will be needed. The others are
*consumers*, each with 64 rows. While one sifts its scores, the tensor cores work for another.
A launch may have fewer consumers than the registers allow, to spread few rows over the card.

Each place in the ring has two barriers: `full` flips when its bytes have landed, and `empty` when
every consumer thread is done with them. A *turn* is a place and the phase to wait for there.
"""

from typing import Any

from numba import float32, int32, uint32

from flashkm_numba.gpu import ptx
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Batch, device, specialized
from flashkm_numba.gpu.kernels.doubts import Doubts
from flashkm_numba.gpu.kernels.screen import NOTES, loading, sifting
from flashkm_numba.gpu.kernels.screen_jobs import BEST, SCHEDULING, Job, Operands
from flashkm_numba.gpu.kernels.top_two import TRACKER_SIZE
from flashkm_numba.gpu.kernels.warp import ALL_LANES
from flashkm_numba.gpu.tiles import Screen
from flashkm_numba.interface import Array

_PRODUCER_REGISTERS = 24
_MOST_PREFETCHED = 1 << 18  # bytes of rows; more would push other blocks' rows out of L2


@specialized
def hopper_kernel(screen: Screen, kind: int) -> Any:
    count_jobs, find_job, visited = SCHEDULING[kind]
    find_rows, load_fragments, start_scores = loading(screen, kind)
    begin_rows, absorb_scores, finish_rows = sifting(screen, kind)
    start_multiply, wait_for_multiply = ptx.warpgroup_multiply(screen.width, screen.depth)
    n_scores, n_words, depth = screen.n_scores, screen.n_words, screen.depth
    n_stages, stage_words, resident = screen.n_stages, screen.stage_words, screen.resident
    stage_bytes, in_order = 4 * screen.stage_words, kind == BEST
    pool = 65536 // screen.threads // 8 * 8 * (screen.threads // 128) - _PRODUCER_REGISTERS
    give_registers = ptx.set_registers(_PRODUCER_REGISTERS, more=False)
    take_registers = ptx.set_registers(pool // (screen.n_warps // 4) // 8 * 8, more=True)

    @device
    def full(ring: int, place: int) -> int:
        return uint32(ring + n_stages * stage_bytes + 16 * place)

    @device
    def empty(ring: int, place: int) -> int:
        return uint32(full(ring, place) + 8)

    @device
    def next_turn(place: int, phase: int) -> tuple[int, int]:
        wraps = place == n_stages - 1
        return int32(0 if wraps else place + 1), int32(phase ^ 1 if wraps else phase)

    @device
    def prefetch_rows(
        operands: Operands, doubts: Doubts, batch: Batch, index: int, job: Job
    ) -> None:
        """The ring can hold many short jobs, and rows fetched so far ahead would not stay in L2."""
        n_in_ring = uint32(n_stages) // uint32(
            (job.end_panel - job.first_panel) * operands.n_chunks
        )
        if n_in_ring > 2:
            index = max(int32(index - (n_in_ring - 2) * cuda.gridDim.x), int32(cuda.blockIdx.x))
            job = find_job(operands, doubts, batch, index)
        row_words = operands.n_chunks * (depth // 2)
        n_bytes = min(4 * job.n_rows * row_words, _MOST_PREFETCHED)
        ptx.bulk_prefetch(ptx.global_address(operands.words, job.first * row_words), n_bytes)
        if job.n_rows > 1:  # whole pairs of rows, as the engine works in units of 16 bytes
            info = ptx.global_address(operands.row_info, 2 * (job.first & -2))
            ptx.bulk_prefetch(info, 8 * (job.n_rows & -2))

    @device
    def send_panel(
        operands: Operands, panel: int, ring: int, place: int, phase: int
    ) -> tuple[int, int]:
        stage = int32(panel * operands.n_chunks)
        while stage < int32((panel + 1) * operands.n_chunks):
            ptx.barrier_wait(empty(ring, place), phase)
            ptx.barrier_expect(full(ring, place), stage_bytes)
            source = ptx.global_address(operands.panels, stage * stage_words)
            ptx.bulk_copy(ring + place * stage_bytes, source, stage_bytes, full(ring, place))
            place, phase = next_turn(place, phase)
            stage = int32(stage + 1)
        return place, phase

    @device
    def produce(operands: Operands, doubts: Doubts, batch: Batch, ring: int) -> None:
        place, phase = int32(0), int32(1)  # a fresh barrier lets a wait for phase 1 pass
        index = int32(cuda.blockIdx.x)
        while index < count_jobs(operands, doubts):
            job = find_job(operands, doubts, batch, index)
            if in_order and job.first_panel < job.end_panel:
                prefetch_rows(operands, doubts, batch, index, job)
            panel = job.first_panel
            while panel < job.end_panel:
                place, phase = send_panel(
                    operands, visited(operands, job, panel), ring, place, phase
                )
                panel = int32(panel + 1)
            index = int32(index + cuda.gridDim.x)

    @device
    def take_fragments(upcoming: Array, fragments: Array, zero: int) -> None:
        """A plain copy would be moved in between the wgmmas, or right behind the loads."""
        for r in range(2):
            for i in range(n_words):
                fragments[r, i] = ptx.opaque_copy(upcoming[r, i], zero)

    @device
    def multiply_panel(
        operands: Operands, notes: Array, upcoming: Array, fragments: Array, scores: Array,
        ring: int, place: int, phase: int,
    ) -> tuple[int, int]:  # fmt: skip
        """Go through a panel's stages, the first of which has landed.

        Long rows don't fit in registers, so each chunk of them is fetched during the one before.
        """
        chunk = int32(0)
        while True:
            if not resident:
                take_fragments(upcoming, fragments, chunk >> 31)
            start_multiply(scores, fragments, uint32(ring + place * stage_bytes))
            if not resident:
                chunk = int32(chunk + 1 if chunk + 1 < operands.n_chunks else 0)
                load_fragments(operands, notes, chunk, upcoming)
            wait_for_multiply(scores)
            # Each lane vouches for its own reads, which are of a panel's first stage alone.
            lanes_read = resident or chunk == 1
            if lanes_read or cuda.laneid == 0:
                ptx.barrier_arrive(empty(ring, place), 1 if lanes_read else 32)
            place, phase = next_turn(place, phase)
            if chunk == 0:
                return place, phase
            ptx.barrier_wait(full(ring, place), phase)

    @device
    def fetch_job(
        operands: Operands, doubts: Doubts, batch: Batch, index: int, notes: Array, upcoming: Array
    ) -> tuple[Job, int]:
        """The next job with any panels, whose rows start to load, and the index after it."""
        job = Job(int32(0), int32(0), int32(0), int32(0), int32(0), int32(0))
        while job.first_panel == job.end_panel and index < count_jobs(operands, doubts):
            job, index = find_job(operands, doubts, batch, index), int32(index + cuda.gridDim.x)
        if job.first_panel != job.end_panel:
            find_rows(operands, doubts, job, notes)
            load_fragments(operands, notes, 0, upcoming)
        else:  # or the old values would have to keep their registers until now
            for r in range(2):
                for i in range(n_words):
                    upcoming[r, i] = 0
        return job, index

    @device
    def consume(operands: Operands, doubts: Doubts, batch: Batch, shared: Array, ring: int) -> None:
        notes = cuda.local.array((2, NOTES), int32)
        upcoming = cuda.local.array((2, n_words), uint32)
        fragments = cuda.local.array((2, n_words), uint32)
        scores = cuda.local.array((2, n_scores), float32)
        tracker = cuda.local.array((2, TRACKER_SIZE), int32)
        place, phase = int32(0), int32(0)
        job, index = fetch_job(operands, doubts, batch, int32(cuda.blockIdx.x), notes, upcoming)
        while job.first_panel != job.end_panel:
            panel = job.first_panel
            begin_rows(operands, doubts, job, tracker)
            if resident:
                take_fragments(upcoming, fragments, panel >> 31)
            while True:
                ptx.barrier_wait(full(ring, place), phase)
                start_scores(shared, place * stage_words, notes, scores)
                place, phase = multiply_panel(
                    operands, notes, upcoming, fragments, scores, ring, place, phase
                )
                if int32(panel + 1) == job.end_panel:
                    break
                absorb_scores(operands, doubts, job, panel, scores, tracker)
                panel = int32(panel + 1)
            # Resident rows are done with, so the next ones travel while the scores are sifted.
            if resident:
                following, index = fetch_job(operands, doubts, batch, index, notes, upcoming)
            absorb_scores(operands, doubts, job, panel, scores, tracker)
            finish_rows(operands, doubts, job, tracker)
            if not resident:
                following, index = fetch_job(operands, doubts, batch, index, notes, upcoming)
            job = following

    @cuda.jit(launch_bounds=(screen.threads, 1))
    def flash_assign_hopper(operands: Operands, doubts: Doubts, batch: Batch) -> None:
        shared = cuda.shared.array(0, uint32)
        ring, n_consuming = ptx.shared_address(shared, 0), int32(cuda.blockDim.x - 128)
        if cuda.threadIdx.x == 0:
            for place in range(n_stages):
                ptx.barrier_init(full(ring, place), 1)
                ptx.barrier_init(empty(ring, place), n_consuming)
            ptx.copy_engine_fence()
        cuda.syncthreads()
        # The shuffle shows the compiler that a warp's lanes all take the same branch.
        if cuda.shfl_sync(ALL_LANES, cuda.threadIdx.x, 0) >= n_consuming:
            give_registers()
            if cuda.threadIdx.x == n_consuming:
                produce(operands, doubts, batch, ring)
        else:
            take_registers()
            consume(operands, doubts, batch, shared, ring)

    return flash_assign_hopper
