// Transposes a block of an array into scratch, or back, in pieces that stay in the first-level
// cache.
#pragma once

#include "runtime/tasks.h"

namespace jk {

class Transposer {
 public:
  explicit Transposer(const Microkernels& uk)
      : uk_(uk), piece_(uk.lanes * Pitch(kColumns, uk.lanes)) {}

  // Reads rows into the columns of scratch.
  void Read(const Input& in, const Rows& r, float* to, Index pitch) {
    if (IsPlain(in)) return uk_.transpose(static_cast<const float*>(in.data), r, to, pitch);
    ForEachPiece(r, [&](const Rows& part, Index row, Index column, Index own_pitch) {
      uk_.read(in, part, piece_, own_pitch);
      uk_.transpose(piece_, {0, part.rows, part.count, own_pitch}, to + column * pitch + row,
                    pitch);
    });
  }

  // Writes the columns of scratch as rows. A plain output's clamp has been applied already.
  void Write(const float* from, Index pitch, const Output& out, const Rows& r) {
    if (IsPlain(out)) {
      return uk_.transpose(from, {0, r.count, r.rows, pitch}, static_cast<float*>(out.data) + r.at,
                           r.step);
    }
    ForEachPiece(r, [&](const Rows& part, Index row, Index column, Index own_pitch) {
      uk_.transpose(from, {column * pitch + row, part.count, part.rows, pitch}, piece_, own_pitch);
      uk_.write(piece_, own_pitch, out, part);
    });
  }

 private:
  static constexpr Index kColumns = 256;

  template <class Use>
  void ForEachPiece(const Rows& r, Use use) const {
    for (Index row = 0; row < r.rows; row += uk_.lanes) {
      for (Index column = 0; column < r.count; column += kColumns) {
        const Index count = min(kColumns, r.count - column);
        use(Rows{r.at + row * r.step + column, min(uk_.lanes, r.rows - row), count, r.step}, row,
            column, Pitch(count, uk_.lanes));
      }
    }
  }

  const Microkernels& uk_;
  const Scratch piece_;  // for what must also be converted
};

}  // namespace jk
