// A layer in polyphase form, and the sizes of the fir kernel's blocks and tasks.
//
// A cell is a stride's worth of sources, or an input dilation's worth of targets. One place in
// every cell makes a plane. Between planes there is no stride, so a tap is an offset in scratch.
#pragma once

#include <numeric>
#include <tuple>

#include "fir/arrays.h"

namespace jk {

struct Polyphase {
  // It takes the target in this place of cell q from the source in that place of cell q + shift.
  struct Tap {
    Index number, target_place, source_place, shift;
  };
  std::vector<Tap> taps;               // less those that only ever read padding
  Index cells, origin = 0, reach = 0;  // The first cell of the source starts at `origin`.
  Index source_places = 1, target_places;
  Index gap;  // between the shifts of the taps that join two planes

  explicit Polyphase(const Axis& a)
      : cells(CeilDiv(a.target, a.input_dilation)),
        target_places(min(a.input_dilation, a.target)),
        gap(a.dilation / std::gcd(a.dilation, a.stride * a.input_dilation)) {
    for (Index k = 0; k < a.taps; ++k) {
      const Index at = k * a.dilation - a.pad, source = CeilDiv(at, a.input_dilation);
      const Index place = source * a.input_dilation - at;
      if (place >= a.target || source >= a.source || source + (cells - 1) * a.stride < 0) continue;
      if (taps.empty()) origin = source;
      reach = (source - origin) / a.stride;
      taps.push_back({k, place, (source - origin) % a.stride, reach});
      source_places = max(source_places, taps.back().source_place + 1);
    }
  }
};

// The cells of a block and of its halo, as one plane lays them out.
struct Frame {
  Index images;
  Sizes sizes;
  Index plane;  // from one to the next, with room for a tile that starts at the last cell

  Index volume() const { return images * Volume(sizes); }
  Index At(Index image, Index z, Index y) const {
    return ((image * sizes[0] + z) * sizes[1] + y) * sizes[2];
  }
};

// A task takes some target channels through a run of blocks. Its sources come in chunks.
struct FirPlan : Operator {
  const Convolution p;
  const Index lanes;
  const Polyphase axes[3];
  Sizes block, counts;  // of cells, and of blocks in an image
  Frame frame;
  Index step;                          // between the vectors of a tile
  Index chunk, part;                   // source and target channels
  Index source_planes, target_planes;  // for each channel
  Index parts, blocks, runs, tasks, threads;

  std::vector<Index> taps;     // in the order in which the segments take them
  std::vector<Index> offsets;  // of each segment
  std::vector<FirSegments> segments;
  std::vector<Index> first_segments;  // of each target plane, and then their end

  FirPlan(const Convolution& given, const Machine& machine)
      : Operator(machine),
        p(Flattened(given)),
        lanes(uk.lanes * 4 / max<Index>(Bytes(p.source_type), 4)),
        axes{Polyphase(p.axes[0]), Polyphase(p.axes[1]), Polyphase(p.axes[2])},
        source_planes(axes[0].source_places * axes[1].source_places * p.axes[2].stride),
        target_planes(axes[0].target_places * axes[1].target_places * p.axes[2].input_dilation) {
    // Interleaved channels are taken apart together, so a task takes several small groups.
    const Index most_sources = clamp<Index>(128 / source_planes, 1, 16);
    const Index most_targets = clamp<Index>(128 / target_planes, 1, 16);
    const Index groups = min(most_sources / p.source_per_group, most_targets / p.target_per_group);
    if (!p.channels_first && groups > 1) {
      const Index bundle = EvenPart(p.groups, groups);
      chunk = bundle * p.source_per_group, part = bundle * p.target_per_group;
      parts = CeilDiv(p.groups, bundle);
    } else {
      chunk = EvenPart(p.source_per_group, most_sources);
      part = EvenPart(p.target_per_group, most_targets);
      parts = p.groups * CeilDiv(p.target_per_group, part);
    }
    SizeBlocks(), ChooseTiles(), ListSegments();
    blocks = CeilDiv(p.batch, frame.images) * Volume(counts);
    runs = FilterSums::Runs(p, min(CeilDiv(min<Index>(WantedTasks(p), 64), parts), blocks));
    tasks = p.weight_batch * parts * runs, threads = machine.ThreadsFor(2 * Work(p));
  }

  void Run(const Arrays&, const Pool&) const override;

  Cost cost() const override {
    const double frames = double(p.weight_batch) * blocks,
                 pairs = Passes(p) * frames * TargetChannels(p) * p.source_per_group;
    const Index last = frame.At(frame.images - 1, block[0] - 1, block[1] - 1) + block[2];
    const Index vectors =
        CeilDiv(last, kFirTile * step) * kFirTile * CeilDiv(min(step, last), lanes);
    const double sources = p.groups * p.source_per_group * CeilDiv(p.target_per_group, part);
    const double planes =
        frames * (sources * source_planes + Passes(p) * TargetChannels(p) * target_planes);
    const double woven =
        p.channels_first ? 1 : min<Index>(max(SourceChannels(p), TargetChannels(p)), lanes);
    const Axis& row = p.axes[2];
    Cost c = ArrayCost(p, lanes);
    c.products = pairs * vectors * taps.size() / 2;
    c.loads = (1.5 + p.finds_dw) * pairs * vectors * offsets.size();
    c.loops += p.finds_dw, c.scalars = (1 + 3.0 * p.finds_dw * runs) * p.weight_batch * Weights(p);
    c.moves += (planes * frame.volume() + FloatsMoved(p) / 2) / lanes;
    c.transposes = (woven * row.stride * row.input_dilation > 4) * planes * frame.volume() / lanes;
    c.steps = planes * frame.volume() / frame.sizes[2] / woven +
              pairs * (p.finds_dw ? taps.size() : 1) / Passes(p);
    return c;
  }

