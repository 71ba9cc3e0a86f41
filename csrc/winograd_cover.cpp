// The search for covers. It is the same for every instruction set.
#include "winograd_cover.h"

#include <atomic>
#include <bitset>
#include <map>
#include <memory>
#include <numeric>
#include <tuple>

#include "phases.h"

namespace fsconv {
namespace {

constexpr size_t kMaxTaps = 1024;
constexpr Index kMaxStep = 64, kMaxPhases = 4;
constexpr size_t kStepsPerAxis = 2;
constexpr size_t kBeamWidth = 24;

struct Level {
  int axis;
  Index step;

  // So many steps within one phase of `stride`.
  Triple times(Index count, const Triple& stride) const {
    Triple distance{};
    distance[axis] = count * step * stride[axis];
    return distance;
  }
};
using Levels = std::vector<Level>;

// The taps as the search sees them.
struct Taps {
  Phases phases;
  Triple in_stride{1, 1, 1}, out_stride{1, 1, 1};
  std::vector<Triple> cells;  // each tap's shift times the stride, plus its phase

  Taps(const Geometry& geometry, bool transposed) : phases(geometry, transposed), cells(geometry.offsets) {
    (transposed ? out_stride : in_stride) = geometry.stride;
    for (Triple& cell : cells) {
      for (int i = 0; i < 3; ++i) {
        const PhasedOffset split = split_offset(cell[i], geometry.stride[i], transposed);
        cell[i] = split.shift * geometry.stride[i] + split.phase;
      }
    }
  }

  bool has_output_phases() const { return product(out_stride) > 1; }
  Index output_phase(int tap) const { return has_output_phases() ? phases.of_tap[tap] : 0; }
  Triple input_offset(int tap) const {
    return has_output_phases() ? phases.unit_stride.offsets[tap] : cells[tap];
  }
};

Triple operator+(const Triple& a, const Triple& b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2]}; }

// ---- The algorithms along one level ----

// A signed sum of one or two values along a level: value[first] + sign * value[first + distance].
struct Pair {
  Index first, distance;
  float sign;  // zero if there is only one value
};

struct Product {
  int point;
  Pair inputs;
  std::array<float, 3> tap_factors;
};

// The table in winograd_cover.h, by the length of the run less one. Signs have moved to the taps.
const std::vector<Product> kProducts[] = {
    {{0, {0, 0, 0}, {1}}, {3, {1, 0, 0}, {1}}},
    {{0, {0, 1, -1}, {1, 0}}, {1, {1, 0, 0}, {1, 1}}, {3, {1, 1, -1}, {0, -1}}},
    {{0, {0, 2, -1}, {1, 0, 0}},
     {1, {1, 1, 1}, {0.5, 0.5, 0.5}},
     {2, {1, 1, -1}, {-0.5, 0.5, -0.5}},
     {3, {1, 2, -1}, {0, 0, -1}}},
};
constexpr Pair kPointOutputs[kLevelPoints] = {{0, 0, 0}, {0, 1, 1}, {0, 1, -1}, {1, 0, 0}};

void extend(Stencil& stencil, const Level& level, const Pair& pair, const Triple& stride) {
  stencil.first = stencil.first + level.times(pair.first, stride);
  if (pair.sign == 0) return;
  stencil.distance[stencil.levels] = level.times(pair.distance, stride);
  stencil.sign[stencil.levels] = pair.sign;
  ++stencil.levels;
}

// ---- Which patches to try ----

