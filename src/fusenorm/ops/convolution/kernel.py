"""A 3 x 3 convolution for Hopper, over any number of frames, that adds in cuDNN's order.

Each result has one fp32 accumulator. For each block of channels, and for each tap in time, height and width, it takes
that block's channels 16 at a time.

A program has four roles, which hand each other buffers in shared memory. One warp loads halos: a tile's pixels and
their neighbours, for one block of one frame. One loads the weights of each tap. Two groups of four warps multiply,
each for half of the tile's strips. A strip is 64 pixels in a line, and a tap reads it from the halo where it lies.

No operand passes through registers, and only `_release` lets a buffer be filled again.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ...kernels.spec import View
from . import tiling
from .tiling import Sizes

STRIP, PITCH, GROUPS, TAPS = map(gl.constexpr, (tiling.STRIP, tiling.PITCH, tiling.GROUPS, tiling.TAPS))
_view = gl.shared_memory_descriptor._reinterpret  # of the memory that starts where its first argument does


@gluon.jit
def convolution_kernel(
    out: "View",
    earlier_strip: "Any",
    earlier_margin: "Any",
    x_strip: "Any",
    x_margin: "Any",
    first_weights: "Any",
    last_weights: "Any",
    sizes: "Sizes",
    T: gl.constexpr,
) -> None:
    """The input's frames are those of `earlier`, and then x's. A descriptor copies pieces of one size only."""
    earlier, x, weights = (earlier_strip, earlier_margin), (x_strip, x_margin), (first_weights, last_weights)
    lines: gl.constexpr = T.halos * (GROUPS * T.strips + 2)
    halos = gl.allocate_shared_memory(x[0].dtype, [lines * PITCH // 8, 8, T.block], _swizzled(T.block))
    taps = ()  # type: Any
    for part in gl.static_range(len(T.filters)):
        taps += (gl.allocate_shared_memory(x[0].dtype, [T.taps, T.filters[part], T.block], _swizzled(T.block)),)
    halo_ring, tap_ring = _ring(T.halos), _ring(T.taps)
    gl.warp_specialize(
        [
            (_multiply, (out, halos, taps, halo_ring, tap_ring, sizes, 0, T)),
            (_multiply, (out, halos, taps, halo_ring, tap_ring, sizes, 1, T)),
            (_load_halos, (earlier, x, halos, halo_ring, sizes, T)),
            (_load_taps, (weights, taps, tap_ring, sizes, T)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )


@gluon.jit
def _load_halos(earlier: "Any", x: "Any", halos: "Any", ring: "Any", sizes: "Sizes", T: gl.constexpr) -> None:
    """The copy engine reads zeros outside a tensor, which is the padding."""
    lines: gl.constexpr = GROUPS * T.strips + 2
    count = 0
    for tile in range(gl.program_id(0), sizes.tiles, gl.num_programs(0)):
        _, sample, frame, line, pixel = _place(tile, sizes, T)
        line, pixel = line - sizes.padding[1], pixel - sizes.padding[2]
        for channel in range(0, sizes.channels, T.block):
            for dt in range(_first_frame(frame, sizes), sizes.depth):
                slot, filled = _acquire(ring, count, lines * PITCH * T.block * 2)
                read = frame + dt - sizes.padding[0]
                if read < sizes.earlier:
                    _load_halo(earlier, (sample, read, line, pixel, channel), halos, slot, filled, T)
                else:
                    _load_halo(x, (sample, read - sizes.earlier, line, pixel, channel), halos, slot, filled, T)
                count += 1


@gluon.jit
def _load_halo(source: "Any", corner: "Any", halos: "Any", slot: gl.tensor, filled: "Any", T: gl.constexpr) -> None:
    lines: gl.constexpr = GROUPS * T.strips + 2
    sample, frame, line, pixel, channel = corner
    for i in range(lines):
        for part in gl.static_range(2):
            place = _from_pixel(halos, (slot * lines + i) * PITCH + part * STRIP)
            place = _view(place, halos.dtype, source[part].block_shape, source[part].layout)
            at = [sample, frame, line + i, pixel + part * STRIP, channel]
            tma.async_copy_global_to_shared(source[part], at, filled, place)


@gluon.jit
def _load_taps(weights: "Any", taps: "Any", ring: "Any", sizes: "Sizes", T: gl.constexpr) -> None:
    count = 0
    for tile in range(gl.program_id(0), sizes.tiles, gl.num_programs(0)):
        first, _, frame, _, _ = _place(tile, sizes, T)
        for channel in range(0, sizes.channels, T.block):
            for tap in range(_first_frame(frame, sizes) * TAPS, sizes.depth * TAPS):
                slot, filled = _acquire(ring, count, T.width * T.block * 2)
                for part in gl.static_range(len(T.filters)):
                    place = _view(
                        taps[part].index(slot), taps[part].dtype, weights[part].block_shape, weights[part].layout
                    )
                    at = [tap, first + part * T.filters[0], channel]
                    tma.async_copy_global_to_shared(weights[part], at, filled, place)
                count += 1


@gluon.jit
def _multiply(
    out: "View",
    halos: "Any",
    taps: "Any",
    halo_ring: "Any",
    tap_ring: "Any",
    sizes: "Sizes",
    group: gl.tensor,
    T: gl.constexpr,
) -> None:
    parts: gl.constexpr = T.parts
    halo_count, tap_count = 0, 0
    for tile in range(gl.program_id(0), sizes.tiles, gl.num_programs(0)):
        first, sample, frame, line, pixel = _place(tile, sizes, T)
        sums = ()  # type: Any
        for i in gl.static_range(T.strips * parts):
            sums += (_zeros(T.filters[i % parts]),)
        for stage in range(gl.cdiv(sizes.channels, T.block) * (sizes.depth - _first_frame(frame, sizes))):
            corner = (_await(halo_ring, halo_count) * (GROUPS * T.strips + 2) + group * T.strips) * PITCH
            for tap in range(TAPS):
                slot = _await(tap_ring, tap_count)
                start = corner + tap // 3 * sizes.steps[0] + tap % 3 * sizes.steps[1]
                pending = ()  # type: Any
                for i in gl.static_range(T.strips * parts):
                    strip = _from_pixel(halos, start + i // parts * PITCH)
                    strip = _view(strip, halos.dtype, [STRIP, T.block], _swizzled(T.block))
                    weight = taps[i % parts].index(slot).permute((1, 0))
                    pending += (warpgroup_mma(strip, weight, sums[i], is_async=True),)
                # This tap's products go on. Those of the tap before it have ended.
                sums = _wait(pending, T.strips * parts)
                gl.thread_barrier()
                _release(tap_ring, tap_count - 1, (stage > 0) | (tap > 0))
                _release(halo_ring, halo_count - 1, (stage > 0) & (tap == 0))
                tap_count += 1
            halo_count += 1
        sums = _wait(sums, 0)
        gl.thread_barrier()
        _release(tap_ring, tap_count - 1, True)
        _release(halo_ring, halo_count - 1, True)
        for i in gl.static_range(T.strips * parts):
            place = first + i % parts * T.filters[0], sample, frame, line + group * T.strips + i // parts, pixel
            _store(out, sums[i], place, sizes)


@gluon.jit
def _zeros(FILTERS: gl.constexpr) -> gl.tensor:
    return gl.zeros([STRIP, FILTERS], gl.float32, _accumulators(FILTERS))


@gluon.jit
def _wait(sums: "Any", OUTSTANDING: gl.constexpr) -> "Any":
    if len(sums) == 1:
        return (warpgroup_mma_wait(OUTSTANDING, sums),)
    else:
        return warpgroup_mma_wait(OUTSTANDING, sums)


@gluon.jit
def _store(out: "View", sums: "Any", place: "Any", sizes: "Sizes") -> None:
    first, sample, frame, line, pixel = place
    layout: gl.constexpr = _for_storing(sums.shape[1])
    values = gl.convert_layout(gl.cast(sums, out.pointer.dtype.element_ty), layout)
    pixels = pixel + gl.arange(0, STRIP, gl.SliceLayout(1, layout))[:, None]
    filters = first + gl.arange(0, sums.shape[1], gl.SliceLayout(0, layout))[None, :]
    strides = out.strides.leading
    start = out.pointer + (gl.cast(sample, gl.int64) * strides[0] + gl.cast(frame, gl.int64) * strides[1])
    start += gl.cast(line, gl.int64) * strides[2]
    inside = (line < sizes.lines) & (pixels < sizes.pixels) & (filters < sizes.filters)
    gl.store(start + gl.cast(pixels, gl.int64) * strides[3] + filters, values, inside)


@gluon.jit
def _place(tile: gl.tensor, sizes: "Sizes", T: gl.constexpr) -> "Any":
    """A tile's first filter, sample, frame, line and pixel. Tiles that read the same pixels run at the same time."""
    across, along = gl.cdiv(sizes.filters, T.width), gl.cdiv(sizes.pixels, STRIP)
    down = gl.cdiv(sizes.lines, GROUPS * T.strips)
    first, tile = tile % across * T.width, tile // across
    frame, tile = tile % sizes.frames, tile // sizes.frames
    pixel, tile = tile % along * STRIP, tile // along
    return first, tile // down, frame, tile % down * (GROUPS * T.strips), pixel


