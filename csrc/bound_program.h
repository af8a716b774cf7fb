// A program built from Python. Every size and index is checked on the way in.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "program.h"

namespace nb = nanobind;

namespace tokenmill {
namespace {

template <class T, nb::ssize_t... Shape>
using Array = nb::ndarray<T, nb::shape<Shape...>, nb::c_contig, nb::device::cpu>;
using Buffer = Array<float, -1, -1>;
using Vector = Array<float, -1>;
using Packed = Array<Pair, -1, -1, kPanel>;
using ReadPacked = Array<const Pair, -1, -1, kPanel>;
using Scales = std::optional<Array<const float, -1>>;
using Cache = Array<Pair, -1, -1, -1, 2, kSlab, -1>;
using NormArgument = std::optional<std::tuple<Vector, int, float>>;  // Weight, size, epsilon.
using StateCache = Array<float, -1, -1, -1>;
using Parts = std::map<std::string, std::pair<Buffer, uint32_t>>;  // With their first columns.
using Indices = std::optional<Array<const int, -1>>;
// Input scales, input order, panels, a `Coding` of weights/coding.py, and bias.
using Product = std::tuple<Scales, Indices, ReadPacked, nb::handle, std::optional<Vector>>;
using InstructionArgument =
    std::tuple<Function, uint16_t, uint16_t, double, std::optional<Buffer>, uint32_t, Indices>;
using SpanArgument =
    std::tuple<int, int, std::vector<int>, std::vector<std::map<size_t, int>>, bool, nb::handle>;
// An `Entries` of backends/entries.py, its array, its cache group, and its layer in the array.
using Source = std::tuple<nb::handle, Array<Pair, -1, -1, kSlab, -1>, int, size_t>;

size_t padded(size_t width) { return (width + kPanel - 1) / kPanel * kPanel; }

StateShape state_shape(uint16_t key_dim, uint16_t value_dim, int decays) {
  return {int(padded(key_dim)), ceil_div(value_dim, 2 * kPanel) * 2 * kPanel, decays};
}

// A field of a Python object. None gives 0.
template <class T = uint16_t>
T field(nb::handle from, const char* name) {
  return nb::cast<std::optional<T>>(from.attr(name)).value_or(T{});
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

Steps read_steps(nb::handle from) {
  Steps steps{nb::cast<int>(from.attr("bits")), nb::cast<float>(from.attr("times")),
              nb::cast<float>(from.attr("plus"))};
  auto form = nb::cast<std::string>(from.attr("form"));
  steps.form = form == "e4m3" ? StepForm::e4m3 : form == "e8m0" ? StepForm::e8m0 : steps.form;
  require(steps.bits >= 0 && steps.bits <= 8, "unusable coding");
  return steps;
}

bool has_kernel(const Coding& c) {
#define IS(Low, High, HasBook) (c.bits == Low && c.high_bits == High && bool(c.book) == HasBook) ||
  return TOKENMILL_PLANES(IS) false;
#undef IS
}

// The coding of panels for `depth` inputs. `keeper` holds its tables.
Coding read_coding(nb::handle from, size_t depth, Keeper& keeper) {
  auto number = [&](const char* name) { return nb::cast<int>(from.attr(name)); };
  auto flag = [&](const char* name) { return nb::cast<bool>(from.attr(name)); };
  auto dtype = nb::cast<std::string>(from.attr("dtype"));
  Coding c{number("bits"), number("group"), number("span")};
  c.dtype = dtype == "F32" ? Dtype::F32 : dtype == "F16" ? Dtype::F16 : Dtype::BF16;
  if (c.bits != 16) {
    c.zero = number("zero"), c.high_bits = number("high_bits"), c.index_bits = number("index_bits");
    c.has_offsets = flag("has_offsets"), c.rotated = flag("rotated");
    c.shares_high = flag("shares_high"), c.e4m3 = flag("e4m3");
    c.scale_steps = read_steps(from.attr("scale_steps"));
    c.offset_steps = read_steps(from.attr("offset_steps"));
    if (auto levels = nb::cast<Array<const uint8_t, -1>>(from.attr("levels")); levels.size()) {
      require(levels.size() == 16, "unusable coding");
      c.book = keeper.keep(levels);
    }
    if (c.index_bits) {
      auto grid = nb::cast<Array<const uint16_t, -1>>(from.attr("packed_grid"));
      require(c.index_bits >= 8 && c.index_bits < 16 && grid.size() > 1u << c.index_bits &&
                  (c.bits == 2 || c.bits == 4) && depth % kMaxGroup == 0 && c.span == kMaxGroup,
              "unusable coding");
      c.grid = keeper.keep(grid);
    }
    require(has_kernel(c) && c.group > 0 && c.span >= c.group && c.span <= kMaxGroup &&
                c.span % c.group == 0 && block_inputs(c) % kUnit == 0 &&
                (c.group == kPanel || c.group % (c.rotated ? kRotation : kUnit) == 0) &&
                (!c.rotated || c.group >= kRotation) && (!c.shares_high || c.high_bits == 1) &&
                (!c.e4m3 || (c.bits == 8 && depth % c.group == 0)),
            "unusable coding");
  }
  return c;
}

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
  std::vector<std::vector<Instruction>> passes;

  float* rows(const Buffer& buffer, size_t width) {
    require(buffer.shape(0) >= size_t(max_rows()) && buffer.shape(1) == width && width > 0 &&
                width == padded(width),
            "a buffer has the wrong shape");
    return keep(buffer);
  }

  // Of a mixing op's input. Only an optional one may be absent.
  Columns columns(const Parts& parts, const char* name, size_t width, bool optional = false) {
    if (optional && !parts.contains(name)) return {};
    auto& [buffer, first] = parts.at(name);
    require(first + width <= buffer.shape(1), "a column is outside the inputs");
    return {rows(buffer, buffer.shape(1)) + first, buffer.shape(1)};
  }

  States states(const StateCache& cache, int group, size_t layer, size_t floats) {
    require(layer < cache.shape(1) && cache.shape(2) == floats, "the cache has the wrong shape");
    return {keep(cache) + layer * floats, cache.shape(1) * floats, group};
  }

  Norm norm(const NormArgument& argument, size_t width) {
    if (!argument) return {};
    auto& [weight, size, epsilon] = *argument;
    require(weight.size() == width && size > 0 && padded(size) == width,
            "a norm has the wrong size");
    return {keep(weight), size, epsilon};
  }

  Weights weights(const ReadPacked& packed, nb::handle argument, size_t depth) {
    Coding coding = read_coding(argument, depth, *this);
    require(packed.shape(1) == panel_lines(coding, int(depth)), "the weights have the wrong shape");
    return {keep(packed), int(packed.shape(0)), packed.shape(1) * kPanel, coding};
  }

  void embed(const ReadPacked& table, nb::handle coding, uint32_t size, const Buffer& output,
             Index index, uint16_t offset, bool adds, float scale) {
    int width = int(padded(size));
    add(Embed{weights(table, coding, width), int(size), rows(output, width), width, index, offset,
              adds, scale});
  }

  void normalise(const Buffer& input, const NormArgument& argument,
                 const std::optional<Vector>& bias, const Buffer& output, bool adds) {
    size_t width = input.shape(1);
    require(argument && (!bias || (bias->size() == width && !adds)), "a norm has the wrong size");
    add(Normalise{rows(input, width), norm(argument, width), bias ? keep(*bias) : nullptr,
                  rows(output, width), int(width), adds});
  }

  // It has no buffers yet, and its width is that of its own results.
  Linear product(const Product& product, size_t depth, Epilogue epilogue, bool has_gates = false) {
    auto& [input_scales, order, packed, coding, bias] = product;
    Linear op{};
    op.depth = int(depth), op.weights = weights(packed, coding, depth);
    op.epilogue = epilogue, op.has_gates = has_gates;
    size_t columns = packed.shape(0) * kPanel;
    require(columns > 0 && packed.shape(0) % parts_of(op) == 0, "the weights have the wrong shape");
    require(!bias || bias->size() == columns, "a bias has the wrong size");
    require(!input_scales || input_scales->size() == depth, "the scales have the wrong size");
    require(!order || (order->size() == depth && has_integers(op.weights.coding) &&
                       std::all_of(order->data(), order->data() + depth,
                                   [&](int input) { return size_t(input) < depth; })),
            "an order is outside the inputs");
    op.input_scales = input_scales ? keep(*input_scales) : nullptr;
    op.order = order ? keep(*order) : nullptr, op.bias = bias ? keep(*bias) : nullptr;
    op.width = int(columns / parts_of(op));
    return op;
  }

  // The results go to the output's columns from `first_column` on.
  void linear(const Buffer& input, const NormArgument& input_norm, const Product& argument,
              Epilogue epilogue, const Buffer& output, uint32_t first_column,
              const Vector& operands, uint16_t number, float scale, float cap, bool has_gates,
              uint16_t groups) {
    require(groups > 0 && input.shape(1) % (groups * kPanel) == 0, "a buffer has the wrong shape");
    size_t depth = input.shape(1) / groups, width = output.shape(1);
    Linear op = product(argument, depth, epilogue, has_gates);
    require(groups == 1 || (op.weights.panels % groups == 0 && !op.bias && !is_gate(epilogue)),
            "the weights have the wrong shape");
    require(size_t{first_column} + op.width <= width, "a buffer has the wrong shape");
    require(operands.size() >= (max_rows() + kPanel) * (depth + kMaxGroup) * groups,
            "too few operands");
    op.input = rows(input, depth * groups), op.norm = norm(input_norm, depth),
    op.operands = keep(operands);
    op.output = rows(output, width) + first_column, op.width = int(width);
    op.scale = scale, op.cap = cap, op.groups = groups;
    add(op, number);
    linears.push_back({number, {depth, op.weights.panels}});
  }

  void experts(const Buffer& input, const Buffer& scores, Weighting weighting, Epilogue gate,
               const std::vector<std::vector<Product>>& each, const Array<int, -1, -1>& routes,
               const Buffer& output, const std::optional<Buffer>& weights, float limit, bool adds) {
    size_t width = input.shape(1), chosen = routes.shape(1);
    require(routes.shape(0) >= size_t(max_rows()) && chosen > 0 && chosen <= each.size(),
            "the routes have the wrong shape");
    Experts op{rows(input, width),
               rows(scores, padded(each.size())),
               rows(output, width),
               keep(routes),
               int(chosen),
               weighting,
               {},
               weighting == Weighting::given ? rows(weights.value(), padded(each.size())) : nullptr,
               adds};
    for (auto& products : each) {
      require(products.size() == each[0].size() && (products.size() == 2 || products.size() == 3),
              "an expert has the wrong shape");
      bool apart = products.size() == 3;
      auto& stages = op.each.emplace_back();
      if (apart) stages.push_back(product(products[0], width, Epilogue::store));
      stages.push_back(product(products[apart], width, gate, apart));
      stages.back().cap = limit;
      int inner = stages.back().width;
      stages.push_back(product(products.back(), inner, Epilogue::store));
      require(size_t(stages.back().width) == width && inner == stages[0].width &&
                  inner == op.each[0][0].width,
              "the weights have the wrong shape");
    }
    add(std::move(op));
  }

  // A load's source is a buffer, or a tensor of one row. It reads from `first` on, or by `indices`.
  void row_pass(const std::vector<InstructionArgument>& arguments, int size, int group,
                const Buffer& output) {
    require(!arguments.empty() && 0 < group && group <= size, "a row pass has the wrong shape");
    auto& kept = passes.emplace_back();
    for (auto& [function, a, b, number, source, first, indices] : arguments) {
      require(function <= Function::constant ? a + b == 0 : std::max(a, b) < kept.size(),
              "an operand comes too late");
      require(function != Function::top || (number >= 1 && number <= kMaxTop),
              "too many are on top");
      Instruction& one = kept.emplace_back(Instruction{function, a, b, float(number), {}, nullptr});
      if (function != Function::load) continue;
      size_t width = source.value().shape(1), end = first + size_t(size);
      if (indices) {
        require(indices->size() == size_t(size), "a row pass has the wrong shape");
        one.indices = keep(*indices);
        end = first + size_t(std::max(0, *std::max_element(one.indices, one.indices + size))) + 1;
      }
      require(end <= width, "a column is outside the inputs");
      one.source = source->shape(0) == 1 ? Columns{keep(*source) + first, 0}
                                         : Columns{rows(*source, width) + first, width};
    }
    int width = int(padded(size));
    add(RowPass{kept.data(), int(kept.size()), size, group, rows(output, width), width});
  }

  // `from` is a `layers.Attention`.
  void attention(const Parts& parts, nb::handle from, const NormArgument& query_norm,
                 const NormArgument& key_norm, const std::optional<Vector>& sinks, int bits,
                 const Cache& cache, int group, size_t layer, const Buffer& output) {
    int heads = field(from, "heads"), head_dim = field<int>(from, "head_dim"),
        window = field<int>(from, "window");
    int kv_heads = int(cache.shape(2)), padded_dim = int(padded(head_dim));
    bool causal = field<bool>(from, "causal");
    Rotary rotary{};
    if (nb::object given = from.attr("rotary"); !given.is_none()) {
      rotary = {nb::cast<std::vector<float>>(given.attr("frequencies")),
                nb::cast<float>(given.attr("scale"))};
      if (nb::hasattr(given, "long_frequencies")) {
        rotary.long_frequencies = nb::cast<std::vector<float>>(given.attr("long_frequencies"));
        rotary.short_context = nb::cast<int>(given.attr("short_context"));
        require(rotary.long_frequencies.size() == rotary.frequencies.size(),
                "the rotary has the wrong size");
      }
    }
    require(head_dim > 0 && head_dim <= kMaxHeadDim && head_dim % 2 == 0, "unusable head_dim");
    require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0 &&
                heads / kv_heads <= std::min(kMaxQueryRows, kMaxQueryFloats / padded_dim) &&
                (!sinks || sinks->size() == size_t(heads)),
            "unusable head counts");
    require(window == 0 || (window > 0 && causal), "unusable window");
    size_t page = page_words(padded_dim, bits);
    require((bits == 8 || bits == 16) && layer < cache.shape(1) && cache.shape(5) == page,
            "the cache has the wrong shape");
    require(rotary.frequencies.size() * 2 <= size_t(head_dim), "the rotary has the wrong size");
    bool writes = parts.contains("key");
    int width = int(padded(heads * head_dim));
    add(Attention{columns(parts, "query", heads * head_dim),
                  columns(parts, "key", kv_heads * head_dim, !writes),
                  columns(parts, "value", kv_heads * head_dim, !writes),
                  columns(parts, "gate", heads * head_dim, true),
                  heads,
                  kv_heads,
                  head_dim,
                  padded_dim,
                  norm(query_norm, padded_dim),
                  norm(key_norm, padded_dim),
                  nullptr,
                  keep(cache) + layer * cache.stride(1),
                  size_t(cache.stride(0)),
                  bits,
                  rows(output, width),
                  width,
                  causal,
                  0,
                  window,
                  group,
                  field<float>(from, "scale"),
                  field<float>(from, "cap"),
                  sinks ? keep(*sinks) : nullptr,
                  field<bool>(from, "chunked")},
        rotary, int(cache.shape(0)) * kSlab);
  }

