// A custom call, checked and planned: one layer, or the layers of a block.
#pragma once

#include "ffi/operands.h"
#include "runtime/isa.h"

namespace jk {

// Both steps throw invalid_argument with what is wrong, or bad_alloc.
class Call {
 public:
  // The layers are as in Words, with ";" between them.
  Call(std::string_view layers, const Isas&, Index threads);

  void Run(const std::vector<Buffer>&, const Pool&) const;

  const Operator& plan() const { return *plan_; }

 private:
  std::vector<Operands> layers_;
  Plan plan_;
};

}  // namespace jk
