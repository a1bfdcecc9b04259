// Version 1 has an attribute for each field, and describes every op as a convolution. A block has a
// dictionary for each layer. "buffers" names the operands and then the results, in a block each
// after its layer's number and a dot. An empty buffer is an absent one.
#include "ffi/version1.h"

#include <sstream>

namespace jk {
namespace {

using xla::ffi::Dictionary;

template <class T>
T Get(const Dictionary& from, const char* name) {
  const auto found = from.get<T>(name);
  if (found.has_error()) throw std::invalid_argument(found.error().message());
  return *found;
}

std::vector<Dictionary> LayersOf(const Dictionary& attributes) {
  std::vector<Dictionary> layers;
  for (const char* name : {"layer0", "layer1", "layer2"}) {
    if (attributes.contains(name)) layers.push_back(Get<Dictionary>(attributes, name));
  }
  if (layers.empty()) layers.push_back(attributes);
  return layers;
}

class Layer {
 public:
  Layer(const Dictionary& attributes, std::map<std::string_view, Index> named,
        const std::vector<Buffer>& buffers)
      : d_(attributes), named_(std::move(named)) {
    out_.imbue(std::locale::classic());
    std::string_view rest = Get<std::string_view>(d_, "kernel");
    const std::string_view kernel = TakeUntil(rest, ' ');
    // Two kernels are gone. Those in their places take the same arrays.
    out_ << (kernel == "gemm" ? "igemm" : kernel == "dwconv_nchw_flat" ? "dwconv_nchw" : kernel);
    if (!rest.empty()) out_ << ' ' << rest;
    if (kernel == "max_pool" || kernel == "sum_pool") {
      Put("images", Count({Number("weight_batch"), Number("batch")})),
          Put("channels", Number("groups"));
      PutAxes();
    } else if (kernel == "moments" || kernel == "norm") {
      PutNormalisation();
    } else {
      PutConvolution(kernel == "gemm");
    }
    PutEpilogue();
    for (const auto& [name, i] : named_) Put(name, kTypeNames[int(buffers[i].type)]) << '@' << i;
    if (named_.count("scale")) {
      const Index channels =
          Count({Number("weight_batch"), Number("groups"), Number("out_per_group")});
      Put("pairs", buffers[named_["scale"]].count / max<Index>(channels, 1));
    }
  }

  std::string text() const { return out_.str(); }

 private:
  Index Number(const char* name) const { return Get<std::int64_t>(d_, name); }

  template <class T>
  std::ostream& Put(std::string_view key, T value) {
    return out_ << ' ' << key << '=' << value;
  }

  void PutFloat(const char* key, float value) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    Put(key, std::hex) << bits << std::dec;
  }

  void PutAxes() {
    for (const char* name : {"depth", "height", "width"}) {
      const auto axis = Get<Dictionary>(d_, name);
      Put(name, Get<std::int64_t>(axis, "size"));
      for (const char* field : {"out_size", "taps", "stride", "dilation", "low"})
        out_ << ',' << Get<std::int64_t>(axis, field);
    }
  }

  void PutConvolution(bool is_gemm) {
    for (const char* name : {"weight_batch", "batch", "groups"}) Put(name, Number(name));
    Put("inputs", Number("in_per_group")), Put("outputs", Number("out_per_group")), PutAxes();
    if (Get<bool>(d_, "channels_first")) out_ << " channels_first";
    if (Get<bool>(d_, "mirrors_weights") || (is_gemm && named_.count("dy")))
      out_ << " mirrors_weights";
    if (named_.count("panels")) Put("panel", Number("panel"));
  }

  void PutNormalisation() {
    const auto size = [&](const char* axis) {
      return Get<std::int64_t>(Get<Dictionary>(d_, axis), "size");
    };
    const bool has_width = Get<bool>(d_, "channels_first");
    for (const char* name : {"weight_batch", "batch", "groups"}) Put(name, Number(name));
    Put("per_group", Number("out_per_group")), Put("width", has_width ? size("width") : 1);
    Put("pixels", Count({size("depth"), size("height"), has_width ? 1 : size("width")}));
    PutFloat("epsilon", Get<float>(d_, "epsilon"));
    if (!Get<bool>(d_, "is_centred")) out_ << " uncentred";
  }

  // The name of a 16-bit type before the activation's, or after it, is a cast.
  void PutEpilogue() {
    const auto e = Get<Dictionary>(d_, "epilogue");
    const char* cast = "cast_before";
    for (auto words = Get<std::string_view>(e, "activation"); !words.empty(); cast = "cast_after") {
      const std::string_view word = TakeUntil(words, ' ');
      if (word != "identity")
        Put(word == "bfloat16" || word == "float16" ? cast : "activation", word);
    }
    if (const float alpha = Get<float>(e, "alpha")) PutFloat("alpha", alpha);
    for (const char* name : {"low", "high"}) {
      if (const float bound = Get<float>(e, name); bound == bound) PutFloat(name, bound);
    }
    if (named_.count("saved") && Get<bool>(e, "saves_output")) out_ << " saves_output";
  }

  const Dictionary& d_;
  std::map<std::string_view, Index> named_;
  std::ostringstream out_;
};

}  // namespace

std::string FromVersion1(const Dictionary& attributes, const std::vector<Buffer>& buffers) {
  const std::vector<Dictionary> layers = LayersOf(attributes);
  std::vector<std::map<std::string_view, Index>> named(layers.size());
  auto names = Get<std::string_view>(layers[0], "buffers");
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const std::string_view name = TakeUntil(names, ' ');
    const bool is_numbered = name.size() > 2 && name[1] == '.';
    const std::size_t number = is_numbered ? name[0] - '0' : 0;
    Require(number < layers.size(), "unknown buffer");
    if (buffers[i].count) named[number][name.substr(2 * is_numbered)] = i;
  }
  std::string text;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    text += Layer(layers[i], named[i], buffers).text();
    text += i ? ";" : " isa=" + std::string(Get<std::string_view>(layers[0], "isa")) + ";";
  }
  return text;
}

bool HasPartsInVersion1(const Dictionary& attributes) {
  return Get<bool>(LayersOf(attributes)[0], "has_parts");
}

}  // namespace jk
