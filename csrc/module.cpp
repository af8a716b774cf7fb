// The Python binding. Every size and index that comes from Python is checked on the way in.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "isa.h"
#include "pack.h"
#include "program.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tokenmill {
namespace {

template <class T, nb::ssize_t... Shape>
using Array = nb::ndarray<T, nb::shape<Shape...>, nb::c_contig, nb::device::cpu>;
using Buffer = Array<float, -1, -1>;
using Vector = Array<float, -1>;
using Packed = Array<Pair, -1, -1, kPanel>;
using ReadPacked = Array<const Pair, -1, -1, kPanel>;
using Scales = std::optional<Array<const float, -1>>;
using CodingArgument = std::tuple<int, int, bool>;
using Cache = Array<Pair, -1, -1, -1, 2, kSlab, -1>;
using NormArgument = std::optional<std::tuple<Vector, int, float>>;  // Weight, size, epsilon.

size_t padded(size_t width) { return (width + kPanel - 1) / kPanel * kPanel; }

// The coding of panels with `lines` lines for `depth` inputs.
Coding read_coding(const CodingArgument& argument, size_t depth, size_t lines) {
  Coding coding{get<0>(argument), get<1>(argument), get<2>(argument)};
  if (coding.bits == 16) {
    require(lines * 2 == depth, "the weights have the wrong shape");
    return {};
  }
  require((coding.bits == 4 || coding.bits == 8) && coding.group > 0 && coding.group <= kMaxGroup &&
              coding.group % (coding.rotated ? kRotation : kPanel) == 0,
          "unusable coding");
  require(lines == (depth + coding.group - 1) / coding.group * group_lines(coding),
          "the weights have the wrong shape");
  return coding;
}

// Keeps alive the arrays that are pointed into.
struct Keeper {
  std::vector<nb::ndarray<nb::ro>> arrays;

  template <class A>
  auto* keep(const A& array) {
    arrays.emplace_back(array);
    return array.data();
  }
};

using Shape = std::pair<size_t, size_t>;  // Of a Linear: its depth and its panels.

struct BoundAdapter : Keeper {
  Adapter changes;
  std::vector<Shape> shapes;

  explicit BoundAdapter(uint16_t linears) : changes(linears), shapes(linears) {}

  void set(size_t number, const ReadPacked& down, const ReadPacked& up,
           const Array<const int, -1>& starts) {
    int ranks = int(down.shape(0)) * kPanel, window = int(up.shape(1)) * 2;
    require(down.shape(0) <= kMaxRanks / kPanel && window > 0 && size_t(window) == padded(window) &&
                starts.size() == up.shape(0),
            "an adapter has the wrong shape");
    for (size_t i = 0; i < starts.size(); i++) {
      require(starts(i) >= 0 && starts(i) <= ranks - window, "a window is outside the ranks");
    }
    changes.at(number) = {keep(down), ranks, keep(up), window, keep(starts)};
    shapes[number] = {down.shape(1) * 2, up.shape(0)};
  }
};

struct BoundProgram : Program, Keeper {
  using Program::Program;
  std::vector<std::pair<size_t, Shape>> linears;  // Their numbers and shapes.

  float* rows(const Buffer& buffer, size_t width) {
    require(buffer.shape(0) >= size_t(max_rows()) && buffer.shape(1) == width && width > 0 &&
                width == padded(width),
            "a buffer has the wrong shape");
    return keep(buffer);
  }

  Norm norm(const NormArgument& argument, size_t width) {
    if (!argument) return {};
    auto& [weight, size, epsilon] = *argument;
    require(weight.size() == width && size > 0 && padded(size) == width,
            "a norm has the wrong size");
    return {keep(weight), size, epsilon};
  }

  Weights weights(const ReadPacked& packed, const CodingArgument& coding, size_t depth) {
    return {keep(packed), int(packed.shape(0)), packed.shape(1) * kPanel,
            read_coding(coding, depth, packed.shape(1))};
  }

  void embed(const ReadPacked& table, const CodingArgument& coding, uint32_t size,
             const Buffer& output, Index index, uint16_t offset, bool adds) {
    int width = int(padded(size));
    add(Embed{weights(table, coding, width), int(size), rows(output, width), width, index, offset,
              adds});
  }

