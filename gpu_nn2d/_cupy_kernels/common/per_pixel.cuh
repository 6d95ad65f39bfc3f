// The frame of the ops that work along each pixel's channels: LRN and softmax.

#include "common/tile.cuh"

struct PixelTiling {
    Long pixels;
    INT channels, block_pixels;
    Divisor pieces;  // blocks along an image
    INT team;        // neighbouring threads that share a pixel
    INT staged;      // whether tiles pass through shared memory
    Staging first, second, output;
};

// One thread's place among those that share a pixel. `channels` is 0 for a team with no pixel.
struct Member {
    int rank, team, channels;
};

// A block owns all channels of some pixels of one image. It calls `op(member, first, second, output)`
// with views of one pixel, in whole warps. Staged, it reads and writes each element once; otherwise
// `op` works on the tensors themselves, and reads again from cache.
template <int INPUTS, class First, class Second, class Output, class Op>
INLINE void each_pixel(const First* first, const Second* second, Output* output, const PixelTiling& t,
                       Op op) {
    int image = blockIdx.x;
    const Long start = Long(t.pieces.split(image)) * t.block_pixels;
    const int pixels = least<Long>(t.block_pixels, t.pixels - start), channels = t.channels, team = t.team;

    const auto run = [&](auto first_view, auto second_view, auto output_view) {
        const int shift = log2_of(team), rank = threadIdx.x & (team - 1);
#pragma unroll 1
        for (int thread = threadIdx.x; (thread & -WARP) >> shift < pixels; thread += blockDim.x) {
            const int p = thread >> shift;
            op(Member{rank, team, p < pixels ? channels : 0}, first_view.from(p), second_view.from(p),
               output_view.from(p));
        }
    };
    if (!t.staged) {
        run(global_view(first, t.first.strides, image, 0, start),
            global_view(second, t.second.strides, image, 0, start),
            global_view(output, t.output.strides, image, 0, start));
        return;
    }
    const Tile<First> first_tile(first, t.first, image, 0, start, channels, pixels);
    const Tile<Second> second_tile(second, t.second, image, 0, start, channels, pixels);
    first_tile.fetch(first);
    if constexpr (INPUTS == 2) second_tile.fetch(second);
    const Tile<Output> output_tile(output, t.output, image, 0, start, channels, pixels);
    finish_copies();
    __syncthreads();
    run(first_tile.view(), second_tile.view(), output_tile.view());
    __syncthreads();
    output_tile.flush(output);
}
