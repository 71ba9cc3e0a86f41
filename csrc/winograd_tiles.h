// The tiles of the Winograd kernel's forward pass: their micro-kernel, and how patches are dealt out to them.
#pragma once

#include <algorithm>
#include <vector>

#include "boxes.h"
#include "gemm_tiles.h"
#include "tile.h"
#include "winograd_cover.h"
#include "winograd_planes.h"

FSCONV_TARGET_BEGIN

// A part of one panel's K, at one point.
struct TermBlock {
  const float* planes;       // at the block's first K step
  const float* weights;      // of term 0, at the same step
  const Index* term_shifts;  // in the planes
  float* sums;
  Range terms;  // which entries of a tile's list of live terms
  Index steps, max_sum_length;
  Index width, panel_term_stride;
  bool is_first;  // the later blocks add to the sums
};

// The tile of the implicit GEMM, with shorter sums and without its epilogue.
template <int kRows, int kColumns, Kernel kKernel>
struct WinogradTile {
  static void run(const TilePixels& tile, const TermBlock& block, InlineFetch& shared_fetch) {
    InlineFetch fetch = shared_fetch;  // a copy stays in registers
    const float* patches[kRows];
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      patches[i] = block.planes + tile.in[i];
      prefetch_for_writing<kColumns>(block.sums + tile.out[i]);
    }
    Vec sums[kRows][kColumns] = {};
    alignas(64) float totals[kRows][kColumns][kLanes];
    clear(totals);

    const Index width = block.width;
    const Index max_length = block.max_sum_length;
    const int* const terms_end = tile.live.taps + std::min<Index>(tile.live.count, block.terms.end);
    Index summed = 0;  // K steps since the sums were last zero
    for (const int* term = tile.live.taps + block.terms.begin; term < terms_end; ++term) {
      const float* weights = block.weights + *term * block.panel_term_stride;
      Index offset = block.term_shifts[*term];
      for (Index left = block.steps; left > 0; left -= max_length) {
        const Index length = std::min(left, max_length);
        if (summed + length > max_length) {
          move_to_totals(sums, totals);
          summed = 0;
        }
        summed += length;
        const Index end = offset + length;
        do {
          multiply_add<kRows, kColumns, kKernel>(sums, ShiftedRows<kRows>{patches, offset}, weights);
          fetch.advance();
          weights += width;
        } while (++offset != end);
      }
    }
    shared_fetch = fetch;

    const bool is_first = block.is_first;
    float* const all_sums = block.sums;
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* const out = all_sums + tile.out[i];
      FSCONV_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const Vec value = sums[i][j] + load(totals[i][j]);
        store(out + j * kLanes, is_first ? value : value + load(out + j * kLanes));
      }
    }
  }
};

// The patches at which each point is needed and each term is live.
struct TermLiveness {
  std::vector<Box> of_point, of_term;
  std::vector<Index> edges[3];  // along each axis, where any of those boxes begins or ends

  TermLiveness(const WinogradCover& cover, const PatchGrid& grid) {
    for (const Point& point : cover.points) of_point.push_back(grid.needing(point));
    for (const WinogradTerm& term : cover.terms) of_term.push_back(grid.live(term));
    for (int i = 0; i < 3; ++i) {
      for (const std::vector<Box>* boxes : {&of_point, &of_term}) {
        for (const Box& box : *boxes) {
          for (Index edge : {box[i + 1].begin, box[i + 1].end}) {
            if (!std::count(edges[i].begin(), edges[i].end(), edge)) edges[i].push_back(edge);
          }
        }
      }
      std::sort(edges[i].begin(), edges[i].end());
    }
  }
};

// A slab has too few patches to fill whole tiles at each border. So patches with the same live terms only
// come one after another, and a tile runs the terms that are live at any of its patches. The planes have
// zeros for the others.
class PatchTiles {
 public:
  Index count() const { return first_tile_.back(); }
  const TilePixels* begin(int point) const { return tiles_.data() + first_tile_[point]; }
  const TilePixels* end(int point) const { return tiles_.data() + first_tile_[point + 1]; }