  void convolution(const Parts& parts, int channels, const Buffer& taps,
                   const std::optional<Vector>& bias, bool silu, const StateCache& cache, int group,
                   size_t layer, const Buffer& output) {
    int width = int(padded(channels)), count = int(taps.shape(0));
    require(channels > 0 && count > 0 && count <= kMaxTaps && taps.shape(1) == size_t(width) &&
                (!bias || bias->size() == size_t(width)),
            "a convolution has the wrong shape");
    add(Convolution{columns(parts, "x", channels), channels, keep(taps), count,
                    states(cache, group, layer, size_t(kBlock) * width), rows(output, width), width,
                    silu, bias ? keep(*bias) : nullptr},
        int(cache.shape(0)));
  }

  // `from` is a `layers.Recurrence`.
  void recurrence(const Parts& parts, nb::handle from, const std::optional<Vector>& rates,
                  const std::optional<Vector>& biases, const StateCache& cache, int group,
                  size_t layer, const Buffer& output) {
    int key_heads = field(from, "key_heads"), heads = field(from, "value_heads");
    int key_dim = field(from, "key_dim"), value_dim = field(from, "value_dim");
    StateShape shape =
        state_shape(key_dim, value_dim, field<bool>(from, "by_channel") ? key_dim : 1);
    require(
        std::min({key_dim, value_dim, key_heads, heads}) > 0 && heads % key_heads == 0 &&
            std::max(key_dim, value_dim) <= kMaxDeltaDim &&
            shape.keys * shape.values <= kMaxDeltaState &&
            (!rates || (rates->size() == size_t(heads) && biases.value().size() == size_t(heads))),
        "a recurrence has the wrong shape");
    int keys = key_heads * key_dim, width = int(padded(heads * value_dim));
    add(DeltaRule{columns(parts, "query", keys), columns(parts, "key", keys),
                  columns(parts, "value", heads * value_dim),
                  columns(parts, "beta", heads, shape.decays == 1),
                  columns(parts, "decay", heads * shape.decays), key_heads, heads, key_dim,
                  value_dim, shape, rates ? keep(*rates) : nullptr, rates ? keep(*biases) : nullptr,
                  states(cache, group, layer, size_t(heads) * delta_floats(shape)),
                  rows(output, width), width},
        int(cache.shape(0)));
  }

