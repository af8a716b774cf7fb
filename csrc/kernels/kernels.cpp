// Compiled once for each instruction set, with ISA as its name.
//
// All kernel code has internal linkage and uses no standard templates: the linker keeps one copy
// of a shared inline function, and might keep one that this processor cannot run.
#include "attention.h"
#include "convolution.h"
#include "embed.h"
#include "entries.h"
#include "feedback.h"
#include "linear.h"
#include "logits.h"
#include "probes.h"
#include "quantise.h"
#include "recurrence.h"
#include "row_pass.h"

namespace tokenmill {

extern const Kernels ISA = {
    .name = ISA_NAME,
    .tile_rows = kTileRows,
    .task_panels = kTaskPanels,
    .quantise = quantise,
    .add_products = add_products,
    .rotate = hadamard<kRotation>,
    .quantise_group = quantise_group,
    .embed = embed,
    .normalise = normalise,
    .row_pass = row_pass,
    .prepare = prepare,
    .shrink = shrink,
    .linear_groups = linear_groups,
    .linear = linear,
    .store = store_tokens,
    .attend = attend,
    .merge = merge,
    .store_entry = store_entry,
    .pool = pool,
    .score_entries = score_entries,
    .attend_entries = attend_entries,
    .merge_entries = merge_entries,
    .convolve = convolve,
    .recurrence = recurrence,
    .maximum = maximum,
    .count_above = count_above,
    .sum_exp = sum_exp,
    .read = read,
    .multiply_add = multiply_add,
};

}  // namespace tokenmill
