// The bindings of the ops that have or read a cache.
#pragma once

#include "arguments.h"

namespace tokenmill {
namespace {

struct BoundMixers : CheckedProgram {
  using CheckedProgram::CheckedProgram;

  // `from` is a `layers.Attention`.
  void attention(const Parts& parts, nb::handle from, const NormArgument& query_norm,
                 const NormArgument& key_norm, const std::optional<Vector>& sinks,
                 const std::optional<Buffer>& bias, int bits, const Cache& cache, int group,
                 size_t layer, const Buffer& output) {
    int heads = field(from, "heads"), head_dim = field<int>(from, "head_dim"),
        window = field<int>(from, "window");
    int kv_heads = int(cache.shape(2)), padded_dim = int(padded(head_dim));
    bool causal = field<bool>(from, "causal");
    Rotary rotary{};
    if (nb::object given = from.attr("rotary"); !given.is_none()) {
      rotary = {nb::cast<std::vector<float>>(given.attr("frequencies")),
                nb::cast<float>(given.attr("scale"))};
      rotary.axes = nb::cast<std::vector<int>>(given.attr("axes"));
      require(rotary.axes.empty() ||
                  (rotary.axes.size() == rotary.frequencies.size() &&
                   std::ranges::all_of(rotary.axes, [](unsigned axis) { return axis < 3; })),
              "the rotary has the wrong axes");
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
    bool chunked = field<bool>(from, "chunked"), cross = field<bool>(from, "cross");
    require(window >= 0 && (causal || !chunked) && !(cross && (causal || window)), "unusable mask");
    require(!bias || (bias->shape(0) == size_t(heads) && bias->shape(1) % 2),
            "a bias has the wrong size");
    size_t page = page_words(padded_dim, bits);
    require((bits == 8 || bits == 16) && layer < cache.shape(1) && cache.shape(5) == page,
            "the cache has the wrong shape");
    require(rotary.frequencies.size() * 2 <= size_t(head_dim), "the rotary has the wrong size");
    bool writes = parts.contains("key");
    int width = parts.contains("query") ? int(padded(heads * head_dim)) : 0;
    require(!cross || writes == !width, "cross-attention either writes or reads");
    add(Attention{columns(parts, "query", heads * head_dim, writes),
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
                  width ? rows(output, width) : nullptr,
                  width,
                  causal,
                  0,
                  window,
                  group,
                  field<float>(from, "scale"),
                  field<float>(from, "cap"),
                  keep(sinks),
                  chunked,
                  causal && field<bool>(from, "both_ways"),
                  cross,
                  keep(bias),
                  bias ? int(bias->shape(1) / 2) : 0},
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
                    silu, keep(bias)},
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
            std::max(key_dim, value_dim) <= kMaxStateDim &&
            shape.keys * shape.values <= kMaxStateFloats &&
            (!rates || (rates->size() == size_t(heads) && biases.value().size() == size_t(heads))),
        "a recurrence has the wrong shape");
    int keys = key_heads * key_dim, width = int(padded(heads * value_dim));
    add(Recurrence{columns(parts, "query", keys), columns(parts, "key", keys),
                   columns(parts, "value", heads * value_dim),
                   columns(parts, "beta", heads, shape.decays == 1),
                   columns(parts, "decay", heads * shape.decays), key_heads, heads, key_dim,
                   value_dim, shape, keep(rates), keep(biases),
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
    Pooling op{entries(source),     count, size, field<bool>(from, "overlaps"), keep(bias),
               rows(output, width), width};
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
    op.sinks = keep(sinks);
    op.width = int(padded(op.heads * op.value_dim)), op.output = rows(output, op.width);
    add(op);
  }
};

}  // namespace
}  // namespace tokenmill
