// A program built from Python. Every size and index is checked on the way in.
#pragma once

#include <span>

#include "bound_mixers.h"

namespace tokenmill {
namespace {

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

std::vector<Pattern> find_patterns(std::span<const int> indices, size_t group) {
  std::vector<Pattern> found;
  for (size_t first = 0; first < indices.size(); first += group) {
    auto own = indices.subspan(first, std::min(group, indices.size() - first));
    auto steps_by = [&](int step) {
      return std::ranges::adjacent_find(own, [=](int64_t a, int64_t b) { return b != a + step; }) ==
             own.end();
    };
    found.push_back(own[0] >= 0 && steps_by(1) ? Pattern::rising
                    : steps_by(0)              ? Pattern::repeated
                                               : Pattern::scattered);
  }
  return found;
}

struct BoundProgram : BoundMixers {
  using BoundMixers::BoundMixers;
  std::vector<std::pair<size_t, Shape>> linears;  // Their numbers and shapes.
  std::vector<std::vector<Instruction>> passes;
  std::vector<std::vector<Pattern>> patterns;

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
    add(Normalise{rows(input, width), norm(argument, width), keep(bias), rows(output, width),
                  int(width), adds});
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
    op.input_scales = keep(input_scales);
    op.order = keep(order), op.bias = keep(bias);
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
               const Buffer& output, const std::optional<Buffer>& weights, float limit, bool adds,
               const std::optional<std::tuple<uint16_t, uint16_t, Buffer, Exchange>>& shard) {
    size_t width = input.shape(1), chosen = routes.shape(1);
    size_t scored = shard ? std::get<1>(*shard) : each.size();
    require(
        routes.shape(0) >= size_t(max_rows()) && chosen > 0 && chosen <= scored && !each.empty(),
        "the routes have the wrong shape");
    Experts op{rows(input, width),
               rows(scores, padded(scored)),
               rows(output, width),
               keep(routes),
               int(chosen),
               weighting,
               {},
               weighting == Weighting::given ? rows(weights.value(), padded(scored)) : nullptr,
               adds};
    if (shard) {
      auto& [first, count, results, exchange] = *shard;
      op.shard = {first, count, rows(results, chosen * width), exchange};
    }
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

  void exchange(Exchange op) { add(std::move(op)); }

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
        one.patterns =
            patterns.emplace_back(find_patterns({one.indices, size_t(size)}, group)).data();
        end = first + size_t(std::max(0, *std::max_element(one.indices, one.indices + size))) + 1;
      }
      require(end <= width, "a column is outside the inputs");
      one.source = source->shape(0) == 1 ? Columns{keep(*source) + first, 0}
                                         : Columns{rows(*source, width) + first, width};
    }
    int width = int(padded(size));
    add(RowPass{kept.data(), int(kept.size()), size, group, rows(output, width), width});
  }

  void run_step(int count, std::vector<int> tokens, std::vector<SpanArgument> spans,
                std::vector<int> types,
                const std::vector<std::tuple<int, int, BoundAdapter*>>& adapted) {
    Step step{count, std::move(tokens), {}, std::move(types)};
    for (auto& [at, n, blocks, sliding, is_long, preceding, both_ways, coordinates, source] :
         spans) {
      Span span{at, n, {}, is_long, std::move(both_ways), std::move(coordinates), source};
      auto& tables = step.spans.emplace_back(std::move(span)).tables;
      tables.push_back(std::move(blocks));
      for (auto& held : sliding) {
        auto& table = tables.emplace_back(
            std::max(tables[0].size(), size_t(ceil_div(std::max(source, 0), kBlock))), -1);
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