// The most frequent gaps between a tap and the next one of its phase along an axis.
std::vector<Index> frequent_steps(const Taps& taps, int axis) {
  using Line = std::tuple<Index, Index, Index>;  // a phase, and a shift along each other axis
  std::vector<std::pair<Line, Index>> places;
  for (size_t tap = 0; tap < taps.cells.size(); ++tap) {
    const Triple& shift = taps.phases.unit_stride.offsets[tap];
    places.push_back({{taps.phases.of_tap[tap], shift[(axis + 1) % 3], shift[(axis + 2) % 3]}, shift[axis]});
  }
  std::sort(places.begin(), places.end());
  std::map<Index, int> counts;
  for (size_t i = 1; i < places.size(); ++i) {
    const Index gap = places[i].second - places[i - 1].second;
    if (places[i].first == places[i - 1].first && 0 < gap && gap <= kMaxStep) ++counts[gap];
  }
  std::vector<Index> steps;
  for (const auto& entry : counts) steps.push_back(entry.first);
  std::stable_sort(steps.begin(), steps.end(), [&](Index a, Index b) { return counts[a] > counts[b]; });
  steps.resize(std::min(steps.size(), kStepsPerAxis));
  return steps;
}

// Each further level along an axis has twice the step of the one before, so that patches leave no gaps.
// A patch spans at most two axes: 3x3x3 blocks would have more than twice the rounding error of a direct sum.
std::vector<Levels> candidate_levels(const Taps& taps) {
  std::vector<Levels> candidates{{}};
  for (int axis = 2; axis >= 0; --axis) {
    const std::vector<Levels> without_axis = candidates;
    for (Index first_step : frequent_steps(taps, axis)) {
      for (Levels levels : without_axis) {
        if (!levels.empty() && levels.front().axis != levels.back().axis) continue;
        for (Index step = first_step; levels.size() < kMaxLevels; step *= 2) {
          levels.push_back({axis, step});
          candidates.push_back(levels);
        }
      }
    }
  }
  candidates.erase(candidates.begin());
  return candidates;
}

// ---- Covering the taps with blocks ----

using TapSet = std::bitset<kMaxTaps>;

struct Block {
  std::vector<int> runs;  // its length along each level
  std::vector<int> taps;  // with the first level innermost
  int products = 1;
};

// The blocks that have this tap as their first, and a different tap in each cell.
std::vector<Block> blocks_from(int first_tap, const Levels& levels, const Taps& all_taps,
                               const std::map<Triple, int>& tap_at) {
  std::vector<Block> blocks{{{}, {first_tap}}};
  for (const Level& level : levels) {
    std::vector<Block> longer;
    for (const Block& slice : blocks) {
      std::vector<int> taps = slice.taps;
      for (int run = 1; run <= 3 && taps.size() == run * slice.taps.size(); ++run) {
        longer.push_back({slice.runs, taps, slice.products * (run + 1)});
        longer.back().runs.push_back(run);
        for (int tap : slice.taps) {
          const auto next = tap_at.find(all_taps.cells[tap] + level.times(run, all_taps.phases.stride));
          const bool is_new = next != tap_at.end() && !std::count(taps.begin(), taps.end(), next->second);
          if (is_new) taps.push_back(next->second);
        }
      }
    }
    blocks = std::move(longer);
  }
  return blocks;
}

