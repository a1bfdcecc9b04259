// Which of a call's buffers are one layer's arrays, and the steps that have no operand.
#pragma once

#include <vector>

#include "ffi/words.h"
#include "runtime/view.h"

namespace jk {

struct Buffer {
  void* data;
  Index count;
  Type type;
  bool is_result;
};

// As the words name them, in the order of Type.
constexpr std::string_view kTypeNames[] = {"float32", "bfloat16", "float16", "float64", "int32",
                                           "bool",    "int8",     "uint8",   "other"};

// The fields of Arrays. The results come last.
enum Role {
  kSource,
  kSaved,
  kForwardInput,
  kWeights,
  kGate,
  kBias,
  kScale,
  kShift,
  kDivides,
  kEmbedding,
  kResidual,
  kSegmentPositions,
  kMoments,
  kZeroPoint,
  kNextScale,
  kNextZeroPoint,
  kValues,
  kStepOperands,
  kTarget = kStepOperands + kMaxScoreSteps,
  kDerivative,
  kSums,
  kDw,
  kDbias,
  kDvalues,
  kStepGradients,
  kRoles = kStepGradients + kMaxScoreSteps
};

// What a word like `x=float32@0` promises.
struct Slot {
  Index buffer = -1, count = 0;
  Type type = Type::kF32;

  explicit operator bool() const { return buffer >= 0; }
};

// Without `only`, the type is any float of up to 32 bits.
Slot TakeSlot(Words&, std::string_view name, Index count, Type only);
// The type that a buffer's word names, which must be one of these.
Type OneOf(const Words&, std::string_view name, std::initializer_list<Type>);
const Buffer& Checked(const std::vector<Buffer>&, const Slot&, bool is_result);

class SourceOperands;

class Operands {
 public:
  // As TakeSlot, if the words have it.
  const Slot& Take(Words&, Role, std::string_view name, Index count, Type only = Type::kOther);
  // x, which may be gathered. Its slot is then that of its first part.
  const Slot& TakeX(Words&, Index weight_batch, Index batch, const Sizes&, Index channels,
                    Type only = Type::kOther);
  const Slot& operator[](Role role) const { return slots_[role]; }

  // A kernel's vectors start at multiples of `stretch` channels, and at whole vectors after those.
  void TakeChannelSteps(Words&, Index channels, Index stretch, Index weight_batch);
  void TakeNonlinearity(Words&);
  void TakeQuantiser(Words&);
  // Prepared weights, in panels of a width that the words give. In bfloat16, each column of a panel
  // holds pairs of rows. Returns whether the kernel can read them so.
  bool TakePanels(Words&, Index depth, Index columns, const Microkernels&, bool reads_pairs);

  Index pairs() const { return pairs_; }
  bool has_steps() const {
    return slots_[kBias] || pairs_ || activation_.index || HasBound(clamp_);
  }

  // Checks the buffers. What the kernels cannot read in place goes to `copies`, which spares XLA an
  // operation and the threads a hand-over.
  Arrays Bind(const std::vector<Buffer>&, const Microkernels&, std::vector<Scratch>& copies) const;

  bool is_backward = false, widens_weights = false, rounds_weights = false;
  std::shared_ptr<const SourceOperands> source;

 private:
  template <class T>
  void Unpack(const T* panels, T* to) const;

  Slot slots_[kRoles];
  Activation activation_;
  Clamp clamp_;
  Quantiser quantiser_;
  bool saves_output_ = false;  // whether the backward pass gets y, and not the derivative
  Index pairs_ = 0, stretch_ = 0, pair_step_ = 0;
  Index foreign_panel_ = 0, depth_ = 0, columns_ = 0;
};

}  // namespace jk
