// From a block at its own width to what the microkernels read: a byte for each code, and floats
// for each group's scale and offset. Every quantised type is a choice among these few steps.
#pragma once

#include "integers.h"
#include "tables.h"

namespace tokenmill {
namespace {

// Reads fields of bits from successive lines, lane by lane.
template <class Vector>
class FieldReader {
 public:
  explicit FieldReader(const char* line) : line_(line) {}

  Vector next(int bits) {
    Vector field = load<Vector>(line_) >> used_;
    if ((used_ += bits) >= kWidth) {
      line_ += kLineBytes, used_ -= kWidth;
      if (used_) field |= load<Vector>(line_) << (bits - used_);
    }
    const Item mask = (1 << bits) - 1;
    return field & mask;
  }

 private:
  using Item = std::remove_reference_t<decltype(Vector{}[0])>;
  static constexpr int kWidth = 8 * sizeof(Item);
  const char* line_;
  int used_ = 0;
};

// For one panel. A weight is scale * (code - zero) + offset.
struct alignas(64) GroupScales {
  float scales[kPanel], offsets[kPanel];
};
using BlockScales = GroupScales[kMaxGroup / kPanel];

inline Floats load_scales(const char* first, Dtype dtype, int item) {
  if (dtype == Dtype::F32) return load(first + 4 * item);
  Halves x = load<Halves>(first + 2 * item);
  return dtype == Dtype::F16 ? from_halves(x) : Floats(__builtin_convertvector(x, Words) << 16);
}

inline Floats next_step(FieldReader<Words>& fields, const Steps& steps) {
  Words field = fields.next(steps.bits);
  if (steps.form == StepForm::integer) {
    Floats whole = __builtin_convertvector(Ints(field), Floats);
    return add_exact_product(whole, splat(steps.times), splat(steps.plus));
  }
  if (steps.form == StepForm::e8m0) return Floats(field << 23) * steps.times;
  Floats normal = Floats((field << 20) + (120 << 23));
  return min(normal, normal + normal - 0x1p-6f) * steps.times;  // The second is the subnormal one.
}

[[gnu::noinline]] void read_nested_scales(const Coding& coding, const BlockLayout& layout,
                                          const char* block, GroupScales* to) {
  const int groups = layout.groups, in_span = coding.span / coding.group;
  const Dtype dtype = coding.dtype;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    FieldReader<Words> fields(block + layout.steps + lane * sizeof(Pair));
    auto read = [&](const char* numbers, const Steps steps, float* first) {
      for (int g = 0, item = lane; g < groups; item += kPanel) {
        Floats number = load_scales(numbers, dtype, item);
        for (int end = min(groups, g + in_span); g < end; g++) {
          store(first + g * 2 * kPanel, steps.bits ? number * next_step(fields, steps) : number);
        }
      }
    };
    read(block, coding.scale_steps, to->scales + lane);
    if (coding.has_offsets) {
      read(block + layout.offsets, coding.offset_steps, to->offsets + lane);
    } else if (const Steps zeros = coding.offset_steps; zeros.bits) {
      for (int g = 0; g < groups; g++)
        store(to[g].offsets + lane, load(to[g].scales + lane) * -next_step(fields, zeros));
    }
  }
}

[[gnu::always_inline]] inline void read_scales(const Coding& coding, const BlockLayout& layout,
                                               const char* block, GroupScales* to) {
  if (coding.span > coding.group || coding.dtype != Dtype::F16 || layout.low > layout.steps)
    return read_nested_scales(coding, layout, block, to);
  const char* offsets = block + layout.offsets;
  const bool has_offsets = coding.has_offsets;
  for (int g = 0, groups = layout.groups; g < groups; g++) {
    UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      store(to[g].scales + lane, load_scales(block, Dtype::F16, g * kPanel + lane));
      if (has_offsets)
        store(to[g].offsets + lane, load_scales(offsets, Dtype::F16, g * kPanel + lane));
    }
  }
}

// Asks for what lies ahead in some panels, a share at each call, so that memory is never idle.
struct Prefetcher {
  const char* const* starts;
  size_t done, due, step;  // In bytes from each start.

  // `calls` of `fetch` cover `bytes`.
  Prefetcher(const char* const* starts, size_t first, int bytes, int calls)
      : starts(starts), done(first), due(first), step((bytes + calls - 1) / calls) {}

