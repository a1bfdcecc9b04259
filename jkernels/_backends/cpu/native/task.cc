// One task of a depthwise pass. This file is compiled once for each instruction set.
//
// A task packs its channels' taps, then walks through its blocks. In the backward pass a block
// yields dx, dw and dbias while its dy is in cache. Channels that do not fill a last vector are
// covered by moving that vector back to overlap its neighbour, so no access needs a mask.
#include "epilogue.h"
#include "problem.h"
#include "stencil.h"
#include "vector.h"

namespace jk {
namespace {

constexpr Index kStageAhead = 1024;  // floats

struct Range {
  Index first, end;
  Index size() const { return end - first; }
};

// Part `index` of `channels`, in parts of `vectors`. The last part takes the ragged vector too.
Range ChannelPart(Range channels, Index vectors, Index index) {
  const Index first = channels.first + index * vectors * kLanes, end = first + vectors * kLanes;
  return {first, end + kLanes > channels.end ? channels.end : end};
}

// Calls use(vector's number, its first channel).
template <class Use>
JK_INLINE void ForEachVector(Range channels, Use use) {
  for (Index v = 0, c = channels.first; c < channels.end; ++v, c += kLanes) {
    use(v, Min(c, channels.end - kLanes));
  }
}

// The sources that some targets read, including those in the padding.
Range Reads(const Axis& a, Range targets) {
  const Index halve = a.spread - 1;
  return {(targets.first * a.stride - a.pad + halve) >> halve,
          (((targets.end - 1) * a.stride + a.taps - 1 - a.pad) >> halve) + 1};
}

Range Within(Range r, Index size) { return {Clip(r.first, 0, size), Clip(r.end, 0, size)}; }

// Shares out the sources among the blocks, each to exactly one, and near where it is read.
Range Owned(const Axis& a, Range targets) {
  const auto edge = [&](Index t) {
    if (t <= 0) return Index{0};
    if (t >= a.target) return a.source;
    return Clip((t + a.taps / 2 - a.pad) >> (a.spread - 1), 0, a.source);
  };
  return {edge(targets.first), edge(targets.end)};
}

class Task {
 public:
  Task(const Problem& p, const Plan& plan, Index task, float* scratch, float* partials)
      : p_(p),
        plan_(plan),
        tile_(FindTileFunction(p.across)),
        slots_(p.down.taps * p.across.taps + 1),
        run_(task % plan.runs),
        set_(task / plan.runs / plan.groups),
        group_(ChannelPart({0, p.channels}, plan.group_vectors, task / plan.runs % plan.groups)),
        stage_(scratch),
        taps_(reinterpret_cast<Vec*>(scratch + plan.stage_floats)),
        sums_(taps_ + (plan.group_vectors + 1) * slots_),
        partial_(reinterpret_cast<Vec*>(partials + task * plan.partial_floats)) {}

  void Run() {
    const Index count = (group_.size() + kLanes - 1) / kLanes * slots_;
    const bool summing = p_.dw || p_.dbias;
    if (p_.target) PackTaps();
    if (summing) {
      for (Index i = 0; i < count; ++i) partial_[i] = sums_[i] = Vec{};
    }
    const Index blocks = p_.batch * plan_.bands * plan_.strips;
    const Index end = blocks * (run_ + 1) / plan_.runs;
    Index pending = 0;
    for (Index block = blocks * run_ / plan_.runs; block < end; ++block) {
      pending += RunBlocks(block);
      // Summing in two levels keeps the rounding error of a long run small.
      if (summing && (pending >= 1024 || block + 1 == end)) {
        for (Index i = 0; i < count; ++i) partial_[i] += sums_[i], sums_[i] = Vec{};
        pending = 0;
      }
    }
  }

 private:
  struct Block {
    Index image;
    Range rows, columns, channels;
  };

