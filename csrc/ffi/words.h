// The text that describes one layer of a call: its kernel's name, and then words like `key=value`.
//
// Saved programs hold it. A key that is absent has a default, and one that nothing reads is an
// error. So a later release may add a key, and an earlier one refuses a call that needs it.
#pragma once

#include <charconv>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/operator.h"

namespace jk {

// Removes and returns what comes before the first separator.
inline std::string_view TakeUntil(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(min(taken.size() + 1, text.size()));
  return taken;
}

constexpr char kOutOfRange[] = "a size or a step is out of range";
constexpr const char* kAxisNames[] = {"depth", "height", "width"};

// With these, no offset overflows.
constexpr Index kMaxStep = 1 << 20, kMaxSize = Index{1} << 40;

inline Index NumberIn(std::string_view text, Index least, Index most, int base = 10) {
  Index number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  Require(
      error == std::errc() && end == text.data() + text.size() && least <= number && number <= most,
      kOutOfRange);
  return number;
}

inline float FloatOfBits(std::uint32_t bits) {
  float number;
  std::memcpy(&number, &bits, sizeof bits);
  return number;
}

// The number of elements of a shape.
inline Index Count(std::initializer_list<Index> shape) {
  Index count = 1;
  for (const Index size : shape) {
    Require(!__builtin_mul_overflow(count, size, &count) && count <= kMaxSize, kOutOfRange);
  }
  return count;
}

// Each key is read once.
class Words {
 public:
  explicit Words(std::string_view text) : kernel(TakeUntil(text, ' ')) {
    while (!text.empty()) {
      std::string_view word = TakeUntil(text, ' ');
      const std::string_view key = TakeUntil(word, '=');
      values_[key] = word;
    }
  }

  const std::string_view kernel;

  bool Has(std::string_view key) const { return values_.count(key); }
  bool Flag(std::string_view key) { return values_.erase(key); }

  std::string_view Text(std::string_view key, std::string_view absent = {}) {
    const auto node = values_.extract(key);
    return node ? node.mapped() : absent;
  }

  // Takes the words whose keys start so, without that.
  Words Prefixed(std::string_view prefix) {
    Words found("");
    auto word = values_.lower_bound(prefix);
    for (; word != values_.end() && word->first.substr(0, prefix.size()) == prefix;
         word = values_.erase(word)) {
      found.values_[word->first.substr(prefix.size())] = word->second;
    }
    return found;
  }

  Index Size(std::string_view key) { return NumberIn(Text(key, "1"), 1, kMaxSize); }

  // Its bits, in hexadecimal, which no locale reads otherwise.
  float Float(std::string_view key, float absent) {
    return Has(key) ? FloatOfBits(NumberIn(Text(key), 0, UINT32_MAX, 16)) : absent;
  }

  // So many numbers from 0 to `most`, as their steps from the one before. "step*n" is n steps.
  std::vector<Index> List(std::string_view key, Index count, Index most) {
    std::vector<Index> numbers;
    for (std::string_view text = Text(key); !text.empty();) {
      std::string_view run = TakeUntil(text, ',');
      const Index step = NumberIn(TakeUntil(run, '*'), -most, most);
      for (Index n = NumberIn(run.empty() ? "1" : run, 1, count - numbers.size()); n > 0; --n) {
        numbers.push_back((numbers.empty() ? 0 : numbers.back()) + step);
        Require(0 <= numbers.back() && numbers.back() <= most, kOutOfRange);
      }
    }
    Require(Index(numbers.size()) == count, kOutOfRange);
    return numbers;
  }

  // Of the forward pass. Each is "size,out_size,taps,stride,dilation,low", and tap k of output o
  // reads input o * stride + k * dilation - low.
  void Axes(Axis (&axes)[3]) {
    Axis* axis = axes;
    for (const char* key : kAxisNames) {
      std::string_view text = Text(key, "1,1,1,1,1,0");
      const auto next = [&](Index least, Index most) {
        return NumberIn(TakeUntil(text, ','), least, most);
      };
      *axis++ = {
          next(1, kMaxSize), next(1, kMaxSize),        next(1, kMaxSize), next(1, kMaxStep), 1,
          next(1, kMaxStep), next(-kMaxSize, kMaxSize)};
      Count({axis[-1].taps, axis[-1].dilation}), Count({axis[-1].target, axis[-1].stride});
    }
  }

  void RequireAllRead() const {
    if (values_.empty()) return;
    throw std::invalid_argument("it takes no " + std::string(values_.begin()->first));
  }

 private:
  std::map<std::string_view, std::string_view> values_;
};

}  // namespace jk