  // `Soon` takes the lines to the nearest cache.
  template <int P, bool Soon>
  [[gnu::always_inline]] void fetch(int first_panel, int calls = 1) {
    for (due += calls * step; done < due; done += kLineBytes) {
      UNROLL for (int p = 0; p < P; p++)
          __builtin_prefetch(starts[first_panel + p] + done, 0, 2 + Soon);
    }
  }

  // After a copy has made so many calls.
  void skip(int calls) {
    due += calls * step;
    done += (due + kLineBytes - 1 - done) / kLineBytes * kLineBytes;
  }
};

using Lines = Pair[kPanel];

// Makes the low plane that a block's indices stand for.
[[gnu::flatten, gnu::noinline]] void expand_grid(const Coding& coding, const char* indices,
                                                 int count, Lines* to) {
  const int bits = coding.index_bits;
  with_table(coding.grid, bits, [=](const auto& grid) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      FieldReader<HalfWords> fields(indices + lane * sizeof(Pair));
      for (int i = 0; i < count; i++) {
        Words two = grid[fields.next(bits)];
        // The first entry's upper nibbles change places with the second's lower ones.
        Words change = (two >> 12 ^ two) & 0xf0f0;
        store(to[i] + lane, two ^ change ^ change << 12);
      }
    }
  });
}

// Quad `quad` of a unit in a plane, moved up to bit `To` of each byte.
template <int Bits, int To>
inline Words plane_quad(const char* unit, int quad) {
  Words word = load<Words>(unit + quad * Bits / 8 * kLineBytes);
  int from = quad * Bits % 8;
  return (from < To ? word << (To - from) : word >> (from - To)) & 0x01010101u * ((1 << Bits) - 1)
                                                                       << To;
}

// Writes a line for each four inputs.
template <int Low, int High, bool HasBook>
void widen_planes(const char* low, const char* high, const uint8_t* levels, int units, Lines* to,
                  Prefetcher ahead) {
  const Book book = HasBook ? load_book(levels) : Book{};
  for (; units > 0; units--, low += Low * kLineBytes, high += High * kLineBytes, to += kUnit / 4) {
    ahead.fetch<1, true>(0);
    UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      Words codes[kUnit / 4];
      UNROLL for (int quad = 0; quad < kUnit / 4; quad++) {
        codes[quad] = plane_quad<Low, 0>(low + lane * sizeof(Pair), quad);
        if constexpr (High > 0)
          codes[quad] |= plane_quad<High, HasBook ? 3 : Low>(high + lane * sizeof(Pair), quad);
        if constexpr (HasBook) codes[quad] = look_up(book, codes[quad]);
      }
      UNROLL for (int quad = 0; quad < kUnit / 4; quad++) store(to[quad] + lane, codes[quad]);
    }
  }
}

// `ahead` is called once for each unit.
inline void widen(const Coding& coding, const BlockLayout& layout, const char* block, Lines* to,
                  const Prefetcher& ahead) {
  const int units = layout.inputs / kUnit;
  const char *low = block + layout.low, *high = block + layout.high;
  alignas(64) Lines expanded[kMaxGroup / 8], repeated[kMaxGroup / kUnit];
  if (coding.grid) {
    expand_grid(coding, low, units * coding.bits, expanded);
    low = reinterpret_cast<const char*>(expanded);
  }
  if (coding.shares_high) {
    for (int i = 0; i < units * kPanel; i += kLanes) {
      Words x = load<Words>(high + i % kPanel * sizeof(Pair)) >> i / kPanel * 4;
      x = (x & 1) | (x << 1 & 4) | (x << 2 & 16) | (x << 3 & 64);
      store(repeated[i / kPanel] + i % kPanel, x * 0x03030303);
    }
    high = reinterpret_cast<const char*>(repeated);
  }
#define WIDEN(Low, High, HasBook)                                                     \
  if (coding.bits == Low && coding.high_bits == High && bool(coding.book) == HasBook) \
    return widen_planes<Low, High, HasBook>(low, high, coding.book, units, to, ahead);
  TOKENMILL_PLANES(WIDEN)
#undef WIDEN
}

constexpr float kE4m3OverHalf = 256;  // Its exponent's bias is less by 8.

inline void widen_e4m3(const char* codes, int count, uint16_t* to) {
  for (int i = 0; i < count; i += 2 * kLanes) {
    store(to + i, HalfWords(load_as_shorts(codes + i)) << 7 & 0xbfff);
  }
}

}  // namespace
}  // namespace tokenmill
