// The body of the kernels that work along each pixel's channels: LRN, softmax and cross-entropy.
//
// A block owns all channels of `block_pixels` consecutive pixels of one image. Each pixel goes to one team
// of neighbouring threads (see numeric.cuh), and the op decides how a team divides the channels. With teams
// of 4 in a block of 128:
//
//     thread        0 1 2 3   4 5 6 7   ...   124 125 126 127
//     rank          0 1 2 3   0 1 2 3          0   1   2   3
//     iteration 0   pixel 0   pixel 1            pixel 31
//     iteration 1   pixel 32  pixel 33           pixel 63
//
// Normally the tiles are staged in shared memory (see tile.cuh), and each element is read or written once in
// global memory. With too many channels for that, the op works on the tensors themselves, and its repeated
// reads rely on the cache.

#include "common/tile.cuh"

// per_pixel_plan.py fills it in.
struct PixelTiling {
    Long plane_size;
    INT channels, block_pixels;
    Divisor blocks_per_image;
    INT team_size;
    INT staged;                     // whether the tiles pass through shared memory
    Staging first, second, output;  // An op with fewer tensors ignores the others.
};

// A thread, as one of the team that works on a pixel.
struct TeamMember {
    int rank, team_size, team_shift;
    int channels;  // 0 if the team is past the block's last pixel
};

// The pixels of one tile. Tiles are numbered through the whole batch.
template <class Index>
struct PixelRange {
    Index image;
    Long first_pixel;  // in that image
    int pixels;

    INLINE PixelRange(const PixelTiling& tiling, Index tile) : image(tile) {
        first_pixel = Long(tiling.blocks_per_image.divmod(image)) * tiling.block_pixels;
        pixels = min_of<Long>(tiling.block_pixels, tiling.plane_size - first_pixel);
    }
};

// Deals `pixels` pixels out to the teams, and calls `visit(member, p)` for each. A warp's lanes all make the
// same number of calls, so `visit` may shuffle. A team has `1 << shift` threads.
template <class Visit>
INLINE void for_each_team(const PixelTiling& tiling, int shift, int pixels, Visit visit) {
    const int channels = tiling.channels, team_size = tiling.team_size;
    const int rank = threadIdx.x & (team_size - 1);
    // `thread & -WARP` is the warp's first lane, so the whole warp goes on while any lane has a pixel.
#pragma unroll 1
    for (int thread = threadIdx.x; (thread & -WARP) >> shift < pixels; thread += blockDim.x) {
        const int p = thread >> shift;
        visit(TeamMember{rank, team_size, shift, p < pixels ? channels : 0}, p);
    }
}

// Calls `op(member, first, second, output)` for each of the block's pixels, where the last three are views
// that start at that pixel. INPUTS is 1 only for the overload below.
template <int INPUTS = 2, class First, class Second, class Output, class Op>
INLINE void for_each_pixel(const First* first, const Second* second, Output* output,
                           const PixelTiling& tiling, Op op) {
    const PixelRange<int> range(tiling, blockIdx.x);
    const int image = range.image, pixels = range.pixels, channels = tiling.channels;
    const Long first_pixel = range.first_pixel;

    const auto run = [&](auto first_view, auto second_view, auto output_view) {
        for_each_team(tiling, log2_of(tiling.team_size), pixels, [&](const TeamMember& member, int p) {
            op(member, first_view.from_pixel(p), second_view.from_pixel(p), output_view.from_pixel(p));
        });
    };
    if (!tiling.staged) {
        run(global_view(first, tiling.first.strides, image, 0, first_pixel),
            global_view(second, tiling.second.strides, image, 0, first_pixel),
            global_view(output, tiling.output.strides, image, 0, first_pixel));
        return;
    }
    const Tile<First> first_tile(first, tiling.first, image, 0, first_pixel, channels, pixels);
    const Tile<Second> second_tile(second, tiling.second, image, 0, first_pixel, channels, pixels);
    first_tile.load(first);
    if constexpr (INPUTS == 2) second_tile.load(second);
    const Tile<Output> output_tile(output, tiling.output, image, 0, first_pixel, channels, pixels);
    finish_copies();
    __syncthreads();
    run(first_tile.view(), second_tile.view(), output_tile.view());
    __syncthreads();
    output_tile.store(output);
}

// The same for an op with one input: it calls `op(member, input, output)`. The input also stands in for the
// second one, which is never loaded.
template <class Input, class Output, class Op>
INLINE void for_each_pixel(const Input* input, Output* output, const PixelTiling& tiling, Op op) {
    const auto without_second = [&](const TeamMember& member, auto input_view, auto, auto output_view) {
        op(member, input_view, output_view);
    };
    for_each_pixel</*INPUTS=*/1>(input, /*second=*/input, output, tiling, without_second);
}
