// What Python asks as it chooses a kernel.
#include "ffi/call.h"
#include "runtime/platform.h"

// Returns why the call is refused, or null. It plans for one thread, so that the choice, and with
// it the result, is the same on any number.
JK_EXPORT const char* jkernels_estimate(const char* layers, jk::Cost* cost) {
  thread_local std::string reason;
  try {
    *cost = jk::Call(layers, jk::AvailableIsas(), 1).plan().cost();
    return nullptr;
  } catch (const std::exception& error) {
    return (reason = error.what()).c_str();
  }
}
