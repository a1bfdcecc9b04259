#include "ffi/call.h"

#include "ffi/readers.h"
#include "ffi/source.h"

namespace jk {

constexpr Index kMaxLayers = 3;

Call::Call(std::string_view layers, const Isas& isas, Index threads) {
  std::vector<Words> words;
  do words.emplace_back(TakeUntil(layers, ';'));
  while (!layers.empty());
  Require(words.size() <= kMaxLayers, "the layers do not make a block");
  layers_.resize(words.size());
  Words& first = words[0];
  if (const auto read = ReaderOf(first.kernel); read && words.size() == 1) {
    plan_ = read(first, layers_[0], {FindIsa(isas, first.Text("isa"), kMaxLanes), threads});
  } else {
    plan_ = ReadConvolutions(words, layers_, isas, threads);
  }
  for (const Words& own : words) own.RequireAllRead();
}

void Call::Run(const std::vector<Buffer>& buffers, const Pool& pool) const {
  std::vector<Scratch> copies;
  Arrays arrays[kMaxLayers];
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    arrays[i] = layers_[i].Bind(buffers, plan_->uk, copies);
    if (i) arrays[i - 1].next = arrays + i;
  }
  Gathered x;
  if (const Operands& first = layers_[0]; first.source) {
    x = first.source->Bind(buffers, plan_->uk, copies);
    (first.is_backward ? arrays[0].forward_input : arrays[0].source).gathered = &x;
  }
  plan_->Run(arrays[0], pool);
}

}  // namespace jk
