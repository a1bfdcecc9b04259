#include "runtime/view.h"

#include "runtime/gather.h"

namespace jk {
namespace {

// Calls use(rows, first row, first column, scratch, its pitch) for pieces that stay in the
// first-level cache.
template <class Use>
void ForEachPiece(const Microkernels& uk, const Rows& r, Use use) {
  constexpr Index kColumns = 256;
  alignas(kLineBytes) float piece[kMaxLanes * (kColumns + kMaxLanes)];
  for (Index row = 0; row < r.rows; row += uk.lanes) {
    for (Index column = 0; column < r.count; column += kColumns) {
      const Index count = min(kColumns, r.count - column);
      use(Rows{r.at + row * r.step + column, min(uk.lanes, r.rows - row), count, r.step}, row,
          column, piece, Pitch(count, uk.lanes));
    }
  }
}

// Rows with no gaps between them, in the array or in scratch, are one.
Rows Joined(const Rows& r, Index pitch) {
  return r.step == r.count && pitch == r.count ? Rows{r.at, 1, r.rows * r.count, 0} : r;
}

}  // namespace

void ReadTransposed(const Microkernels& uk, const Input& in, const Rows& r, float* to,
                    Index pitch) {
  if (IsPlain(in)) return uk.transpose(static_cast<const float*>(in.data), r, to, pitch);
  ForEachPiece(uk, r, [&](const Rows& part, Index row, Index column, float* piece, Index step) {
    uk.read(in, part, piece, step);
    uk.transpose(piece, {0, part.rows, part.count, step}, to + column * pitch + row, pitch);
  });
}

void WriteTransposed(const Microkernels& uk, const float* from, Index pitch, const Output& out,
                     const Rows& r) {
  if (IsPlain(out)) {
    return uk.transpose(from, {0, r.count, r.rows, pitch}, static_cast<float*>(out.data) + r.at,
                        r.step);
  }
  ForEachPiece(uk, r, [&](const Rows& part, Index row, Index column, float* piece, Index step) {
    uk.transpose(from, {column * pitch + row, part.count, part.rows, pitch}, piece, step);
    uk.write(piece, step, out, part);
  });
}

void View::Read(const Microkernels& uk, const Input& in, Range pixels, Range channels, float* to,
                Index pitch) const {
  if (in.gathered) {
    const Range own = {in.first_pixel + pixels.first, in.first_pixel + pixels.end};
    return in.gathered->Read(uk, own, channels, to, pitch);
  }
  ForEachRows(pixels, channels, [&](const Rows& rows, Index place) {
    is_planar_ ? ReadTransposed(uk, in, rows, to + place * pitch, pitch)
               : uk.read(in, Joined(rows, pitch), to, pitch);
  });
}

void View::Write(const Microkernels& uk, const float* from, Index pitch, const Output& out,
                 Range pixels, Range channels) const {
  ForEachRows(pixels, channels, [&](const Rows& rows, Index place) {
    is_planar_ ? WriteTransposed(uk, from + place * pitch, pitch, out, rows)
               : uk.write(from, pitch, out, Joined(rows, pitch));
  });
}

void View::Sum(const Microkernels& uk, const Input& in, Range pixels, Range channels,
               float* to) const {
  ForEachRows(pixels, channels, [&](const Rows& rows, Index) {
    (is_planar_ ? uk.sum_rows : uk.sum_columns)(in, rows, to);
  });
}

}  // namespace jk