  void PackTaps() {
    const Index taps = slots_ - 1;
    for (Index k = 0; k < taps; ++k) {
      const float* from =
          p_.weights + (set_ * taps + (p_.backward ? taps - 1 - k : k)) * p_.channels;
      ForEachVector(group_, [&](Index v, Index c) { taps_[v * slots_ + k] = Load(from + c); });
    }
    ForEachVector(group_, [&](Index v, Index c) {
      taps_[v * slots_ + taps] = p_.bias ? Load(p_.bias + set_ * p_.channels + c) : Vec{};
    });
  }

  // Runs all the group's channels at one place, and returns how many targets that was.
  Index RunBlocks(Index number) {
    const Index strip = number % plan_.strips, band = number / plan_.strips % plan_.bands;
    // Every tile must start at a target whose first tap meets a source.
    const Index left = strip * plan_.columns - (p_.across.pad & (p_.across.spread - 1));
    Block b = {set_ * p_.batch + number / plan_.strips / plan_.bands,
               {band * plan_.rows, Min((band + 1) * plan_.rows, p_.down.target)},
               {left, Min(left + plan_.columns, p_.across.target)},
               {group_.first, group_.first}};
    for (Index part = 0; b.channels.end < group_.end; ++part) {
      b.channels = ChannelPart(group_, plan_.vectors, part);
      const Index slot = part * plan_.vectors * slots_;
      if (p_.target || p_.partner) RunBlock(b, slot);
      if (p_.dbias) WithGate([&](auto gated) { SumBias(b, sums_ + slot, gated); });
    }
    return b.rows.size() * b.columns.size();
  }

  void RunBlock(const Block& b, Index slot) {
    Sweep s;
    s.problem = &p_;
    s.first_row = b.rows.first, s.end_row = b.rows.end, s.channels = b.channels.size();
    s.taps = taps_ + slot, s.sums = sums_ + slot;
    Index origin;
    if (plan_.staged) {
      const Range rows = Within(Reads(p_.down, b.rows), p_.down.source);
      const Range columns = Within(Reads(p_.across, b.columns), p_.across.source);
      s.source = stage_;
      s.source_pixel = (s.channels + kLanes - 1) / kLanes * kLanes;
      if (s.source_pixel % (8 * kLineFloats) == 0) s.source_pixel += kLineFloats;  // no aliasing
      s.source_row = columns.size() * s.source_pixel;
      origin = -rows.first * s.source_row - columns.first * s.source_pixel;
      WithGate([&](auto gated) {
        Stage({b.image, rows, columns, b.channels}, s.source_pixel, gated);
      });
    } else {
      s.source = p_.source;
      s.source_pixel = p_.channels;
      s.source_row = p_.across.source * p_.channels;
      origin = SourceOffset(b.image, 0, 0) + b.channels.first;
    }
    s.source_ahead = plan_.prefetch && !plan_.staged
                         ? Ahead(p_.down.stride * p_.across.source, 2 * kTile * p_.across.stride)
                         : 0;
    s.target_ahead = plan_.prefetch ? Ahead(p_.across.target, 2 * kTile) : 0;
    const Index image = b.image * p_.down.target * p_.across.target;
    for (Index left = b.columns.first; left < b.columns.end; left += kTile) {
      const Index right = Min(left + kTile, b.columns.end);
      const Range reads = Reads(p_.across, {left, right});
      const Range real = Within(reads, p_.across.source);
      s.sources = real.size() > 0
                      ? ((std::uint64_t{1} << real.size()) - 1) << (real.first - reads.first)
                      : 0;
      s.first = left < 0, s.end = static_cast<int>(right - left);
      s.source_offset = origin + reads.first * s.source_pixel;
      s.target_offset = (image + left) * p_.channels + b.channels.first;
      tile_(s);
    }
  }

  // Where the data needed next lies: some pixels on in an image, and others in a sequence.
  Index Ahead(Index in_image, Index in_sequence) const {
    return (p_.down.target > 1 ? in_image : in_sequence) * p_.channels;
  }

  Index SourceOffset(Index image, Index row, Index column) const {
    return ((image * p_.down.source + row) * p_.across.source + column) * p_.channels;
  }