  Entries entries(const Source& source) {
    auto& [from, cache, group, layer] = source;
    int size = field(from, "width"), every = field(from, "every"),
        window = field<int>(from, "window");
    require(size > 0 && every > 0 && window >= 0 && layer < cache.shape(1) &&
                2 * cache.shape(3) == ceil_div(kBlock, every) * padded(size),
            "the cache has the wrong shape");
    auto* first = reinterpret_cast<uint16_t*>(keep(cache) + layer * cache.stride(1));
    Entries found{first, 2 * size_t(cache.stride(0)), size, every, window, group};
    use(found, int(cache.shape(0)) * kSlab);
    return found;
  }

  void store(const Parts& parts, const Source& source) {
    Entries to = entries(source);
    add(StoreEntries{columns(parts, "x", to.size), to});
  }

  // In these three, `from` is the op of backends/entries.py.
  void pool(nb::handle from, const Source& source, const std::optional<Buffer>& bias,
            const Buffer& output) {
    int count = field(from, "width"), size = field(from, "size"), width = int(padded(count));
    Pooling op{entries(source),
               count,
               size,
               field<bool>(from, "overlaps"),
               bias ? keep(*bias) : nullptr,
               rows(output, width),
               width};
    int halves = 1 + op.overlaps;
    require(size > 0 && op.entries.every == 1 &&
                op.entries.size == halves * (bias ? 2 : 1) * count &&
                (!bias || bias->size() == size_t(size) * halves * count) &&
                (op.entries.window >= halves * size || (halves == 1 && kBlock % size == 0)),
            "a pooling has the wrong shape");
    add(op);
  }

