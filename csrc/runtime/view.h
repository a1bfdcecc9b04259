// Moves blocks between arrays, of any type and layout, and channels-last float32 scratch.
#pragma once

#include "runtime/scratch.h"

namespace jk {

inline Index Bytes(Type type) {
  if (type == Type::kBool || type == Type::kS8 || type == Type::kU8) return 1;
  return type == Type::kBF16 || type == Type::kF16 ? 2 : type == Type::kF64 ? 8 : 4;
}

inline bool HasBound(const Clamp& c) { return c.low == c.low || c.high == c.high; }

// A plain array can be read, or written and clamped, without a pass through scratch.
inline bool IsPlain(const Input& in) {
  return in.type == Type::kF32 && !in.saved && !in.gathered && !in.rounds;
}
inline bool IsPlain(const Output& o) {
  return o.type == Type::kF32 && o.activation.does_nothing && !o.residual && !o.derivative &&
         !o.embedding;
}

inline ChannelSteps FromChannel(ChannelSteps steps, Index channel) {
  if (steps.bias) steps.bias += channel;
  if (steps.pairs) steps.scale += channel, steps.shift += channel;
  return steps;
}

// Reads rows into the columns of scratch.
void ReadTransposed(const Microkernels&, const Input&, const Rows&, float* to, Index pitch);
// Writes the columns of scratch as rows. A plain output's clamp has been applied already.
void WriteTransposed(const Microkernels&, const float* from, Index pitch, const Output&,
                     const Rows&);

// Where the elements of a batch of images lie. A block's pixels are counted through the batch.
class View {
 public:
  View(Index pixels, Index channels, bool channels_first)
      : pixels_(pixels),
        channels_(channels),
        is_planar_(channels_first && min(pixels, channels) > 1) {}

  // The vectors of one image that are transposed, if so many channels are read at a time.
  double Transposes(Index channels, Index lanes) const {
    return is_planar() * double(channels_ / channels) * CeilDiv(channels, lanes) *
           RoundUp(pixels_, lanes);
  }

  // Whether it is channels-first, and would be otherwise if it were channels-last.
  bool is_planar() const { return is_planar_; }

  Index At(Index pixel, Index channel) const {
    return is_planar_ ? (pixel / pixels_ * channels_ + channel) * pixels_ + pixel % pixels_
                      : pixel * channels_ + channel;
  }

  // Calls use(rows, their first pixel's place in the block). A planar array's rows are channels.
  template <class Use>
  void ForEachRows(Range pixels, Range channels, Use use) const {
    for (Index first = pixels.first, count; first < pixels.end; first += count) {
      count = is_planar_ ? min(pixels.end - first, pixels_ - first % pixels_) : pixels.size();
      const Index at = At(first, channels.first);
      use(is_planar_ ? Rows{at, channels.size(), count, pixels_}
                     : Rows{at, count, channels.size(), channels_},
          first - pixels.first);
    }
  }

  void Read(const Microkernels&, const Input&, Range pixels, Range channels, float* to,
            Index pitch) const;
  // If it is planar, as WriteTransposed.
  void Write(const Microkernels&, const float* from, Index pitch, const Output&, Range pixels,
             Range channels) const;
  // Adds each channel's sum to scratch.
  void Sum(const Microkernels&, const Input&, Range pixels, Range channels, float* to) const;

 private:
  Index pixels_, channels_;
  bool is_planar_;
};

}  // namespace jk