  // Calls use(gated), where gated(offset) is the source times the epilogue's derivative.
  template <class Use>
  void WithGate(Use use) const {
    const float *source = p_.source, *gate = p_.gate;
    const Vec low = Splat(p_.epilogue.low), high = Splat(p_.epilogue.high);
    if (!gate) {
      use([=](Index at) { return Load(source + at); });
    } else if (p_.gate_is_output) {
      use([=](Index at) { return Inside(Load(gate + at), low, high, Load(source + at)); });
    } else {
      use([=](Index at) {
        const Vec slope = Load(gate + at);
        return slope == 0.0f ? Vec{} : slope * Load(source + at);
      });
    }
  }

  template <class Gated>
  void Stage(const Block b, Index pixel, Gated gated) const {
    const Index step = p_.channels, last = b.channels.size() - kLanes;
    const Index ahead = plan_.prefetch ? kStageAhead : 0;
    float* to = stage_;
    for (Index row = b.rows.first; row < b.rows.end; ++row) {
      Index at = SourceOffset(b.image, row, b.columns.first) + b.channels.first;
      for (Index n = b.columns.size(); n > 0; --n, at += step, to += pixel) {
        for (Index c = 0; ahead && c <= last; c += kLineFloats) {
          __builtin_prefetch(p_.source + at + c + ahead);
          if (p_.gate) __builtin_prefetch(p_.gate + at + c + ahead);
        }
        for (Index c = 0; c < last; c += kLanes) Store(to + c, gated(at + c));
        Store(to + last, gated(at + last));
      }
    }
  }

  template <class Gated>
  void SumBias(const Block b, Vec* sums, Gated gated) const {
    const Range rows = Owned(p_.down, b.rows), columns = Owned(p_.across, b.columns);
    const Index step = p_.channels, slots = slots_;
    for (Index row = rows.first; row < rows.end; ++row) {
      for (Index left = columns.first; left < columns.end; left += kTile) {
        const Index start = SourceOffset(b.image, row, left),
                    count = Min(kTile, columns.end - left);
        ForEachVector(b.channels, [&](Index v, Index c) {
          Vec sum{};
          for (Index i = 0; i < count; ++i) sum += gated(start + i * step + c);
          sums[(v + 1) * slots - 1] += sum;
        });
      }
    }
  }

  const Problem& p_;
  const Plan& plan_;
  const TileFunction tile_;
  const Index slots_;  // vectors kept for each vector of channels: the taps and the bias
  const Index run_, set_;
  const Range group_;
  float* const stage_;
  Vec *const taps_, *const sums_, *const partial_;
};

void RunTask(const Problem& p, const Plan& plan, Index task, float* scratch, float* partials) {
  Task(p, plan, task, scratch, partials).Run();
}

void SumPartials(const Problem& p, const Plan& plan, Index set_and_group, float* partials) {
  const Index set = set_and_group / plan.groups, taps = p.down.taps * p.across.taps;
  const Range group = ChannelPart({0, p.channels}, plan.group_vectors, set_and_group % plan.groups);
  const Index count = (group.size() + kLanes - 1) / kLanes * (taps + 1);
  const Index step = plan.partial_floats / kLanes;
  Vec* total = reinterpret_cast<Vec*>(partials) + set_and_group * plan.runs * step;
  for (Index run = 1; run < plan.runs; ++run) {
    for (Index i = 0; i < count; ++i) total[i] += total[run * step + i];
  }
  for (Index k = 0; k <= taps; ++k) {
    if (!(k < taps ? p.dw : p.dbias)) continue;
    float* to =
        k < taps ? p.dw + (set * taps + taps - 1 - k) * p.channels : p.dbias + set * p.channels;
    ForEachVector(group, [&](Index v, Index c) { Store(to + c, total[v * (taps + 1) + k]); });
  }
}

}  // namespace

#define JK_QUOTE_TOKEN(name) #name
#define JK_QUOTE(name) JK_QUOTE_TOKEN(name)

namespace builds {
extern const Build JK_BUILD = {JK_QUOTE(JK_BUILD), kLanes, kTile, RunTask, SumPartials};
}

}  // namespace jk