  void normalise(const Buffer& input, const NormArgument& argument,
                 const std::optional<Vector>& bias, const Buffer& output) {
    size_t width = input.shape(1);
    require(argument && (!bias || bias->size() == width), "a norm has the wrong size");
    add(Normalise{rows(input, width), norm(argument, width), bias ? keep(*bias) : nullptr,
                  rows(output, width), int(width)});
  }

  // The products go to the output's columns from `first_column` on.
  void linear(const Buffer& input, const NormArgument& input_norm, const Scales& input_scales,
              const ReadPacked& packed, const CodingArgument& coding,
              const std::optional<Vector>& bias, Epilogue epilogue, const Buffer& output,
              uint32_t first_column, const Vector& operands, uint16_t number) {
    size_t depth = input.shape(1), width = output.shape(1), columns = packed.shape(0) * kPanel;
    require(first_column + columns / (epilogue == Epilogue::gate ? 2 : 1) <= width,
            "a buffer has the wrong shape");
    require(!bias || bias->size() == columns, "a bias has the wrong size");
    require(!input_scales || input_scales->size() == depth, "the scales have the wrong size");
    require(operands.size() >= (max_rows() + kPanel) * (depth + kMaxGroup), "too few operands");
    add(Linear{rows(input, depth), int(depth), norm(input_norm, depth),
               input_scales ? keep(*input_scales) : nullptr, weights(packed, coding, depth),
               bias ? keep(*bias) : nullptr, epilogue, rows(output, width) + first_column,
               int(width), keep(operands)},
        number);
    linears.push_back({number, {depth, packed.shape(0)}});
  }

  void attention(const Buffer& qkv, int heads, int head_dim, const NormArgument& query_norm,
                 const NormArgument& key_norm, const std::vector<float>& frequencies, float scale,
                 const Cache& cache, int bits, size_t layer, const Buffer& output, bool causal) {
    int kv_heads = int(cache.shape(2)), padded_dim = int(padded(head_dim));
    require(head_dim > 0 && head_dim <= kMaxHeadDim && head_dim % 2 == 0, "unusable head_dim");
    require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0 && heads / kv_heads <= kMaxQueryRows,
            "unusable head counts");
    size_t page = page_words(padded_dim, bits);
    require((bits == 8 || bits == 16) && layer < cache.shape(1) && cache.shape(5) == page,
            "the cache has the wrong shape");
    require(frequencies.empty() || frequencies.size() * 2 == size_t(head_dim),
            "the rotary has the wrong size");
    int qkv_width = int(padded((heads + 2 * kv_heads) * head_dim));
    int width = int(padded(heads * head_dim));
    add(Attention{rows(qkv, qkv_width), qkv_width, heads, kv_heads, head_dim, padded_dim,
                  norm(query_norm, padded_dim), norm(key_norm, padded_dim), nullptr,
                  keep(cache) + layer * cache.stride(1), size_t(cache.stride(0)), bits,
                  rows(output, width), width, causal},
        Rotary{frequencies, scale}, int(cache.shape(0)) * kSlab);
  }

  void run_step(int count, std::vector<int> tokens,
                std::vector<std::tuple<int, int, std::vector<int>>> spans, std::vector<int> types,
                const std::vector<std::tuple<int, int, BoundAdapter*>>& adapted) {
    Step step{count, std::move(tokens), {}, std::move(types)};
    for (auto& [at, n, blocks] : spans) step.spans.push_back({at, n, std::move(blocks)});
    for (auto [row, n, adapter] : adapted) {
      for (auto [number, shape] : linears) {
        require(adapter && (!adapter->changes.at(number).down || adapter->shapes[number] == shape),
                "an adapter has the wrong shape");
      }
      step.adapted.push_back({row, n, adapter ? &adapter->changes : nullptr});
    }
    nb::gil_scoped_release released;
    run(step);
  }
};