  void choose(const Parts& parts, nb::handle from, const Source& source, const Buffer& output) {
    int heads = field(from, "heads"), dim = field(from, "head_dim"), budget = field(from, "budget");
    int width = int(padded(budget));
    Indexer op{columns(parts, "query", size_t(heads) * dim),
               columns(parts, "weights", heads, true),
               entries(source),
               heads,
               dim,
               budget,
               rows(output, width),
               width};
    require(heads > 0 && heads <= kMaxQueryRows && dim == op.entries.size && dim <= kMaxEntryDim &&
                !op.entries.window,
            "an indexer has the wrong shape");
    add(op);
  }

  void entry_attention(const Parts& parts, nb::handle from, const std::vector<Source>& sources,
                       uint16_t budget, uint16_t run, const std::optional<Vector>& sinks,
                       const Buffer& output) {
    EntryAttention op{};
    op.heads = field(from, "heads"), op.kv_heads = field(from, "kv_heads");
    op.key_dim = field(from, "key_dim"), op.value_dim = field(from, "value_dim");
    op.values_at = field(from, "values_at"), op.scale = field<float>(from, "scale");
    op.budget = budget, op.run = run;
    require(std::min({op.heads, op.kv_heads, op.key_dim, op.value_dim}) > 0 &&
                op.heads % op.kv_heads == 0 && std::max(op.key_dim, op.value_dim) <= kMaxEntryDim &&
                (!sinks || sinks->size() == size_t(op.heads)) && sources.size() - 1 < 2,
            "attention has the wrong shape");
    for (const Source& source : sources) {
      const Entries& one = op.sources[op.source_count++] = entries(source);
      require(
          one.size >= std::max(op.kv_heads * op.key_dim, op.values_at + op.kv_heads * op.value_dim),
          "the cache has the wrong shape");
    }
    require(
        op.sources[0].every == 1 && (!budget || (run && !op.sources[op.source_count - 1].window)),
        "the cache has the wrong shape");
    op.query = columns(parts, "query", op.heads * op.key_dim);
    op.chosen = columns(parts, "chosen", budget, !budget);
    op.sinks = sinks ? keep(*sinks) : nullptr;
    op.width = int(padded(op.heads * op.value_dim)), op.output = rows(output, op.width);
    add(op);
  }

  void run_step(int count, std::vector<int> tokens, std::vector<SpanArgument> spans,
                std::vector<int> types,
                const std::vector<std::tuple<int, int, BoundAdapter*>>& adapted) {
    Step step{count, std::move(tokens), {}, std::move(types)};
    for (auto& [at, n, blocks, sliding, is_long, preceding] : spans) {
      auto& tables = step.spans.emplace_back(Span{at, n, {}, is_long}).tables;
      tables.push_back(std::move(blocks));
      for (auto& held : sliding) {
        auto& table = tables.emplace_back(tables[0].size(), -1);
        for (auto [index, block] : held) table.at(index) = block;
      }
    }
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

}  // namespace
}  // namespace tokenmill
