// The left operand of the packed GEMM: a table of pointers to each target's segments of the source.
//
// A transposed layer is one GEMM for each phase of its stride, with only the taps that reach that
// phase. So no inserted zero is multiplied, and nor is a tap that only ever reads padding,
// or that does so for a whole tile.
#pragma once

#include <utility>
#include <vector>

#include "igemm/arrays.h"
#include "igemm/grid.h"
#include "igemm/panels.h"

namespace jk {

constexpr Index kChunkDepth = 512;  // So a band of the left operand stays in the first-level cache.

// The targets that are `first` plus multiples of the input dilation, and their segments.
struct Phase {
  Grid grid;
  Sizes first;
  Index merged;                // taps in a segment
  Index length, units;         // the floats of a segment, and the segments of a tap
  std::vector<Sizes> sources;  // that each segment starts at, for the first target
  std::vector<Index> starts;   // as in Chunk
  std::vector<Chunk> chunks;
  Index depth = 0, deepest = 0;  // of all the chunks, and of one

  static Sizes Counts(const Convolution& p) {
    const auto count = [&](int i) { return min(p.axes[i].input_dilation, p.axes[i].target); };
    return {count(0), count(1), count(2)};
  }

  Phase(Phase&&) = default;
  Phase(const Convolution& p, Index number) : grid{p.batch, {}} {
    const Axis& row = p.axes[2];
    // A segment of few channels would cost more to start than to multiply.
    const bool is_contiguous =
        row.dilation == 1 && row.input_dilation == 1 && p.groups == 1 && !ReadsParts(p);
    merged = is_contiguous && p.source_per_group < 32 && row.taps <= row.source ? row.taps : 1;
    length = merged * SourceUnit(p), units = p.source_per_group / SourceUnit(p);
    const Sizes counts = Counts(p);
    std::vector<std::pair<Index, Index>> taps[3];
    for (int i = 2; i >= 0; number /= counts[i--]) {
      const Axis& a = p.axes[i];
      first[i] = number % counts[i];
      grid.sizes[i] = CeilDiv(a.target - first[i], a.input_dilation);
      ForEachTap(a, first[i], [&](Index k, Index source) {
        const bool is_real = source < a.source && source + (grid.sizes[i] - 1) * a.stride >= 0;
        if (i == 2 && merged > 1 ? k == 0 : is_real) taps[i].emplace_back(k, source);
      });
    }
    for (const auto& [i, z] : taps[0]) {
      for (const auto& [j, y] : taps[1]) {
        for (const auto& [k, x] : taps[2]) {
          const Index tap = (i * p.axes[1].taps + j) * row.taps + k;
          sources.insert(sources.end(), units, {z, y, x});
          for (Index unit = 0; unit < units; ++unit)
            starts.push_back(tap * p.source_per_group + unit * length);
        }
      }
    }
    ListChunks(p);
  }

 private:
  // Channels-first weights have an input's taps together, so there a chunk takes them all.
  void ListChunks(const Convolution& p) {
    const Index segments = starts.size(), each = length;
    const bool takes_all_taps = p.planar_weights && !p.is_prepared && merged * units == 1;
    const Index most = takes_all_taps ? max<Index>(2 * kChunkDepth / Taps(p), 16) : kChunkDepth;
    const Index part = p.chunk_depth ? p.chunk_depth : EvenPart(each, most);
    const Index together = takes_all_taps ? segments : part < each ? 1 : kChunkDepth / each;
    for (Range own = {0, 0}; (own.first = own.end) < segments;) {
      const Index limit = own.first + EvenPart(segments - own.first, together);
      const auto is_adjacent = [&] { return starts[own.end] == starts[own.end - 1] + each; };
      while (++own.end < limit && (!p.is_prepared || is_adjacent())) {
      }
      for (Index k = 0; k < each; k += part) {
        chunks.push_back({starts.data(), own, {k, min(k + part, each)}});
        depth += chunks.back().rows(), deepest = max(deepest, chunks.back().rows());
      }
    }
    if (chunks.empty()) chunks.push_back({starts.data(), {0, 0}, {0, 0}});
  }
};

class Windows {
 public:
  Windows(const Problem& p, const Microkernels& uk, Workspace& workspace, bool is_staged)
      : p_(p),
        source_(p, uk, workspace, is_staged),
        table_(workspace.Next()),
        borders_(workspace.Next()) {
    if (!HasIntegers(p)) return;
    std::uint8_t zero_points[4];
    std::fill_n(zero_points, 4, p.source.zero_point);
    Input padding = p.source;
    padding.data = zero_points;
    float lanes[kMaxLanes];
    p.dot->pack_inputs(padding, {0, 1, p.dot->kr, 0}, lanes, 0);
    std::memcpy(&fill_, lanes, sizeof fill_);
  }