// Writes row `i` of `source` into column `columns[i]` of `packed`.
void pack(Machine& machine, const Array<const uint8_t, -1, -1>& source, Dtype dtype,
          const Array<const int64_t, -1>& columns, const Packed& packed) {
  size_t rows = source.shape(0), depth = source.shape(1) / (dtype == Dtype::F32 ? 4 : 2);
  require(columns.size() == rows && depth <= packed.shape(1) * 2, "the rows do not fit");
  for (size_t i = 0; i < rows; i++) {
    require(size_t(columns(i)) < packed.shape(0) * kPanel, "a column is outside the matrix");
  }
  nb::gil_scoped_release released;
  machine.pool.run(padded(rows) / kPanel, [&](int task) {
    for (size_t i = size_t(task) * kPanel; i < std::min(rows, size_t(task + 1) * kPanel); i++) {
      pack_column(&source(i, 0), dtype, int(depth),
                  &packed(columns(i) / kPanel, 0, columns(i) % kPanel));
    }
  });
}

void quantise(Machine& machine, const ReadPacked& source, const Scales& input_scales,
              const CodingArgument& argument, const Packed& packed) {
  size_t depth = source.shape(1) * 2;
  Coding coding = read_coding(argument, depth, packed.shape(1));
  require(coding.rotated && source.shape(0) == packed.shape(0), "the panels do not fit");
  require(!input_scales || input_scales->size() == depth, "the scales have the wrong size");
  nb::gil_scoped_release released;
  machine.pool.run(source.shape(0), [&](int panel) {
    machine.kernels.quantise(&source(panel, 0, 0), int(depth),
                             input_scales ? input_scales->data() : nullptr, coding,
                             &packed(panel, 0, 0));
  });
}

Draw read_draw(nb::handle from, int usable) {
  auto token_id = [&](nb::handle id) {
    int token = nb::cast<int>(id);
    require(token >= 0 && token < usable, "a token is outside the vocabulary");
    return token;
  };
  auto token_values = [&](const char* name) {
    TokenValues values;
    for (auto [id, value] : nb::cast<nb::dict>(from.attr(name))) {
      values.emplace_back(token_id(id), nb::cast<float>(value));
    }
    return values;
  };
  auto number = [&](const char* name) { return nb::cast<float>(from.attr(name)); };
  Draw draw{number("temperature"),
            number("top_p"),
            number("min_p"),
            nb::cast<int>(from.attr("top_k")),
            nb::cast<uint64_t>(from.attr("key")),
            {},
            token_values("bias"),
            number("repetition_penalty"),
            token_values("seen"),
            {}};
  require(draw.temperature >= 0 && draw.top_p >= 0 && draw.min_p <= 1, "a draw is out of range");
  if (nb::object allowed = from.attr("allowed"); !allowed.is_none()) {
    draw.allowed.emplace();
    for (nb::handle id : allowed) draw.allowed->push_back(token_id(id));
  }
  if (nb::object mask = from.attr("mask"); !mask.is_none()) {
    auto bytes = nb::cast<nb::bytes>(mask);
    draw.mask.resize((usable + 31) / 32);
    require(bytes.size() >= 4 * draw.mask.size(), "a mask is shorter than the vocabulary");
    std::memcpy(draw.mask.data(), bytes.c_str(), 4 * draw.mask.size());
  }
  return draw;
}

// Pick `i` reads row `rows[i]` of the logits.
auto sample_rows(Machine& machine, const Buffer& logits, int size, int usable,
                 const std::vector<int>& rows, nb::list objects) {
  require(usable > 0 && usable <= size && size_t(size) <= logits.shape(1), "unusable vocabulary");
  require(rows.size() == objects.size(), "each pick needs a row");
  std::vector<Pick> picks;
  for (nb::handle from : objects) {
    Pick pick{rows[picks.size()], nb::cast<int>(from.attr("top")), {}, 0};
    if (nb::object how = from.attr("token"); nb::isinstance<nb::int_>(how)) {
      pick.token = nb::cast<int>(how);
    } else {
      pick.draw = read_draw(how, usable);
    }
    require(size_t(pick.row) < logits.shape(0) && pick.top >= 0, "a pick is out of range");
    require(pick.token >= 0 && pick.token < usable, "a token is outside the vocabulary");
    picks.push_back(std::move(pick));
  }
  std::vector<std::tuple<int, float, int, TokenValues>> results(picks.size());
  nb::gil_scoped_release released;
  machine.pool.run(picks.size(), [&](int i) {
    Picked picked = sample(machine.kernels, &logits(picks[i].row, 0), size, usable, picks[i]);
    results[i] = {picked.token, picked.logprob, picked.rank, std::move(picked.top)};
  });
  return results;
}

