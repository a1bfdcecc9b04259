// A problem's arrays as T: double if they are float64, and otherwise float.
#pragma once

#include <vector>

#include "runtime/sums.h"

namespace jk {

// As Microkernels::read. A float64 array has no epilogue.
inline void ReadRows(const Microkernels& uk, const Input& in, const Rows& r, float* to,
                     Index pitch) {
  uk.read(in, r, to, pitch);
}
inline void ReadRows(const Microkernels& uk, const Input& in, const Rows& r, double* to,
                     Index pitch) {
  uk.copy_doubles(static_cast<const double*>(in.data) + r.at, r.step, r.rows, r.count, to, pitch);
}

inline void WriteRows(const Microkernels& uk, const float* from, Index pitch, const Output& out,
                      const Rows& r) {
  uk.write(from, pitch, out, r);
}
inline void WriteRows(const Microkernels& uk, const double* from, Index pitch, const Output& out,
                      const Rows& r) {
  uk.copy_doubles(from, pitch, r.rows, r.count, static_cast<double*>(out.data) + r.at, r.step);
}

template <class T>
const FirKernels<T>& FirOf(const Microkernels& uk) {
  if constexpr (sizeof(T) == 4) return uk.fir_floats;
  if constexpr (sizeof(T) == 8) return uk.fir_doubles;
}

template <class T>
const T* WeightsAs(const Problem& p) {
  return static_cast<const T*>(sizeof(T) == 4 ? p.weights : p.stored_weights.data);
}

// Where the taps from one source channel to a target channel lie, in the forward pass's w. The
// target is counted through the weight batch, and the source in its group.
struct Filter {
  Index first, step;

  Filter(const Convolution& p, Index target, Index source) {
    const Index all = TargetChannels(p), taps = Taps(p), own = target % all;
    const Index inputs = p.backward ? p.target_per_group : p.source_per_group;
    const Index outputs = p.backward ? SourceChannels(p) : all;
    const Index input = p.backward ? own % inputs : source;
    const Index output = p.backward ? own / inputs * p.source_per_group + source : own;
    step = p.channels_first ? 1 : inputs * outputs;
    first = target / all * Weights(p) +
            (p.channels_first ? (output * inputs + input) * taps : input * outputs + output);
    if (p.backward) first += (taps - 1) * step, step = -step;
  }

  Index operator[](Index tap) const { return first + tap * step; }
};

// dw and dbias in double, with a copy for each run of blocks.
class FilterSums {
 public:
  // A run holds its own copy, so few weights allow more runs.
  static Index Runs(const Convolution& p, Index most) {
    const Index weights = p.finds_dw ? p.weight_batch * Weights(p) : 1;
    return clamp<Index>((128 << 10) / weights, min<Index>(most, 2), most);
  }

  FilterSums(const Problem& p, Index runs)
      : p_(p),
        runs_(runs),
        weights_(p.dw ? p.weight_batch * Weights(p) : 0),
        biases_(p.dbias ? p.weight_batch * SourceChannels(p) : 0),
        copy_(RoundUp(weights_ + biases_, 16)),
        sums_(runs * copy_) {}

  double* Dw(Index run, Index target, Index source) const {
    return sums_.data() + run * copy_ + (target * p_.source_per_group + source) * Taps(p_);
  }
  double* Dbias(Index run) const { return sums_.data() + run * copy_ + weights_; }

  // Dw holds the sums of these taps, in this order. The others' are zero.
  template <class T>
  void AddUp(const std::vector<Index>& taps, const Machine& machine, const Pool& pool) const {
    double* const total = sums_.data();
    AddCopies(machine, pool, total, copy_, total + copy_, runs_ - 1, copy_);
    std::copy_n(Dbias(0), biases_, p_.dbias);
    if (!p_.dw) return;
    T* const dw = reinterpret_cast<T*>(p_.dw);
    if (Index(taps.size()) < Taps(p_)) std::fill_n(dw, weights_, 0);
    for (Index target = 0; target < p_.weight_batch * TargetChannels(p_); ++target) {
      for (Index source = 0; source < p_.source_per_group; ++source) {
        const Filter filter(p_, target, source);
        const double* from = Dw(0, target, source);
        for (const Index tap : taps) dw[filter[tap]] = *from++;
      }
    }
  }

 private:
  const Problem& p_;
  const Index runs_, weights_, biases_, copy_;
  mutable std::vector<double> sums_;
};

}  // namespace jk
