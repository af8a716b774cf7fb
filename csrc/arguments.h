// What the bindings take from Python, and the checks of it that they share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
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
    std::tuple<int, int, std::vector<int>, std::vector<std::map<size_t, int>>, bool, nb::handle,
               std::vector<std::pair<int, int>>, std::vector<std::array<int, 3>>, int>;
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

  template <class A>
  auto* keep(const std::optional<A>& array) {
    return array ? keep(*array) : nullptr;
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

// A program, with the arrays that its ops point into.
struct CheckedProgram : Program, Keeper {
  using Program::Program;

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
};

}  // namespace
}  // namespace tokenmill