// Reads all of `words` once.
void read_memory(Machine& machine, const Array<const Pair, -1>& words) {
  constexpr size_t kChunk = 1 << 18;
  machine.pool.run((words.size() + kChunk - 1) / kChunk, [&](int i) {
    machine.kernels.read(&words(i * kChunk), std::min(kChunk, words.size() - i * kChunk));
  });
}

// Returns the operations done.
double multiply_add(Machine& machine, uint16_t tasks, bool bytes) {
  auto probe = bytes ? machine.kernels.multiply_add_bytes : machine.kernels.multiply_add;
  std::vector<double> done(tasks);
  machine.pool.run(tasks, [&](int i) { done[i] = probe(1 << 16); });
  return tasks ? tasks * done[0] : 0;
}

}  // namespace

NB_MODULE(_kernels, m) {
  m.attr("PANEL") = kPanel;
  m.attr("SLAB") = kSlab;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_QUERY_ROWS") = kMaxQueryRows;
  m.attr("MAX_GROUP") = kMaxGroup;
  m.attr("GIVEN") = kGiven;
  m.attr("ROTATION") = kRotation;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::enum_<Dtype>(m, "Dtype")
      .value("BF16", Dtype::BF16)
      .value("F16", Dtype::F16)
      .value("F32", Dtype::F32);
  nb::enum_<Epilogue>(m, "Epilogue")
      .value("store", Epilogue::store)
      .value("add", Epilogue::add)
      .value("gate", Epilogue::gate)
      .value("gelu", Epilogue::gelu)
      .value("gelu_tanh", Epilogue::gelu_tanh);
  nb::enum_<Index>(m, "Index")
      .value("token", Index::token)
      .value("position", Index::position)
      .value("type", Index::type);

  nb::class_<Pool>(m, "Pool").def("__init__", [](Pool* self, int threads) {
    require(threads > 0, "a pool needs a thread");
    new (self) Pool(threads);
  });

  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Machine>(m, "Machine")
      .def(
          "__init__",
          [](Machine* self, const std::string& isa, Pool& pool) {
            for (const Kernels* kernels : usable_kernels()) {
              if (isa == kernels->name) return void(new (self) Machine{*kernels, pool});
            }
            require(false, "this processor lacks that instruction set");
          },
          nb::keep_alive<1, 3>())
      .def("pack", pack, "source"_a, "dtype"_a, "columns"_a, "packed"_a.noconvert())
      .def("quantise", quantise, "source"_a, "input_scales"_a.none(), "coding"_a,
           "packed"_a.noconvert())
      .def("sample", sample_rows)
      .def("read_memory", read_memory, Released())
      .def("multiply_add", multiply_add, Released());

  nb::class_<BoundAdapter>(m, "Adapter").def(nb::init<uint16_t>()).def("set", &BoundAdapter::set);

  nb::class_<BoundProgram>(m, "Program")
      .def(nb::init<Machine, uint16_t>(), nb::keep_alive<1, 2>())
      .def("embed", &BoundProgram::embed, "table"_a, "coding"_a, "size"_a, "output"_a.noconvert(),
           "index"_a = Index::token, "offset"_a = 0, "adds"_a = false)
      .def("normalise", &BoundProgram::normalise, "input"_a.noconvert(), "norm"_a, "bias"_a.none(),
           "output"_a.noconvert())
      .def("linear", &BoundProgram::linear, "input"_a.noconvert(), "norm"_a.none(),
           "input_scales"_a.none(), "weights"_a, "coding"_a, "bias"_a.none(), "epilogue"_a,
           "output"_a.noconvert(), "first_column"_a, "operands"_a.noconvert(), "number"_a)
      .def("attention", &BoundProgram::attention, "qkv"_a.noconvert(), "heads"_a, "head_dim"_a,
           "query_norm"_a.none(), "key_norm"_a.none(), "frequencies"_a, "scale"_a,
           "cache"_a.noconvert(), "bits"_a, "layer"_a, "output"_a.noconvert(), "causal"_a)
      .def("run", &BoundProgram::run_step, "rows"_a, "tokens"_a, "spans"_a, "types"_a = nb::tuple(),
           "adapted"_a = nb::tuple());
}

}  // namespace tokenmill
