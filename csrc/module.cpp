// The Python binding. Every size and index that comes from Python is checked on the way in.
#include <atomic>
#include <cstring>

#include "bound_program.h"
#include "bus_error.h"
#include "feedback.h"
#include "isa.h"
#include "numa.h"
#include "pack.h"
#include "sampler.h"
#include "self_check.h"

using namespace nb::literals;

namespace tokenmill {
namespace {

const Kernels& kernels_named(const std::string& isa) {
  for (const Kernels* kernels : usable_kernels()) {
    if (isa == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor lacks that instruction set");
}

// Writes row `i` of `source` into column `columns[i]` of `packed`. Gives whether all is finite.
bool pack(Machine& machine, const Array<const uint8_t, -1, -1>& source, Dtype dtype,
          const Array<const int64_t, -1>& columns, const Packed& packed, Dtype held) {
  size_t rows = source.shape(0), depth = source.shape(1) / (dtype == Dtype::F32 ? 4 : 2);
  require(columns.size() == rows && depth <= packed.shape(1) * 2, "the rows do not fit");
  for (size_t i = 0; i < rows; i++) {
    require(size_t(columns(i)) < packed.shape(0) * kPanel, "a column is outside the matrix");
  }
  nb::gil_scoped_release released;
  std::atomic<bool> finite = true;
  machine.pool.run(padded(rows) / kPanel, [&](int task) {
    for (size_t i = size_t(task) * kPanel; i < std::min(rows, size_t(task + 1) * kPanel); i++) {
      Pair* panel = &packed(columns(i) / kPanel, 0, 0);
      if (!pack_column(&source(i, 0), dtype, int(depth), panel, columns(i) % kPanel, held))
        finite = false;
    }
  });
  return finite;
}

void quantise(Machine& machine, const ReadPacked& source, const Scales& input_scales,
              nb::handle argument, const Packed& packed) {
  size_t depth = source.shape(1) * 2;
  Keeper tables;
  Coding coding = read_coding(argument, depth, tables);
  require(coding.rotated && source.shape(0) == packed.shape(0) &&
              packed.shape(1) == panel_lines(coding, depth),
          "the panels do not fit");
  require(!input_scales || input_scales->size() == depth, "the scales have the wrong size");
  nb::gil_scoped_release released;
  machine.pool.run(source.shape(0), [&](int panel) {
    machine.kernels.quantise(&source(panel, 0, 0), int(depth),
                             input_scales ? input_scales->data() : nullptr, coding,
                             &packed(panel, 0, 0));
  });
}

using Values = Array<const float, -1>;
using ReadBuffer = Array<const float, -1, -1>;

bool quantise_groups(Machine& machine, const ReadPacked& source, const Values& input_scales,
                     const std::vector<int>& groups, const ReadBuffer& rows,
                     const Values& row_scales, const Values& column_scales, const Values& damping,
                     const Packed& packed) {
  size_t depth = source.shape(1) * 2;
  require(source.shape(0) == packed.shape(0) &&
              packed.shape(1) == panel_lines(rotated_coding(4, kRotation), depth),
          "the panels do not fit");
  require(input_scales.size() == depth && rows.shape(1) == depth && column_scales.size() == depth &&
              damping.size() == depth && row_scales.size() == rows.shape(0),
          "the calibration has the wrong shape");
  for (int group : groups) {
    require(group >= 0 && size_t(group) * kRotation < depth, "a group is outside the matrix");
  }
  nb::gil_scoped_release released;
  std::vector<Quantising> panels;
  for (size_t p = 0; p < source.shape(0); p++) {
    panels.push_back({&source(p, 0, 0), int(depth), input_scales.data(), &packed(p, 0, 0)});
  }
  Activations seen{rows.data(),       int(rows.shape(0)),   int(depth),
                   row_scales.data(), column_scales.data(), damping.data()};
  return quantise_with_feedback(machine, seen, groups, panels);
}

auto squares_by_row(Machine& machine, const ReadBuffer& rows) {
  require(rows.shape(1) == padded(rows.shape(1)), "a buffer has the wrong shape");
  return row_squares(machine, {rows.data(), int(rows.shape(0)), int(rows.shape(1))});
}

auto squares_by_column(Machine& machine, const ReadBuffer& rows, const Values& scales) {
  require(scales.size() == rows.shape(0), "the scales have the wrong size");
  return column_squares(machine,
                        {rows.data(), int(rows.shape(0)), int(rows.shape(1)), scales.data()});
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
  draw.timestamps_from = token_id(from.attr("timestamps_from"));
  return draw;
}

// SampleRequest `i` reads row `rows[i]` of the logits.
auto sample_rows(Machine& machine, const Buffer& logits, int size, int usable,
                 const std::vector<int>& rows, nb::list objects) {
  require(usable > 0 && usable <= size && size_t(size) <= logits.shape(1), "unusable vocabulary");
  require(rows.size() == objects.size(), "each request needs a row");
  std::vector<SampleRequest> requests;
  for (nb::handle from : objects) {
    SampleRequest request{rows[requests.size()], nb::cast<int>(from.attr("top")), {}, 0};
    request.processed = nb::cast<bool>(from.attr("processed"));
    request.logits = nb::cast<bool>(from.attr("logits"));
    if (nb::object how = from.attr("token"); nb::isinstance<nb::int_>(how)) {
      request.token = nb::cast<int>(how);
    } else {
      request.draw = read_draw(how, usable);
    }
    require(size_t(request.row) < logits.shape(0) && request.top >= 0, "a request is out of range");
    require(request.token >= 0 && request.token < usable, "a token is outside the vocabulary");
    requests.push_back(std::move(request));
  }
  std::vector<std::tuple<int, float, int, TokenValues>> results(requests.size());
  nb::gil_scoped_release released;
  machine.pool.run(requests.size(), [&](int i) {
    SampledToken sampled =
        sample(machine.kernels, &logits(requests[i].row, 0), size, usable, requests[i]);
    results[i] = {sampled.token, sampled.logprob, sampled.rank, std::move(sampled.top)};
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

// `file` must be a shared mapping of one, since the pager drops its pages. Extents are offsets.
void make_pager(Pager* self, const Array<const Pair, -1>& file, std::vector<Pager::Extent> experts,
                std::vector<Pager::Extent> tables, size_t budget) {
  for (auto* extents : {&experts, &tables}) {
    uintptr_t last = 0;
    for (auto& [first, end] : *extents) {
      require(last <= first && first < end && end <= file.nbytes(), "an extent is out of place");
      last = end;
      first += uintptr_t(file.data()), end += uintptr_t(file.data());
    }
  }
  new (self) Pager(experts, std::move(tables), budget);
}

// Returns the operations done.
double multiply_add(Machine& machine, uint16_t tasks, int weight_bits) {
  std::vector<double> done(tasks);
  machine.pool.run(tasks,
                   [&](int i) { done[i] = machine.kernels.multiply_add(1 << 16, weight_bits); });
  return tasks ? tasks * done[0] : 0;
}

}  // namespace

NB_MODULE(_kernels, m) {
  using Standard = nb::call_guard<StandardFloats>;
  m.attr("ARITHMETIC_VERSION") = kArithmeticVersion;
  m.attr("PANEL") = kPanel;
  m.attr("SLAB") = kSlab;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_QUERY_ROWS") = kMaxQueryRows;
  m.attr("MAX_QUERY_FLOATS") = kMaxQueryFloats;
  m.attr("MAX_GROUP") = kMaxGroup;
  m.attr("UNIT") = kUnit;
  m.attr("GIVEN") = kGiven;
  m.attr("ROTATION") = kRotation;
  m.def("panel_lines", [](nb::handle coding, int depth) {
    Keeper tables;
    return panel_lines(read_coding(coding, depth, tables), depth);
  });
  m.def("delta_floats", [](uint16_t key, uint16_t value, int decays) {
    return delta_floats(state_shape(key, value, decays));
  });
  m.def("report_bus_errors", report_bus_errors);
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def(
      "self_check",
      [](const std::string& isa) {
        std::vector<float> results = self_check(kernels_named(isa));
        return nb::bytes(results.data(), results.size() * sizeof(float));
      },
      Standard());

  nb::enum_<Dtype>(m, "Dtype")
      .value("BF16", Dtype::BF16)
      .value("F16", Dtype::F16)
      .value("F32", Dtype::F32);
  nb::enum_<Epilogue>(m, "Epilogue")
      .value("store", Epilogue::store)
      .value("add", Epilogue::add)
      .value("capped", Epilogue::capped)
      .value("gelu", Epilogue::gelu)
      .value("gelu_tanh", Epilogue::gelu_tanh)
      .value("relu2", Epilogue::relu2)
      .value("limited_swiglu", Epilogue::limited_swiglu)
      .value("swiglu", Epilogue::swiglu)
      .value("geglu", Epilogue::geglu)
      .value("exact_geglu", Epilogue::exact_geglu)
      .value("clamped_swiglu", Epilogue::clamped_swiglu);
  nb::enum_<Weighting>(m, "Weighting")
      .value("all", Weighting::all)
      .value("chosen", Weighting::chosen)
      .value("sigmoid", Weighting::sigmoid)
      .value("given", Weighting::given);
  nb::enum_<Function> functions(m, "Function");
#define VALUE(name) functions.value(#name, Function::name);
  TOKENMILL_FUNCTIONS(VALUE)
#undef VALUE
  nb::enum_<Index>(m, "Index")
      .value("token", Index::token)
      .value("position", Index::position)
      .value("type", Index::type);

  [[maybe_unused]] auto pool =
      nb::class_<Pool>(m, "Pool").def("__init__", [](Pool* self, int threads) {
        require(threads > 0, "a pool needs a thread");
        new (self) Pool(threads);
      });
#if defined(__linux__)
  pool.def("pin", pin);
  m.def("move_pages",
        [](const Array<const uintptr_t, -1>& pages, const Array<const int, -1>& nodes) {
          require(pages.size() == nodes.size(), "each page needs a node");
          nb::gil_scoped_release released;
          move_pages(pages.size(), pages.data(), nodes.data());
        });
#endif

  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Machine>(m, "Machine")
      .def(
          "__init__",
          [](Machine* self, const std::string& isa, Pool& pool) {
            new (self) Machine{kernels_named(isa), pool};
          },
          nb::keep_alive<1, 3>())
      .def_prop_ro("task_panels", [](Machine& self) { return self.kernels.task_panels; })
      .def("pack", pack, "source"_a, "dtype"_a, "columns"_a, "packed"_a.noconvert(),
           "held"_a = Dtype::BF16, Standard())
      .def("quantise", quantise, "source"_a, "input_scales"_a.none(), "coding"_a,
           "packed"_a.noconvert(), Standard())
      .def("quantise_groups", quantise_groups, "source"_a, "input_scales"_a, "groups"_a, "rows"_a,
           "row_scales"_a, "column_scales"_a, "damping"_a, "packed"_a.noconvert(), Standard())
      .def("row_squares", squares_by_row, Standard())
      .def("column_squares", squares_by_column, Standard())
      .def("sample", sample_rows, Standard())
      .def("read_memory", read_memory, Released())
      .def("multiply_add", multiply_add, Released());

  nb::class_<BoundAdapter>(m, "Adapter").def(nb::init<uint16_t>()).def("set", &BoundAdapter::set);

  nb::class_<Pager>(m, "Pager")
      .def("__init__", make_pager, "file"_a.noconvert(), "experts"_a, "tables"_a, "budget"_a,
           nb::keep_alive<1, 2>());

  nb::class_<BoundProgram>(m, "Program")
      .def(nb::init<Machine, uint16_t>(), nb::keep_alive<1, 2>())
      .def("page", &BoundProgram::page, nb::keep_alive<1, 2>())
      .def("embed", &BoundProgram::embed, "table"_a, "coding"_a, "size"_a, "output"_a.noconvert(),
           "index"_a = Index::token, "offset"_a = 0, "adds"_a = false, "scale"_a = 1)
      .def("normalise", &BoundProgram::normalise, "input"_a.noconvert(), "norm"_a, "bias"_a.none(),
           "output"_a.noconvert(), "adds"_a)
      .def("linear", &BoundProgram::linear, "input"_a.noconvert(), "norm"_a.none(), "product"_a,
           "epilogue"_a, "output"_a.noconvert(), "first_column"_a, "operands"_a.noconvert(),
           "number"_a, "scale"_a = 1, "cap"_a = 0, "has_gates"_a = false, "groups"_a = 1)
      .def("attention", &BoundProgram::attention, "parts"_a.noconvert(), "attention"_a,
           "query_norm"_a.none(), "key_norm"_a.none(), "sinks"_a.none(), "bias"_a.none(), "bits"_a,
           "cache"_a.noconvert(), "group"_a, "layer"_a, "output"_a.noconvert())
      .def("row_pass", &BoundProgram::row_pass, "instructions"_a.noconvert(), "size"_a, "group"_a,
           "output"_a.noconvert())
      .def("convolution", &BoundProgram::convolution, "parts"_a.noconvert(), "channels"_a, "taps"_a,
           "bias"_a.none(), "silu"_a, "cache"_a.noconvert(), "group"_a, "layer"_a,
           "output"_a.noconvert())
      .def("recurrence", &BoundProgram::recurrence, "parts"_a.noconvert(), "op"_a, "rates"_a.none(),
           "biases"_a.none(), "cache"_a.noconvert(), "group"_a, "layer"_a, "output"_a.noconvert())
      .def("experts", &BoundProgram::experts, "input"_a.noconvert(), "scores"_a.noconvert(),
           "weighting"_a, "gate"_a, "each"_a, "routes"_a.noconvert(), "output"_a.noconvert(),
           "weights"_a.noconvert() = nb::none(), "limit"_a = 0, "adds"_a = true,
           "shard"_a.noconvert() = nb::none())
      .def("exchange", &BoundProgram::exchange)
      .def("store", &BoundProgram::store, "parts"_a.noconvert(), "source"_a.noconvert())
      .def("pool", &BoundProgram::pool, "op"_a, "source"_a.noconvert(), "bias"_a.none(),
           "output"_a.noconvert())
      .def("choose", &BoundProgram::choose, "parts"_a.noconvert(), "op"_a, "source"_a.noconvert(),
           "output"_a.noconvert())
      .def("entry_attention", &BoundProgram::entry_attention, "parts"_a.noconvert(), "op"_a,
           "sources"_a.noconvert(), "budget"_a, "run"_a, "sinks"_a.none(), "output"_a.noconvert())
      .def("run_experts", &BoundProgram::run_experts, "number"_a, "rows"_a,
           nb::call_guard<StandardFloats, nb::gil_scoped_release>())
      .def("run", &BoundProgram::run_step, "rows"_a, "tokens"_a, "spans"_a, "types"_a = nb::tuple(),
           "adapted"_a = nb::tuple(), Standard());
}

}  // namespace tokenmill
