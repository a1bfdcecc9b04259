// Tells whole numbers, and fixed-point ones, from ordinary floats. Their direct sums may be exact.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/geometry.h"

namespace jk {

// Of numbers that came from an array of T.
template <class T>
class Spread {
 public:
  // It stops reading at the first sign of ordinary floats.
  void Add(const double* values, Index count) {
    for (Index i = 0; i < count && is_coarse(); ++i) {
      const double magnitude = std::abs(values[i]);
      if (magnitude == 0) continue;
      is_finite_ = std::isfinite(magnitude);
      largest_ = max(largest_, magnitude), step_ = min(step_, LowestBit(magnitude));
    }
  }

  bool is_zero() const { return is_finite_ && largest_ == 0; }
  bool is_coarse() const { return is_finite_ && (step_ >= 1 || largest_ <= step_ * kSteps); }
  double step() const { return step_; }  // Each number is a multiple of it.

 private:
  // The product of two numbers with so few steps fits in a T.
  static constexpr double kSteps = Index{1} << std::numeric_limits<T>::digits / 2;

  static double LowestBit(double magnitude) {
    std::uint64_t bits;
    std::memcpy(&bits, &magnitude, sizeof bits);
    if (bits << 12 == 0) return magnitude;
    bits &= bits - 1;
    double rest;
    std::memcpy(&rest, &bits, sizeof rest);
    return magnitude - rest;
  }

  double largest_ = 0, step_ = INFINITY;
  bool is_finite_ = true;
};

}  // namespace jk
