// Runs the kernels without XLA, on buffers of exactly the right size, for sanitizers and emulators.
//
//   driver              lists the ISAs, each with the width of its panels
//   driver ISA THREADS  reads calls from stdin, and writes their results
//
// A call is lines of `name value` for its attributes, ended by `end 0`. In a block, the
// names start with "layer0." and so on. Then come lines of
// `name bytes type` for its operands and then its results, each list ended by `end 0 0`. An
// operand's bytes follow its line. The bytes of `saved` are left out: they are the last result of
// the call before.
#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "ffi/dispatch.h"
#include "runtime/geometry.h"
#include "runtime/isa.h"

namespace jk::wide {
extern const Microkernels kMicrokernels;
}

namespace {

using namespace jk;
using Attributes = std::map<std::string, std::string>;
using Array = std::vector<char>;

Description Describe(const Attributes& a, const std::string& prefix) {
  const auto text = [&](const std::string& name) -> const std::string& {
    return a.at(prefix + name);
  };
  const auto integer = [&](const std::string& name) { return Index(std::stoll(text(name))); };
  const auto real = [&](const char* name) { return std::strtof(text(name).c_str(), nullptr); };
  const auto axis = [&](const std::string& n) {
    return AxisDescription{integer(n + ".size"),   integer(n + ".out_size"), integer(n + ".taps"),
                           integer(n + ".stride"), integer(n + ".dilation"), integer(n + ".low")};
  };
  return {text("kernel"),
          text("isa"),
          text("buffers"),
          text("channels_first") == "True",
          text("mirrors_weights") == "True",
          integer("weight_batch"),
          integer("batch"),
          integer("groups"),
          integer("in_per_group"),
          integer("out_per_group"),
          real("epsilon"),
          text("is_centred") == "True",
          integer("panel"),
          axis("depth"),
          axis("height"),
          axis("width"),
          {text("epilogue.activation"), real("epilogue.alpha"), real("epilogue.low"),
           real("epilogue.high"), text("epilogue.saves_output") == "True"}};
}

void RunCalls(std::vector<Call>& calls, const std::string& isa, Index threads) {
  std::vector<std::thread> helpers;
  const Pool pool = {threads, [&](auto work) { helpers.emplace_back(work); }};
  const auto find_isa = [&](const Problem& p) {
    return isa == "wide" ? &wide::kMicrokernels : FindMicrokernels(isa, p);
  };
  if (const char* fault = CheckAndRun(calls, find_isa, pool)) std::cerr << fault, std::exit(3);
  for (std::thread& helper : helpers) helper.join();
}

// False at the end of the input.
bool ReadAndRun(const std::string& isa, Index threads, Array& last_result) {
  Attributes attributes;
  std::string name, value;
  while (std::cin >> name && std::cin.get() && getline(std::cin, value) && name != "end")
    attributes[name] = value;
  if (attributes.empty()) return false;
  std::vector<Call> calls;
  for (const std::string prefix : {"", "layer0.", "layer1.", "layer2."}) {
    if (!attributes.count(prefix + "kernel")) continue;
    calls.push_back(
        {Describe(attributes, prefix), attributes.at("handler") == "jkernels_backward"});
  }

  std::deque<Array> arrays;
  std::vector<Buffer> buffers;
  std::size_t operands = 0;
  for (const bool is_result : {false, true}) {
    operands = buffers.size();
    for (Index size, type; std::cin >> name >> size >> type && std::cin.get() && name != "end";) {
      // All ones is a NaN in every type, so an element that is never written shows.
      Array& bytes = arrays.emplace_back(name == "saved" ? last_result : Array(size, '\xff'));
      if (!is_result && name != "saved") std::cin.read(bytes.data(), size);
      buffers.push_back({bytes.data(), size / Bytes(Type(type)), Type(type)});
    }
  }
  if (const char* fault = Assign(buffers, operands, calls)) std::cerr << fault, std::exit(3);
  RunCalls(calls, isa, threads);
  for (std::size_t i = operands; i < arrays.size(); ++i) {
    std::cout.write(arrays[i].data(), arrays[i].size());
  }
  last_result = arrays.back();
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  if (argc < 3) {
    std::vector<const Microkernels*> isas = AvailableIsas();
    isas.push_back(&wide::kMicrokernels);
    for (const Microkernels* isa : isas) std::cout << isa->name << ' ' << isa->panel << '\n';
    return 0;
  }
  for (Array last_result; ReadAndRun(argv[1], std::atoi(argv[2]), last_result);) {
  }
}
