// Weights as the packed GEMM reads them: panels of a few vectors of output channels, each with one
// row for every tap and input. Prepared weights are so already, and others are packed in chunks.
#pragma once

#include "runtime/convolution.h"

namespace jk {

// Part of the summed axis: the same part of each of some segments. A segment is one tap's inputs,
// or those of a row of taps.
struct Chunk {
  const Index* starts;  // each segment's first row in the weights
  Range segments, depth;

  Index rows() const { return segments.size() * depth.size(); }
  Index first_row() const { return starts[segments.first] + depth.first; }
};

// Some of one group's output channels. They start a panel, or lie within one.
struct Slice {
  Index weight_index, group;
  Range columns;

  bool operator==(const Slice& s) const {
    return weight_index == s.weight_index && group == s.group && columns.first == s.columns.first &&
           columns.end == s.columns.end;
  }
  Index channel(const Convolution& p) const { return group * p.target_per_group + columns.first; }
};

// That of bringing all the weights to the multiply-add units once.
inline Cost WeightCost(const Convolution& p, Index lanes) {
  const double rows = double(p.weight_batch) * p.groups * Taps(p) * p.source_per_group;
  const double vectors = rows * CeilDiv(p.target_per_group, lanes);
  Cost c;
  c.bytes = vectors * lanes * sizeof(float), c.moves = !p.is_prepared * vectors;
  c.transposes = (!p.is_prepared && (p.planar_weights || p.mirrors_weights)) * vectors;
  return c;
}

class Panels {
 public:
  Panels(const Problem& p, const Microkernels& uk, Workspace& workspace)
      : p_(p), uk_(uk), depth_(Taps(p) * p.source_per_group), transposed_(workspace.Next()) {}

  // Where a slice's weights are, if they are prepared or channels-last.
  struct Place {
    Index at, row_step, panel_step;
  };
  Place Find(const Slice& s) const {
    const Index within = s.columns.first % uk_.panel;
    if (p_.is_prepared) {
      return {(s.columns.first - within) * depth_ + within, uk_.panel, depth_ * uk_.panel};
    }
    const Index weights = Taps(p_) * StoredInputs(p_) * TargetChannels(p_);
    return {s.weight_index * weights + s.channel(p_), TargetChannels(p_), uk_.panel};
  }

  // The panels lie chunk.rows() rows apart.
  void Pack(const Slice& s, const Chunk& chunk, float* to) {
    const Index panel_step = chunk.rows() * uk_.panel, rows = chunk.depth.size();
    if (is_planar_) return PackChannelsFirst(s, chunk, to);
    if (is_mirrored_) return PackMirrored(s, chunk, to);
    if (p_.dot) return PackLanes(s, chunk, to);
    const Place place = Find(s);
    for (Index i = chunk.segments.first; i < chunk.segments.end; ++i, to += rows * uk_.panel) {
      const Index at = place.at + (chunk.starts[i] + chunk.depth.first) * place.row_step;
      uk_.pack(p_.stored_weights, {at, rows, s.columns.size(), place.row_step}, to, panel_step);
    }
  }

  // Points a GEMM to a chunk of a slice: where it was prepared, or else to `packed`.
  void Supply(const Slice& s, const Chunk& chunk, float* packed, bool is_packed, IgemmArgs& args) {
    args.b = packed, args.b_panel = chunk.rows() * uk_.panel;
    if (chunk.rows() && p_.is_prepared) {
      const Place place = Find(s);
      args.b = p_.weights + place.at + chunk.first_row() * uk_.panel,
      args.b_panel = place.panel_step;
    } else if (chunk.rows() && !is_packed) {
      Pack(s, chunk, packed);
    }
  }

  // Fetches so many adjacent rows of each panel.
  Lookahead Ahead(const Slice& s, Index first_row, Index rows) const {
    if (is_planar_) return {};
    const auto start = reinterpret_cast<std::uintptr_t>(p_.stored_weights.data);
    const Index bytes = Bytes(weights_.type);
    if (is_mirrored_) {
      const Rows r = Mirrored(s, first_row, rows);
      return {start + r.at * bytes, CeilDiv(r.count, uk_.panel), uk_.panel * bytes, r.rows,
              r.step * bytes};
    }
    const Place place = Find(s);
    const Index kr = p_.is_prepared ? 1 : PerLane(p_);
    return {start + (place.at + first_row * kr * place.row_step) * bytes,
            CeilDiv(s.columns.size(), uk_.panel), place.panel_step * bytes, rows * kr,
            place.row_step * bytes};
  }