// A beam search: it takes the taps in row-major order, and tries each block on each tap that is still open.
std::vector<Block> cover_with_blocks(const Taps& taps, const Levels& levels) {
  struct Partial {
    TapSet covered;
    double excess = 0;   // products beyond the least that the covered taps could need
    int last_pick = -1;  // in `picks`
  };
  struct Pick {
    int block, previous;
  };

  const std::vector<Triple>& offsets = taps.cells;
  std::map<Triple, int> tap_at;
  for (size_t tap = 0; tap < offsets.size(); ++tap) tap_at.emplace(offsets[tap], tap);
  std::vector<int> order(offsets.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return offsets[a] < offsets[b]; });

  std::vector<Block> blocks;
  std::vector<Range> blocks_of(offsets.size());
  std::vector<double> least_products(offsets.size(), 1 << kMaxLevels);  // a tap's share of its best block
  for (int first_tap : order) {
    blocks_of[first_tap].begin = blocks.size();
    for (Block& block : blocks_from(first_tap, levels, taps, tap_at)) {
      const double share = static_cast<double>(block.products) / block.taps.size();
      for (int tap : block.taps) least_products[tap] = std::min(least_products[tap], share);
      blocks.push_back(std::move(block));
    }
    blocks_of[first_tap].end = blocks.size();
  }

  std::vector<Pick> picks;
  std::vector<Partial> beam(1), extended;
  for (int first_tap : order) {
    extended.clear();
    for (const Partial& partial : beam) {
      if (partial.covered[first_tap]) {
        extended.push_back(partial);
        continue;
      }
      for (int index = blocks_of[first_tap].begin; index < blocks_of[first_tap].end; ++index) {
        const Block& block = blocks[index];
        auto is_covered = [&](int tap) { return partial.covered[tap]; };
        if (std::any_of(block.taps.begin(), block.taps.end(), is_covered)) continue;
        Partial next{partial.covered, partial.excess + block.products, static_cast<int>(picks.size())};
        for (int tap : block.taps) {
          next.covered.set(tap);
          next.excess -= least_products[tap];
        }
        picks.push_back({index, partial.last_pick});
        extended.push_back(next);
      }
    }
    std::stable_sort(extended.begin(), extended.end(),
                     [](const Partial& a, const Partial& b) { return a.excess < b.excess; });
    beam.clear();
    for (const Partial& partial : extended) {
      auto covers_the_same = [&](const Partial& other) { return other.covered == partial.covered; };
      if (std::none_of(beam.begin(), beam.end(), covers_the_same)) beam.push_back(partial);
      if (beam.size() == kBeamWidth) break;
    }
  }

  std::vector<Block> chosen;
  for (int pick = beam[0].last_pick; pick >= 0; pick = picks[pick].previous) {
    chosen.push_back(blocks[picks[pick].block]);
  }
  std::reverse(chosen.begin(), chosen.end());
  return chosen;
}

// ---- From blocks to terms ----

// `index` picks one product along each level.
WinogradTerm make_term(const Block& block, int index, const Levels& levels, const Taps& taps) {
  WinogradTerm term{};
  term.inputs.first = taps.input_offset(block.taps[0]);
  term.point = taps.output_phase(block.taps[0]) << 2 * levels.size();
  std::vector<float> factors(block.taps.size(), 1);
  int cell_stride = 1, point_stride = 1;
  for (size_t i = 0; i < levels.size(); ++i) {
    const int run = block.runs[i];
    const Product& product = kProducts[run - 1][index % (run + 1)];
    term.point += product.point * point_stride;
    extend(term.inputs, levels[i], product.inputs, taps.in_stride);
    for (size_t cell = 0; cell < factors.size(); ++cell) {
      factors[cell] *= product.tap_factors[cell / cell_stride % run];
    }
    index /= run + 1;
    cell_stride *= run;
    point_stride *= kLevelPoints;
  }
  for (size_t cell = 0; cell < factors.size(); ++cell) {
    if (factors[cell] != 0) term.taps.push_back({block.taps[cell], factors[cell]});
  }
  return term;
}

void assign_family(WinogradTerm& term, WinogradCover& cover) {
  Stencil family = term.inputs;
  for (int i = 0; i < 3; ++i) {
    const Index period = cover.axes[i].period() * cover.axes[i].in_stride;
    const Index periods = floor_div(family.first[i], period);
    family.first[i] -= periods * period;
    term.shift[i] = periods * cover.axes[i].step;
  }
  auto is_same = [&](const Stencil& other) {
    return other.first == family.first && other.distance == family.distance && other.sign == family.sign;
  };
  term.family = std::find_if(cover.families.begin(), cover.families.end(), is_same) - cover.families.begin();
  if (term.family == static_cast<int>(cover.families.size())) cover.families.push_back(family);
}

