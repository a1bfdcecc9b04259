// One head's matrices, as the packed GEMM multiplies by them.
#pragma once

#include "runtime/view.h"

namespace jk {

constexpr Index kChunkKeys = 256;  // whose panels stay in cache while a block's rows pass

// A matrix whose rows lie `pitch` apart.
template <class T>
struct Matrix {
  T* data;
  Index rows, columns, pitch;

  T* Row(Index row) const { return data + row * pitch; }
  Matrix Part(Range own) const { return {Row(own.first), own.size(), columns, pitch}; }
  Rows rows_of() const { return {0, rows, columns, pitch}; }
  operator Matrix<const T>() const { return {data, rows, columns, pitch}; }
};

// Its rows may be read and written to the end of a vector.
inline Matrix<float> InScratch(Reusable& scratch, const Microkernels& uk, Index rows,
                               Index columns) {
  const Index pitch = Pitch(columns, uk.lanes);
  return {scratch.Get(rows * pitch), rows, columns, pitch};
}

inline const float* const* ListRows(Reusable& scratch, const Matrix<const float>& m) {
  const float** const rows = scratch.Get<const float*>(m.rows);
  for (Index i = 0; i < m.rows; ++i) rows[i] = m.Row(i);
  return rows;
}

// Rows of an array of any type, as floats: where they lie, or else widened into scratch.
inline Matrix<const float> AsFloats(const Input& array, const Rows& r, Reusable& scratch,
                                    const Microkernels& uk) {
  if (IsPlain(array))
    return {static_cast<const float*>(array.data) + r.at, r.rows, r.count, r.step};
  const Matrix<float> found = InScratch(scratch, uk, r.rows, r.count);
  uk.read(array, r, found.data, found.pitch);
  return found;
}

// The right operand of products: the keys or the values, transposed or not. With a dot product,
// both operands are rounded to its lanes.
class PackedMatrix {
 public:
  PackedMatrix(const Microkernels& uk, const DotKernel* dot, Workspace& workspace)
      : uk_(uk),
        dot_(dot),
        scratch_(workspace.Next()),
        rows_(workspace.Next()),
        lanes_(workspace.Next()) {}

  void Pack(const Matrix<const float>& m) {
    Reserve(dot_ ? CeilDiv(m.rows, dot_->kr) : m.rows, m.columns);
    (dot_ ? dot_->pack_weights : uk_.pack)({m.data}, m.rows_of(), panels_, depth_ * uk_.panel);
  }

  void PackTransposed(const Matrix<const float>& floats) {
    const Matrix<const float> m = InLanes(floats);
    Reserve(m.columns, m.rows);
    const Range all = {0, m.rows};
    for (Index i = 0; i < all.Parts(uk_.panel); ++i) {
      const Matrix<const float> part = m.Part(all.Part(i, uk_.panel));
      float* const panel = panels_ + i * depth_ * uk_.panel;
      if (part.rows % uk_.lanes) Zero(panel, depth_ * uk_.panel);
      uk_.transpose(part.data, part.rows_of(), panel, uk_.panel);
    }
  }

  // c = a times this. `c` is in scratch.
  void Multiply(const Matrix<const float>& a, const Matrix<float>& c) const {
    IgemmArgs args;
    args.a = ListRows(rows_, InLanes(a)), args.rows = a.rows;
    args.b_panel = depth_ * uk_.panel, args.c_row = c.pitch;
    for (Index column = 0; column < columns_; column += kChunkKeys) {
      args.c = c.data + column,
      args.columns = RoundUp(min(kChunkKeys, columns_ - column), uk_.lanes);
      for (args.offset = 0; args.offset < depth_; args.offset += kChunkKeys) {
        args.depth = min(kChunkKeys, depth_ - args.offset), args.accumulates = args.offset > 0;
        args.b = panels_ + column * depth_ + args.offset * uk_.panel;
        (dot_ ? dot_->igemm : uk_.igemm)(args);
      }
    }
  }

 private:
  Matrix<const float> InLanes(const Matrix<const float>& m) const {
    if (!dot_) return m;
    const Matrix<float> found = InScratch(lanes_, uk_, m.rows, CeilDiv(m.columns, dot_->kr));
    dot_->pack_inputs({m.data}, m.rows_of(), found.data, found.pitch);
    return found;
  }

  void Reserve(Index depth, Index columns) {
    depth_ = depth, columns_ = columns;
    panels_ = scratch_.Get(depth * RoundUp(columns, uk_.panel));
  }

  const Microkernels& uk_;
  const DotKernel* const dot_;
  Reusable &scratch_, &rows_, &lanes_;
  float* panels_;
  Index depth_, columns_;
};

// The gradient of the keys or of the values, summed over blocks of queries.
class GradientSum {
 public:
  GradientSum(const Microkernels& uk, Workspace& workspace, Index keys, Index width)
      : uk_(uk),
        keys_(keys),
        columns_{0, width},
        sums_(workspace.Next().Get(keys * RoundUp(width, uk.lanes))),
        panel_(workspace.Next()),
        rows_(workspace.Next()) {}

  // Adds the transpose of `scores` times b, or with `is_first` starts from that.
  void Add(const Matrix<const float>& scores, const Matrix<const float>& b, bool is_first) {
    const float* const* const rows = ListRows(rows_, scores);
    float* const panel = panel_.Get(b.rows * uk_.panel);
    ForEachPanel([&](Range own, float* sums, Index pitch) {
      uk_.read({b.data}, {own.first, b.rows, own.size(), b.pitch}, panel, pitch);
      uk_.wgrad({rows, 0, b.rows, panel, sums, keys_, pitch, !is_first});
    });
  }

  void Write(float* array, const Rows& to) const {
    ForEachPanel([&](Range own, float* sums, Index pitch) {
      uk_.write(sums, pitch, {array}, {to.at + own.first, keys_, own.size(), to.step});
    });
  }

 private:
  template <class Use>
  void ForEachPanel(Use use) const {
    for (Index i = 0; i < columns_.Parts(uk_.panel); ++i) {
      const Range own = columns_.Part(i, uk_.panel);
      use(own, sums_ + own.first * keys_, RoundUp(own.size(), uk_.lanes));
    }
  }

  const Microkernels& uk_;
  const Index keys_;
  const Range columns_;
  float* const sums_;  // [panel][key][column]
  Reusable &panel_, &rows_;
};

}  // namespace jk
