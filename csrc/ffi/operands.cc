#include "ffi/operands.h"

#include "ffi/source.h"
#include "runtime/isa.h"
#include "runtime/platform.h"
#include "runtime/view.h"

namespace jk {
namespace {

Type TypeNamed(std::string_view name) {
  const auto found = std::find(std::begin(kTypeNames), std::end(kTypeNames), name);
  return min(Type(found - kTypeNames), Type::kOther);
}

}  // namespace

Slot TakeSlot(Words& words, std::string_view name, Index count, Type only) {
  std::string_view text = words.Text(name);
  const Type type = TypeNamed(TakeUntil(text, '@'));
  if (only == Type::kOther ? type > Type::kF16 : type != only) {
    const std::string wanted(only == Type::kOther ? "float32, bfloat16 and float16"
                                                  : kTypeNames[int(only)]);
    throw std::invalid_argument("it takes only " + wanted + ", and " + std::string(name) + " is " +
                                std::string(kTypeNames[int(type)]));
  }
  return {NumberIn(text, 0, kMaxStep), count, type};
}

Type OneOf(const Words& words, std::string_view name, std::initializer_list<Type> types) {
  std::string_view text = Words(words).Text(name);
  const Type type = TypeNamed(TakeUntil(text, '@'));
  Require(std::count(types.begin(), types.end(), type),
          "a buffer is missing, or has a type that it does not take");
  return type;
}

const Buffer& Checked(const std::vector<Buffer>& buffers, const Slot& slot, bool is_result) {
  Require(slot.buffer < Index(buffers.size()), "a buffer is missing");
  const Buffer& b = buffers[slot.buffer];
  Require(b.count == slot.count && b.type == slot.type && b.is_result == is_result,
          "the buffers do not match the attributes");
  return b;
}

const Slot& Operands::Take(Words& words, Role role, std::string_view name, Index count, Type only) {
  if (words.Has(name)) slots_[role] = TakeSlot(words, name, count, only);
  return slots_[role];
}

const Slot& Operands::TakeX(Words& words, Index weight_batch, Index batch, const Sizes& sizes,
                            Index channels, Type only) {
  const Role role = is_backward ? kForwardInput : kSource;
  const Index count = Count({weight_batch, batch, sizes[0], sizes[1], sizes[2], channels});
  if (!words.Has("part0")) return Take(words, role, "x", count, only);
  source = std::make_shared<SourceOperands>(words, weight_batch, batch, sizes, channels);
  Require(only == Type::kOther || only == source->first_part().type, "x has another type");
  return slots_[role] = source->first_part();
}

void Operands::TakeChannelSteps(Words& words, Index channels, Index stretch, Index weight_batch) {
  stretch_ = stretch, pair_step_ = channels * weight_batch;
  Take(words, kBias, "bias", pair_step_);
  if (!words.Has("scale")) return;
  pairs_ = words.Size("pairs");
  Take(words, kScale, "scale", Count({pairs_, pair_step_}));
  Require(!!Take(words, kShift, "shift", pairs_ * pair_step_), "a buffer is missing");
  Take(words, kDivides, "divides", pairs_, Type::kF32);
}

void Operands::TakeNonlinearity(Words& words) {
  const std::string_view name = words.Text("activation", "identity");
  const char* const* const names = AvailableIsas().front()->activations;  // Every ISA's are alike.
  int index = 0;
  while (names[index] && name != names[index]) ++index;
  Require(names[index], "unknown activation");
  const Type before = TypeNamed(words.Text("cast_before", "float32"));
  const Type after = TypeNamed(words.Text("cast_after", "float32"));
  Require(max(before, after) <= Type::kF16, "unknown cast");
  activation_ = {index, words.Float("alpha", 0), before, after,
                 index == 0 && max(before, after) == Type::kF32};
  clamp_ = {words.Float("low", clamp_.low), words.Float("high", clamp_.high)};
  saves_output_ = words.Flag("saves_output");
}

void Operands::TakeQuantiser(Words& words) {
  const bool is_signed = slots_[kTarget].type == Type::kS8;
  const Index least = is_signed ? -128 : 0, most = is_signed ? 127 : 255;
  Take(words, kNextScale, "next_scale", 1, Type::kF32);
  Take(words, kNextZeroPoint, "next_zero_point", 1, Type::kF32);
  quantiser_.divides = words.Flag("next_divides");
  quantiser_.low = NumberIn(words.Text("next_low"), least, most);
  quantiser_.high = NumberIn(words.Text("next_high"), least, most);
}

bool Operands::TakePanels(Words& words, Index depth, Index columns, const Microkernels& uk,
                          bool reads_pairs) {
  const Index panel = NumberIn(words.Text("panel"), 1, kMaxStep);
  const Type type = OneOf(words, "panels", {Type::kF32, Type::kBF16});
  Require(type == Type::kF32 || depth % 2 == 0, "its weights do not make pairs");
  Take(words, kWeights, "panels", Count({RoundUp(columns, panel), depth}), type);
  const bool is_own = panel == uk.panel && (type == Type::kF32 || reads_pairs);
  depth_ = depth, columns_ = columns, foreign_panel_ = is_own ? 0 : panel;
  return is_own;
}

Arrays Operands::Bind(const std::vector<Buffer>& buffers, const Microkernels& uk,
                      std::vector<Scratch>& copies) const {
  void* data[kRoles] = {};
  for (int role = 0; role < kRoles; ++role) {
    const Slot& slot = slots_[role];
    if (!slot) continue;
    const Buffer& b = Checked(buffers, slot, role >= kTarget);
    if (b.is_result) AskForHugePages(b.data, b.count * Bytes(b.type));
    data[role] = b.data;
  }
  const auto floats = [&](Role role) { return static_cast<float*>(data[role]); };
  const auto input = [&](Role role) { return Input{data[role], slots_[role].type}; };
  // If it is `padded`, a vector may be read past the end.
  const auto widened = [&](Role role, bool padded) {
    const Slot& slot = slots_[role];
    if (!slot || slot.type == Type::kF64 || (slot.type == Type::kF32 && !padded))
      return floats(role);
    float* const copy = copies.emplace_back(RoundUp(slot.count, uk.lanes) + uk.lanes);
    Zero(copy + slot.count, uk.lanes), uk.read(input(role), {0, 1, slot.count, 0}, copy, 0);
    return copy;
  };

  Arrays a;
  a.source = {data[kSource], slots_[kSource].type, data[kSaved], saves_output_, clamp_};
  a.epilogue = {data[kTarget],
                slots_[is_backward ? kSource : kTarget].type,
                clamp_,
                activation_,
                data[kResidual],
                data[kDerivative],
                widened(kEmbedding, true),
                quantiser_};
  if (data[kNextScale]) a.epilogue.quantiser.scale = *floats(kNextScale);
  if (data[kNextZeroPoint]) a.epilogue.quantiser.zero_point = *floats(kNextZeroPoint);
  if (const void* const zero = data[kZeroPoint]) {
    a.source.zero_point = a.source.type == Type::kS8 ? *static_cast<const std::int8_t*>(zero)
                                                     : *static_cast<const std::uint8_t*>(zero);
  }
  a.target = is_backward ? Output{data[kTarget], slots_[kTarget].type} : a.epilogue;
  a.forward_input = input(kForwardInput), a.stored_weights = input(kWeights);
  a.stored_weights.rounds = rounds_weights;
  a.weights = widens_weights ? widened(kWeights, false) : floats(kWeights);
  const bool is_ragged = stretch_ % uk.lanes;
  a.steps = {widened(kBias, is_ragged),
             widened(kScale, is_ragged),
             widened(kShift, is_ragged),
             pairs_,
             pair_step_,
             floats(kDivides)};
  a.gate = widened(kGate, false), a.moments = floats(kMoments);
  a.segment_positions = static_cast<std::int32_t*>(data[kSegmentPositions]);
  a.dw = floats(kDw), a.dbias = floats(kDbias), a.sums = floats(kSums);
  a.values = floats(kValues), a.dvalues = floats(kDvalues);
  for (int i = 0; i < kMaxScoreSteps; ++i) {
    a.step_operands[i] = data[kStepOperands + i],
    a.step_gradients[i] = floats(Role(kStepGradients + i));
  }
  if (!foreign_panel_) return a;

  float* const ordinary = copies.emplace_back(depth_ * columns_);
  if (a.stored_weights.type == Type::kF32) {
    Unpack(a.weights, ordinary);
  } else {
    Unpack(static_cast<const std::uint16_t*>(data[kWeights]),
           reinterpret_cast<std::uint16_t*>(ordinary));
  }
  a.stored_weights.data = ordinary;
  return a;
}

// Weights that were prepared on another processor become ordinary ones again.
template <class T>
void Operands::Unpack(const T* panels, T* to) const {
  constexpr Index kKr = sizeof(float) / sizeof(T);
  for (Index row = 0; row < depth_; ++row) {
    for (Index first = 0; first < columns_; first += foreign_panel_) {
      const T* from = panels + first * depth_ + (row - row % kKr) * foreign_panel_ + row % kKr;
      for (Index left = min(foreign_panel_, columns_ - first); left > 0; --left, from += kKr)
        *to++ = *from;
    }
  }
}

}  // namespace jk