// Adds the outputs and the points of one phase, whose first output lies at `first`. The terms must be there.
void add_output_phase(WinogradCover& cover, const Triple& first, const Levels& levels, const Triple& stride) {
  Stencil patch{first};
  for (const Level& level : levels) extend(patch, level, {0, 1, 1}, stride);
  for (int output = 0; output < patch.pixels(); ++output) cover.outputs.push_back(patch.offset(output));

  const Index terms = cover.terms.size();
  Index next_term = cover.points.empty() ? 0 : cover.points.back().terms.end;
  for (int index = 0; index < patch.pixels() * patch.pixels(); ++index) {
    Point point{{first}, {next_term, next_term}};
    int digits = index;
    for (const Level& level : levels) {
      extend(point.outputs, level, kPointOutputs[digits % kLevelPoints], stride);
      digits /= kLevelPoints;
    }
    const int number = cover.points.size();
    while (next_term < terms && cover.terms[next_term].point == number) ++next_term;
    point.terms.end = next_term;
    cover.points.push_back(point);
  }
}

WinogradCover make_cover(const Taps& taps, const Levels& levels) {
  static std::atomic<Index> last_id{0};
  WinogradCover cover{++last_id, static_cast<int>(levels.size()), {}, {}, {}, {}, {}};
  for (int i = 0; i < 3; ++i) cover.axes[i] = {1, 1, taps.in_stride[i], taps.out_stride[i]};
  for (const Level& level : levels) {
    PatchAxis& axis = cover.axes[level.axis];
    if (axis.outputs == 1) axis.step = level.step;
    axis.outputs *= 2;
  }

  for (const Block& block : cover_with_blocks(taps, levels)) {
    for (int index = 0; index < block.products; ++index) {
      cover.terms.push_back(make_term(block, index, levels, taps));
    }
  }
  std::stable_sort(cover.terms.begin(), cover.terms.end(),
                   [](const WinogradTerm& a, const WinogradTerm& b) { return a.point < b.point; });
  for (WinogradTerm& term : cover.terms) assign_family(term, cover);

  const Triple& phases = taps.out_stride;
  for (Index phase = 0; phase < product(phases); ++phase) {
    const Triple first{phase / phases[2] / phases[1], phase / phases[2] % phases[1], phase % phases[2]};
    add_output_phase(cover, first, levels, phases);
  }
  return cover;
}

std::vector<WinogradCover> search(const Geometry& geometry, bool transposed) {
  const Triple& stride = geometry.stride;
  if (*std::max_element(stride.begin(), stride.end()) > kMaxPhases || product(stride) > kMaxPhases) return {};
  if (geometry.offsets.size() > kMaxTaps) return {};
  const Taps taps(geometry, transposed);

  std::vector<WinogradCover> found;
  for (const Levels& levels : candidate_levels(taps)) found.push_back(make_cover(taps, levels));
  std::stable_sort(found.begin(), found.end(), [](const WinogradCover& a, const WinogradCover& b) {
    return std::pair(a.terms_per_position(), a.levels) < std::pair(b.terms_per_position(), b.levels);
  });

  // Each level makes the transforms dearer, so it has to save some multiplications.
  constexpr double kLeastGain = 1.04;
  std::vector<WinogradCover> covers;
  for (const WinogradCover& cover : found) {
    const double limit = cover.terms_per_position() * kLeastGain;
    auto is_as_good = [&](const WinogradCover& other) {
      return other.levels < cover.levels && other.terms_per_position() < limit;
    };
    if (limit < taps.cells.size() && std::none_of(found.begin(), found.end(), is_as_good))
      covers.push_back(cover);
  }
  return covers;
}

}  // namespace

const std::vector<WinogradCover>& winograd_covers(const Geometry& geometry, bool transposed) {
  // Two threads may search at once. The first to finish sets the result for both.
  auto* const slot = &geometry.covers[transposed];
  auto covers = std::atomic_load(slot);
  if (!covers) {
    const auto found = std::make_shared<const std::vector<WinogradCover>>(search(geometry, transposed));
    if (std::atomic_compare_exchange_strong(slot, &covers, found)) covers = found;
  }
  return *covers;
}

}  // namespace fsconv