@gluon.jit
def _first_frame(frame: gl.tensor, sizes: "Sizes") -> gl.tensor:
    """The first tap in time that does not read a frame of padding."""
    return gl.maximum(sizes.padding[0] - frame, 0)


@gluon.jit
def _from_pixel(halos: "Any", pixel: gl.tensor) -> "Any":
    """The tensor cores and the copy engine both swizzle by address, so a strip may start at any pixel."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return _view(halos, halos.dtype, [halos.shape[0] * 8, halos.shape[2]], plain).index(pixel)


@gluon.jit
def _ring(SLOTS: gl.constexpr) -> "Any":
    """For each of so many buffers, a barrier that says it is filled, and one that says both groups are done with it."""
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(free.index(slot), count=GROUPS)
    return filled, free


@gluon.jit
def _acquire(ring: "Any", count: gl.tensor, BYTES: gl.constexpr) -> "Any":
    """The slot for a ring's `count`th load, once it is free, and the barrier for that load."""
    filled, free = ring
    slot = count % free.shape[0]
    mbarrier.wait(free.index(slot), (count // free.shape[0] & 1) ^ 1)
    mbarrier.expect(filled.index(slot), BYTES)
    return slot, filled.index(slot)


@gluon.jit
def _await(ring: "Any", count: gl.tensor) -> gl.tensor:
    """The slot of a ring's `count`th load, once that has arrived."""
    filled, _ = ring
    slot = count % filled.shape[0]
    mbarrier.wait(filled.index(slot), count // filled.shape[0] & 1)
    return slot


@gluon.jit
def _release(ring: "Any", count: gl.tensor, condition: gl.tensor) -> None:
    """One thread does it for its group, so all of the group's warps must have finished reading."""
    _, free = ring
    mbarrier.arrive(free.index(gl.maximum(count, 0) % free.shape[0]), pred=condition)


@gluon.constexpr_function
def _swizzled(block: int) -> "Any":
    return gl.NVMMASharedLayout(2 * block, 16)


@gluon.constexpr_function
def _accumulators(filters: int) -> "Any":
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, filters, 16])


@gluon.constexpr_function
def _for_storing(filters: int) -> "Any":
    """Each thread has 8 filters in a row, and each warp the pixels whose sums it holds."""
    if filters < 32:
        return _accumulators(filters)
    further = [[0, 2**bit] for bit in range(5, filters.bit_length() - 1)]
    registers, lanes = [[0, 1], [0, 2], [0, 4], [8, 0], *further], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [tiling.STRIP, filters])
