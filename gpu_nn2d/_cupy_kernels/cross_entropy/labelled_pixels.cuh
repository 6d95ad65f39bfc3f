// Gives each pixel's logits and its label to a team of threads, as common/per_pixel.cuh does for softmax.
//
// The labels are staged beside the logits, as a tile of one channel. Loaded one by one, they would cost a
// thread a round trip to memory for each of its pixels. Tiles know only floating-point types, so a label's
// bits travel as a double.

#include "common/per_pixel.cuh"

using LabelBits = double;

// plan.py fills it in. The tiling's tensors are the logits, the labels and, in backward, the gradient.
struct LabelledTiling {
    PixelTiling tiling;
    Long tile_count;
    INT block_tiles;  // how many consecutive tiles a block takes
    INT team_shift;   // log2 of the team's size, which the compiler would compute again for each pixel
    AlignedCopy x_copy, label_copy, output_copy;
};

// Calls `op(member, pixel, label, x, output)` for each of the block's pixels. `pixel` is counted through the
// whole batch, and the last two are views that start at it. Unless WRITES is set, `output` is not to be used.
template <bool WRITES, class T, class Op>
INLINE void for_each_labelled_pixel(const T* x, const LabelBits* labels, T* output,
                                    const LabelledTiling& plan, Op op) {
    const PixelTiling& tiling = plan.tiling;
    const Long first_tile = Long(blockIdx.x) * plan.block_tiles;
    const int tiles = min_of<Long>(plan.block_tiles, plan.tile_count - first_tile);
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
        const auto [image, first_pixel, pixels] = PixelRange<Long>(tiling, first_tile + i);
        const Long start = image * tiling.plane_size + first_pixel;
        const auto run = [&, count = pixels](auto x_view, auto label_view, auto output_view) {
            for_each_team(tiling, plan.team_shift, count, [&](const TeamMember& member, int p) {
                // A team beyond the last pixel gets that pixel's label.
                const Long label = label_view.read_bits(label_view.from_pixel(min_of(p, count - 1)).start);
                op(member, start + p, label, x_view.from_pixel(p), output_view.from_pixel(p));
            });
        };
        if (!tiling.staged) {
            run(global_view(x, tiling.first.strides, image, 0, first_pixel),
                global_view(labels, tiling.second.strides, image, 0, first_pixel),
                global_view(output, tiling.output.strides, image, 0, first_pixel));
            continue;
        }
        const Tile<T> x_tile(x, tiling.first, image, 0, first_pixel, tiling.channels, pixels);
        const Tile label_tile(labels, tiling.second, image, 0, first_pixel, /*channels=*/1, pixels);
        if (plan.x_copy.applies) x_tile.load_aligned(x, plan.x_copy);
        else x_tile.load(x);
        if (plan.label_copy.applies) label_tile.load_aligned(labels, plan.label_copy);
        else label_tile.load(labels);
        const Tile<T> output_tile(output, tiling.output, image, 0, first_pixel, tiling.channels, pixels);
        finish_copies();
        __syncthreads();
        run(x_tile.view(), label_tile.view(), output_tile.view());
        __syncthreads();
        if constexpr (WRITES) {
            if (plan.output_copy.applies) output_tile.store_aligned(output, plan.output_copy);
            else output_tile.store(output);
            __syncthreads();  // The next tile's input may lie where this output does.
        }
    }
}