  // `inputs` and `sums` give the strides from patch to patch.
  void deal(const WinogradCover& cover, const TermLiveness& liveness, const Box& slab, const View& inputs,
            const View& sums, int tile_rows) {
    list_regions(liveness, slab, inputs, sums);
    const Index max_tiles = ceil_div(volume(slab), tile_rows);
    tiles_.resize(max_tiles * cover.points.size());
    live_terms_.resize(max_tiles * cover.terms.size());
    first_tile_.assign(1, 0);
    TilePixels* tile = tiles_.data();
    int* list = live_terms_.data();
    for (size_t point = 0; point < cover.points.size(); ++point) {
      const Range terms = cover.points[point].terms;
      needed_.clear();
      Index patches = 0;
      for (const Region& region : regions_) {
        if (terms.size() == 0 || !region.lies_in(liveness.of_point[point])) continue;
        needed_.push_back(&region);
        patches += region.patches.size();
      }

      const Index tiles = ceil_div(patches, tile_rows);
      const Region* const* region = needed_.data();
      Index next = tiles ? (*region)->patches.begin : 0;
      for (Index index = 0; index < tiles; ++index, ++tile) {
        tile->count = patches / tiles + (index < patches % tiles);
        const Region* const* first_region = region + (next == (*region)->patches.end);
        for (int row = 0; row < tile->count; ++row, ++next) {
          if (next == (*region)->patches.end) next = (*++region)->patches.begin;
          tile->in[row] = patches_[next].in;
          tile->out[row] = patches_[next].out;
        }
        tile->live = {list, 0};
        for (Index term = terms.begin; term < terms.end; ++term) {
          auto has_term = [&](const Region* part) { return part->lies_in(liveness.of_term[term]); };
          if (std::any_of(first_region, region + 1, has_term)) list[tile->live.count++] = term;
        }
        list += tile->live.count;
      }
      first_tile_.push_back(tile - tiles_.data());
    }
  }

 private:
  struct Patch {
    Index in, out;
  };

  // A box of patches with the same live terms.
  struct Region {
    Triple corner;
    Range patches;  // in `patches_`

    bool lies_in(const Box& box) const {
      return contains(box[1], corner[0]) && contains(box[2], corner[1]) && contains(box[3], corner[2]);
    }
  };

  void list_regions(const TermLiveness& liveness, const Box& slab, const View& inputs, const View& sums) {
    for (int i = 0; i < 3; ++i) {
      const std::vector<Index>& edges = liveness.edges[i];
      segments_[i].clear();
      for (size_t edge = 1; edge < edges.size(); ++edge) {
        const Range segment = overlap({edges[edge - 1], edges[edge]}, slab[i + 1]);
        if (segment.size() > 0) segments_[i].push_back(segment);
      }
    }
    regions_.clear();
    patches_.clear();
    for (const Range& widths : segments_[2]) {
      for (const Range& heights : segments_[1]) {
        for (const Range& depths : segments_[0])
          add_region({slab[0], depths, heights, widths}, slab, inputs, sums);
      }
    }
  }

  void add_region(const Box& box, const Box& slab, const View& inputs, const View& sums) {
    const Index first = patches_.size();
    regions_.push_back({{box[1].begin, box[2].begin, box[3].begin}, {first, first + volume(box)}});
    for (Index n = 0; n < box[0].size(); ++n) {
      for (Index d = box[1].begin - slab[1].begin; d < box[1].end - slab[1].begin; ++d) {
        for (Index h = box[2].begin - slab[2].begin; h < box[2].end - slab[2].begin; ++h) {
          for (Index w = box[3].begin - slab[3].begin; w < box[3].end - slab[3].begin; ++w) {
            patches_.push_back({inputs.offset(n, d, h, w), sums.offset(n, d, h, w)});
          }
        }
      }
    }
  }

  std::vector<Range> segments_[3];
  std::vector<Region> regions_;
  std::vector<const Region*> needed_;
  std::vector<Patch> patches_;
  std::vector<TilePixels> tiles_;
  std::vector<Index> first_tile_;  // of each point
  std::vector<int> live_terms_;
};

FSCONV_TARGET_END