  // Returns the table, [segment][target of the block]. Only the `wanted` part of a segment is read.
  const float* const* List(const Phase& phase, Range block, Index first_image, Index group,
                           Range wanted) {
    const Index segments = phase.sources.size(), depth = phase.length;
    if (segments == 0) return nullptr;
    auto [images, box] = phase.grid.Bounds(block);
    for (int i = 0; i < 3; ++i) {
      const Index stride = p_.axes[i].stride, width = i == 2 ? phase.merged : 1;
      box[i] = {box[i].first * stride + phase.sources.front()[i],
                (box[i].end - 1) * stride + phase.sources.back()[i] + width};
    }
    source_.Fetch({first_image + images.first, first_image + images.end}, box, group,
                  phase.merged > 1 ? Range{0, p_.source_per_group} : wanted);

    // The zeros come first, and then a copy of each segment that is partly in the padding.
    const Axis& a = p_.axes[2];
    const Index copies = min(block.size(), 2 * CeilDiv(phase.merged - 1, a.stride) *
                                               (block.size() / phase.grid.sizes[2] + 2));
    float* const zeros = zeros_ = borders_.Get((1 + copies * segments) * depth);
    float* copy = zeros;
    bool has_zeros = false;
    const float** const table = table_.Get<const float*>(segments * block.size());
    phase.grid.ForEachRun(block, [&](const Grid::Run& r) {
      for (Index s = 0; s < segments; ++s) {
        const Index z = r.z * p_.axes[0].stride + phase.sources[s][0];
        const Index y = r.y * p_.axes[1].stride + phase.sources[s][1];
        const bool is_real = z >= 0 && z < p_.axes[0].source && y >= 0 && y < p_.axes[1].source;
        const Index stride = a.stride, last = is_real ? a.source - phase.merged : -1;
        const Index channel = phase.units > 1 ? s % phase.units * depth : 0;
        const PixelRow row =
            is_real ? source_.RowAt(first_image + r.image, z, y, channel) : PixelRow{};
        const float **to = table + s * block.size() + r.offset, **const end = to + r.x.size();
        for (Index x = r.x.first * stride + phase.sources[s][2]; to < end; ++to, x += stride) {
          if (x >= 0 && x <= last) {
            const Index count =
                min<Index>(end - to, (stride == 1 ? last - x : (last - x) / stride) + 1);
            row.List(x, stride, count, to);
            to += count, x += count * stride;
          }
          if (to == end) break;
          if (const Range real = Range{x, x + phase.merged}.Within({0, a.source});
              is_real && real.size()) {
            Fill(copy += depth, depth), *to = copy;
            std::copy_n(row[real.first], real.size() * row.step,
                        copy + (real.first - x) * row.step);
          } else {
            *to = zeros, has_zeros = true;
          }
        }
      }
    });
    if (has_zeros || fill_) Fill(zeros, depth);
    return table;
  }

  // What the table has for a segment that is all padding.
  const float* zeros() const { return zeros_; }
  // For integers, that is the zero point as it is packed, which need not be zero.
  bool is_padding_zero() const { return !fill_; }

 private:
  void Fill(float* to, Index count) const {
    if (!fill_) return Zero(to, count);
    for (Index i = 0; i < count; ++i) std::memcpy(to + i, &fill_, sizeof fill_);
  }

  const Problem& p_;
  Source source_;
  Reusable &table_, &borders_;
  float* zeros_ = nullptr;
  std::uint32_t fill_ = 0;
};

}  // namespace jk
