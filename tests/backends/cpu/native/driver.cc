// Runs the kernels without XLA, on buffers of exactly the right size, for sanitizers and emulators.
//
//   driver              lists the ISAs
//   driver ISA THREADS  reads calls from stdin, and writes their results
//
// A call is lines of `name value` for its attributes, ended by `end 0`. Then come lines of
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

#include "ffi/call.h"
#include "runtime/geometry.h"
#include "runtime/isa.h"

namespace jk::wide {
extern const Microkernels kMicrokernels;
}

namespace {

using namespace jk;
using Attributes = std::map<std::string, std::string>;
using Array = std::vector<char>;

Description Describe(const Attributes& a) {
  const auto integer = [&](const std::string& name) { return Index(std::stoll(a.at(name))); };
  const auto real = [&](const char* name) { return std::strtof(a.at(name).c_str(), nullptr); };
  const auto axis = [&](const std::string& n) {
    return AxisDescription{integer(n + ".size"),   integer(n + ".out_size"), integer(n + ".taps"),
                           integer(n + ".stride"), integer(n + ".dilation"), integer(n + ".low")};
  };
  return {a.at("kernel"),
          a.at("isa"),
          {},
          a.at("channels_first") == "True",
          integer("weight_batch"),
          integer("batch"),
          integer("groups"),
          integer("in_per_group"),
          integer("out_per_group"),
          axis("depth"),
          axis("height"),
          axis("width"),
          {a.at("epilogue.activation"), real("epilogue.alpha"), real("epilogue.low"),
           real("epilogue.high"), a.at("epilogue.saves_output") == "True"}};
}

void RunCall(const Call& call, const std::string& isa, Index threads) {
  Problem p;
  if (const char* fault = Check(call, p)) std::cerr << fault, std::exit(3);
  std::vector<std::thread> helpers;
  const Pool pool = {threads, [&](auto work) { helpers.emplace_back(work); }};
  const Microkernels& uk = isa == "wide" ? wide::kMicrokernels : *FindMicrokernels(isa, p);
  if (!Run(call, p, uk, pool)) std::exit(4);
  for (std::thread& helper : helpers) helper.join();
}

// False at the end of the input.
bool ReadAndRun(const std::string& isa, Index threads, Array& last_result) {
  Attributes attributes;
  std::string name, value;
  while (std::cin >> name >> value && name != "end") attributes[name] = value;
  if (attributes.empty()) return false;
  Call call = {Describe(attributes), attributes.at("handler") == "jkernels_backward"};

  std::deque<Array> arrays;
  std::vector<Buffer> buffers;
  std::string names;
  std::size_t operands = 0;
  for (const bool is_result : {false, true}) {
    operands = buffers.size();
    for (Index size, type; std::cin >> name >> size >> type && std::cin.get() && name != "end";) {
      // All ones is a NaN in every type, so an element that is never written shows.
      Array& bytes = arrays.emplace_back(name == "saved" ? last_result : Array(size, '\xff'));
      if (!is_result && name != "saved") std::cin.read(bytes.data(), size);
      buffers.push_back({bytes.data(), size / Bytes(Type(type)), Type(type)});
      names += name + " ";
    }
  }
  call.description.buffers = names;
  if (const char* fault = Assign(buffers, operands, call)) std::cerr << fault, std::exit(3);
  RunCall(call, isa, threads);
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
    for (const Microkernels* isa : AvailableIsas()) std::cout << isa->name << '\n';
    std::cout << wide::kMicrokernels.name << '\n';
    return 0;
  }
  for (Array last_result; ReadAndRun(argv[1], std::atoi(argv[2]), last_result);) {
  }
}