  Range Part(Index number) const {
    if (part > p.target_per_group) return Range{0, TargetChannels(p)}.Part(number, part);
    const Index each = parts / p.groups, first = number / each * p.target_per_group;
    return Range{first, first + p.target_per_group}.Part(number % each, part);
  }

 private:
  // A plane stays in the first-level cache, and all of them in the second, if the halo allows.
  void SizeBlocks() {
    const Index planes = chunk * (source_planes + 1) + part * (target_planes + 1);
    const Index cells = clamp<Index>((48 << 10) / planes, 256, 4096) * lanes / uk.lanes;
    const Index least_depth = min(axes[0].cells, max<Index>(2 * axes[0].reach, 1));
    const Index least_height = min(axes[1].cells, max(3 * axes[1].reach, kFirTile * axes[1].gap));
    const auto cut = [&](int i, Index most, Index multiple) {
      block[i] = min(RoundUp(EvenPart(axes[i].cells, most), multiple), axes[i].cells);
      counts[i] = CeilDiv(axes[i].cells, block[i]);
    };
    cut(2, max({cells / (least_depth * least_height), 4 * lanes, 3 * axes[2].reach}), lanes);
    cut(1, max(cells / (least_depth * block[2]), least_height), kFirTile);
    cut(0, max(cells / (block[1] * block[2]), least_depth), 1);
    for (int i = 0; i < 3; ++i) frame.sizes[i] = block[i] + axes[i].reach;
    frame.images = EvenPart(p.batch, min(cells / Volume(frame.sizes), CeilDiv(p.batch, 2)));
  }

  // Taps that lie `step` apart share the vectors that a tile loads. A tile goes down the rows, or
  // along the whole plane as if it were one row, whichever costs less.
  void ChooseTiles() {
    const auto cost = [&](Index vectors, Index step, double shared) {
      return RoundUp(vectors, kFirTile * step) * max(1.0, 0.4 + 1.7 / max(shared, 1.0));
    };
    const auto in_a_plane = [&](int i) { return double(axes[i].reach / axes[i].gap + 1); };
    const Index rows = frame.images * frame.sizes[0] * frame.sizes[1] - axes[1].reach -
                       axes[0].reach * frame.sizes[1];
    const Index vectors = CeilDiv(rows * frame.sizes[2] - axes[2].reach, lanes);
    const Index apart = std::lcm(lanes, axes[2].gap) / lanes;
    const double plain = cost(vectors, 1, apart == 1 ? in_a_plane(2) * axes[2].gap / lanes : 1);
    const double along = cost(vectors, apart, in_a_plane(2) * axes[2].gap / (apart * lanes));
    const double down = CeilDiv(block[2], lanes) * cost(rows, axes[1].gap, in_a_plane(1));
    step = along < plain ? apart * lanes : lanes;
    if (down < min(plain, along)) {
      frame.sizes[2] = RoundUp(frame.sizes[2], lanes), step = frame.sizes[2] * axes[1].gap;
    }
    frame.plane = RoundUp(frame.volume() + (kFirTile - 1) * step + 2 * kMaxLanes, 32) + 16;
  }

  void ListSegments() {
    struct Term {
      Index target, offset, number;
    };
    std::vector<Term> terms;
    for (const Polyphase::Tap& i : axes[0].taps) {
      for (const Polyphase::Tap& j : axes[1].taps) {
        const Index source = i.source_place * axes[1].source_places + j.source_place;
        const Index target = i.target_place * axes[1].target_places + j.target_place;
        for (const Polyphase::Tap& k : axes[2].taps) {
          const Index plane = (source * p.axes[2].stride + k.source_place) * chunk;
          terms.push_back({target * p.axes[2].input_dilation + k.target_place,
                           plane * frame.plane + frame.At(0, i.shift, j.shift) + k.shift,
                           (i.number * p.axes[1].taps + j.number) * p.axes[2].taps + k.number});
        }
      }
    }
    std::sort(terms.begin(), terms.end(), [](const Term& a, const Term& b) {
      return std::tie(a.target, a.offset) < std::tie(b.target, b.offset);
    });

    // Each term leads to the one that is a step on. Such a chain is cut into even segments.
    const Index count = terms.size();
    std::vector<Index> next(count, -1), firsts[kFirTaps + 1];
    std::vector<bool> is_led_to(count);
    for (Index target = 0, from = 0, to = 0; target < target_planes; ++target) {
      const Index first = to = from;
      for (; from < count && terms[from].target == target; ++from) {
        while (terms[to].offset + step < terms[from].offset) ++to;
        if (terms[to].offset + step == terms[from].offset) next[to] = from, is_led_to[from] = true;
      }
      for (Index start = first; start < from; ++start) {
        if (is_led_to[start]) continue;
        Index left = 0;
        for (Index n = start; n >= 0; n = next[n]) ++left;
        for (Index n = start, size; left > 0; left -= size) {
          firsts[size = EvenPart(left, kFirTaps)].push_back(n);
          for (Index i = 0; i < size; ++i) n = next[n];
        }
      }
      first_segments.push_back(segments.size());
      for (int size = 1; size <= kFirTaps; firsts[size++].clear()) {
        if (firsts[size].empty()) continue;
        segments.push_back(
            {size, Index(firsts[size].size()), Index(offsets.size()), Index(taps.size())});
        for (Index n : firsts[size]) {
          offsets.push_back(terms[n].offset);
          for (int i = 0; i < size; ++i, n = next[n]) taps.push_back(terms[n].number);
        }
      }
    }
    first_segments.push_back(segments.size());
  }
};

}  // namespace jk