 private:
  // Each tap's inputs fill whole lanes.
  void PackLanes(const Slice& s, const Chunk& chunk, float* to) {
    const Index lanes = p_.source_per_group, inputs = StoredInputs(p_), kr = p_.dot->kr;
    const Place place = Find(s);
    for (Index i = chunk.segments.first; i < chunk.segments.end; ++i) {
      for (Index k = chunk.depth.first, count; k < chunk.depth.end;
           k += count, to += count * uk_.panel) {
        const Index tap = (chunk.starts[i] + k) / lanes, first = (chunk.starts[i] + k) % lanes;
        count = min(lanes - first, chunk.depth.end - k);
        const Index at = place.at + (tap * inputs + first * kr) * place.row_step;
        const Rows rows = {at, min(count * kr, inputs - first * kr), s.columns.size(),
                           place.row_step};
        p_.dot->pack_weights(p_.stored_weights, rows, to, chunk.rows() * uk_.panel);
      }
    }
  }

  // The weights are [tap, output, input], with the taps reversed. These are a slice's, for up to so
  // many rows of one tap.
  Rows Mirrored(const Slice& s, Index row, Index rows) const {
    const Index inputs = p_.source_per_group, all = SourceChannels(p_);
    const Index tap = Taps(p_) - 1 - row / inputs, input = row % inputs;
    const Index at = (tap * p_.target_per_group + s.columns.first) * all + s.group * inputs + input;
    return {s.weight_index * Weights(p_) + at, s.columns.size(), min(rows, inputs - input), all};
  }

  void PackMirrored(const Slice& s, const Chunk& chunk, float* to) {
    for (Index n = 0; n < s.columns.Parts(uk_.panel); ++n) {
      const Slice own = {s.weight_index, s.group, s.columns.Part(n, uk_.panel)};
      if (own.columns.size() % uk_.lanes) Zero(to, chunk.rows() * uk_.panel);
      for (Index i = chunk.segments.first; i < chunk.segments.end; ++i) {
        for (Index k = chunk.depth.first; k < chunk.depth.end;) {
          const Rows r = Mirrored(own, chunk.starts[i] + k, chunk.depth.end - k);
          ReadTransposed(uk_, weights_, r, to, uk_.panel);
          k += r.count, to += r.count * uk_.panel;
        }
      }
    }
  }

  // The weights are [output, input, tap]. A panel's inputs are transposed with all their taps.
  void PackChannelsFirst(const Slice& s, const Chunk& chunk, float* to) {
    const Index inputs = p_.source_per_group, taps = Taps(p_), panel = uk_.panel, kr = PerLane(p_);
    const bool has_whole_taps = chunk.depth.end > inputs;
    const Range own = has_whole_taps ? Range{0, inputs} : chunk.depth;
    const Index each = kr * taps, depth = kr * depth_;  // of one lane's inputs, and of one output
    float* const transposed = transposed_.Get(own.size() * each * panel);
    for (Index n = 0; n < s.columns.size(); n += panel) {
      const Index count = min(panel, s.columns.size() - n), whole = RoundUp(count, uk_.lanes);
      if (count < whole) Zero(transposed, own.size() * each * panel);
      const Index at = (s.weight_index * TargetChannels(p_) + s.channel(p_) + n) * depth;
      ReadTransposed(uk_, weights_, {at + own.first * each, count, own.size() * each, depth},
                     transposed, panel);
      for (Index i = chunk.segments.first; i < chunk.segments.end; ++i) {
        for (Index k = chunk.depth.first, rows; k < chunk.depth.end;
             k += rows, to += rows * panel) {
          const Index row = chunk.starts[i] + k, input = row % inputs;
          rows = min(inputs - input, chunk.depth.end - k);
          const Index from = ((input - own.first) * each + row / inputs) * panel;
          (p_.dot ? p_.dot->pack_weights : uk_.read)(
              {transposed}, {from, rows * kr, whole, taps * panel}, to, panel);
        }
      }
    }
  }

  const Problem& p_;
  const Microkernels& uk_;
  const Index depth_;
  // With one tap and one group, channels-first weights lie as mirrored ones do.
  const bool is_first_ = p_.planar_weights && !p_.is_prepared;
  const bool is_planar_ = is_first_ && Taps(p_) * p_.groups > 1;
  const bool is_mirrored_ = !is_planar_ && (is_first_ || p_.mirrors_weights);
  // Where a lane's inputs lie together, they are moved as the bits of one float.
  const Input weights_ = p_.dot && (p_.is_prepared || is_mirrored_) ? Input{p_.stored_weights.data}
                                                                    : p_.stored_weights;
  Reusable& transposed_;
};

}  // namespace jk
