// The words and the buffers of an x that is gathered.
#pragma once

#include "ffi/operands.h"
#include "runtime/gather.h"

namespace jk {

// Part i is the buffer `part<i>`, and `part<i>_channels=image_floats,first,count,step`. It has a
// list `part<i>_<axis>` for each axis, unless its pixels are x's own. The words of the steps are
// those of an epilogue, after `source_`.
class SourceOperands {
 public:
  SourceOperands(Words&, Index weight_batch, Index batch, const Sizes& sizes, Index channels);

  const Slot& first_part() const { return parts_[0]; }
  const Gather& plan() const { return plan_; }
  // The most channels that each part is a multiple of; or 0 if they cannot be read as they are.
  Index unit() const;
  Gathered Bind(const std::vector<Buffer>&, const Microkernels&,
                std::vector<Scratch>& copies) const;

 private:
  Part ReadPart(Words&, const std::string& name, Index first_channel) const;

  Gather plan_;
  std::vector<Slot> parts_;
  Operands steps_;
};

}  // namespace jk
