// Runs the kernels without XLA, on buffers of exactly the right size, for sanitizers and emulators.
//
//   driver              lists the ISAs
//   driver ISA THREADS  reads calls from stdin, and writes their results
//
// A call is lines of `name value` for its attributes, ended by `end 0`. Then come lines of
// `name bytes type` for its buffers, ended by `end 0 0`. An operand's bytes follow its line. The
// bytes of `saved` are left out: they are the last result of the call before.
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "ffi/call.h"
#include "runtime/isa.h"

namespace jk::wide {
extern const Microkernels kMicrokernels;
}

namespace {

using namespace jk;
using Attributes = std::map<std::string, std::string>;
using Bytes = std::vector<char>;

Description Describe(const Attributes& a) {
  const auto integer = [&](const std::string& name) { return Index(std::stoll(a.at(name))); };
  const auto real = [&](const char* name) { return std::strtof(a.at(name).c_str(), nullptr); };
  const auto axis = [&](const std::string& n) {
    return AxisDescription{integer(n + ".size"),   integer(n + ".out_size"), integer(n + ".taps"),
                           integer(n + ".stride"), integer(n + ".dilation"), integer(n + ".low")};
  };
  return {a.at("kernel"),
          a.at("isa"),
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
bool ReadAndRun(const std::string& isa, Index threads, Bytes& last_result) {
  static const std::map<std::string, Buffer Call::*> kOperands = {
      {"segment_positions", &Call::segment_positions},
      {"x", &Call::source},
      {"w", &Call::weights},
      {"bias", &Call::bias},
      {"scale", &Call::scale},
      {"shift", &Call::shift},
      {"residual", &Call::residual},
      {"dy", &Call::source},
      {"saved", &Call::saved}};
  static const std::map<std::string, Buffer Call::*> kResults = {{"y", &Call::target},
                                                                 {"derivative", &Call::derivative},
                                                                 {"dx", &Call::target},
                                                                 {"dw", &Call::dw},
                                                                 {"dbias", &Call::dbias}};

  Attributes attributes;
  std::string name, value;
  while (std::cin >> name >> value && name != "end") attributes[name] = value;
  if (attributes.empty()) return false;
  Call call = {Describe(attributes), attributes.at("handler") == "jkernels_backward"};

  std::map<std::string, Bytes> arrays;
  std::vector<std::string> results;
  for (Index size, type; std::cin >> name >> size >> type && std::cin.get() && name != "end";) {
    // All ones is a NaN in every type, so an element that is never written shows.
    Bytes& bytes = arrays[name] = name == "saved" ? last_result : Bytes(size, '\xff');
    const bool is_result = kResults.count(name);
    if (is_result) results.push_back(name);
    if (!is_result && name != "saved") std::cin.read(bytes.data(), size);
    Buffer Call::*field = (is_result ? kResults : kOperands).at(name);
    if (call.backward && name == "x") field = &Call::forward_input;
    call.*field = {bytes.data(), size / (Type(type) == Type::kF32 ? 4 : 2), Type(type)};
  }
  RunCall(call, isa, threads);
  for (const std::string& result : results) {
    std::cout.write(arrays[result].data(), arrays[result].size());
  }
  last_result = arrays[results.back()];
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
  for (Bytes last_result; ReadAndRun(argv[1], std::atoi(argv[2]), last_result);) {
  }
}
