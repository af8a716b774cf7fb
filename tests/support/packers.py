"""Each format's own library quantises a folder in place, and gives back what it decodes."""

import importlib.util
import itertools
import json
import sys
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from support import edit_json
from support.published import edit_weights


def linears(folder, dtype=torch.float32):
    """All but the embedding, the head, routers and one that might have been too sensitive."""
    found = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj.weight") and "layers.0.self_attn.k_proj" not in name:
            linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
            linear.weight = torch.nn.Parameter(weight.to(dtype), requires_grad=False)
            found[name.removesuffix(".weight")] = linear
    return found


def replace_weights(folder, parts, settings=None):
    """`parts` has each module's new tensors."""
    new = {f"{name}.{key}": t.clone() for name, own in parts.items() for key, t in own.items()}
    edit_weights(
        folder, lambda s: new | {n: s[n] for n in s if n.removesuffix(".weight") not in parts}
    )
    if settings:
        edit_json(folder / "config.json", quantization_config=settings)


def ranges(weight, outputs, inputs):
    """The least and the greatest in each block."""
    pool = torch.nn.MaxPool2d((outputs, inputs), ceil_mode=True)
    return -pool(-weight[None].float())[0], pool(weight[None].float())[0]


def levels(weight, bits, group):
    """Scales and zeros. Some zeros are 0, since the first row has no negative weight."""
    weight[0] = weight[0].abs()
    low, high = ranges(weight, 1, group)
    scales = ((high - low.clamp(max=0)) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round().clamp(0, 2**bits - 1)


def compressed_tensors(folder, preset, **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    modules, scheme = linears(folder), ct.preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    model = torch.nn.Sequential(*modules.values())
    config = ct.QuantizationConfig(config_groups={"group_0": scheme})
    ct.apply_quantization_config(model, config, show_progress=False)
    for linear in model:
        shape = linear.weight.shape
        block = {"tensor": shape, "block": args.block_structure}.get(args.strategy)
        extremes = ranges(linear.weight, *block or (1, args.group_size or shape[1]))
        for part, value in zip(
            ("scale", "zero_point"), calculate_qparams(*extremes, args), strict=True
        ):
            if (target := getattr(linear, f"weight_{part}", None)) is not None:
                target.data.copy_(value.reshape(target.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    replace_weights(folder, {name: linear.state_dict() for name, linear in modules.items()})
    compressor.update_config(folder)
    codec = BaseCompressor.get_value_from_registry(compressor.quantization_config.format)
    return {n: codec.decompress(m.state_dict(), scheme)["weight"] for n, m in modules.items()}


def compressed_fp4(folder, preset):
    """The library decompresses to bf16, so its parts are multiplied in float32 by its own code."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    modules, scheme = linears(folder), ct.preset_name_to_scheme(preset, ["Linear"])
    model, args, decoded = torch.nn.Sequential(*modules.values()), scheme.weights, {}
    config = ct.QuantizationConfig(config_groups={"group_0": scheme})
    ct.apply_quantization_config(model, config, show_progress=False)
    for linear in model:
        if (whole := getattr(linear, "weight_global_scale", None)) is not None:
            whole.data.copy_(generate_gparam(linear.weight.min(), linear.weight.max()))
        scales, _ = calculate_qparams(*ranges(linear.weight, 1, args.group_size), args, whole)
        linear.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    replace_weights(folder, {name: linear.state_dict() for name, linear in modules.items()})
    compressor.update_config(folder)
    for name, linear in modules.items():
        pairs, scales = linear.weight_packed, linear.weight_scale
        values = unpack_fp4_from_uint8(pairs, len(pairs), linear.in_features).float()
        scales = decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales
        whole = getattr(linear, "weight_global_scale", None)
        decoded[name] = ct.dequantize(values, scales.float(), args=args, global_scale=whole)
    return decoded


def export_with_modelopt(folder, recipe):
    import modelopt.torch.quantization as mtq
    import transformers
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=folder)


def modelopt(folder, recipe):
    """Calibrates and exports with ModelOpt."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    export_with_modelopt(folder, recipe)
    stored, decoded = load_file(folder / "model.safetensors"), {}
    for name in [name.removesuffix("_scale") for name in stored if name.endswith("weight_scale")]:
        codes, scale = stored[name], stored[f"{name}_scale"]
        if codes.dtype == torch.uint8:
            tensor = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            parts = {"double_scale": stored[f"{name}_scale_2"], "block_sizes": {-1: 16}}
            parts["scale"] = scale
        else:
            tensor = FP8QTensor(codes.shape, torch.float32, codes)
            blocks = (
                {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
                if scale.ndim == 4
                else {}
            )
            parts = blocks or {"scale": scale.reshape(-1, 1)}
        decoded[name] = tensor.dequantize(**parts)
    return decoded


def as_modelopt(folder, alone=False):
    """NVFP4 and three forms of FP8 in turn, as ModelOpt lays them out, with random codes.

    With `alone`, only hf_quant_config.json has the settings.
    """
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    e2m1, e4m3, generator = torch.cat([e2m1, -e2m1]), torch.float8_e4m3fn, torch.manual_seed(0)
    others = itertools.cycle(["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"])
    parts, decoded, layers = {}, {}, {}
    for name, linear in linears(folder).items():
        (rows, inputs), algorithm = linear.weight.shape, "NVFP4" if "mlp" in name else next(others)
        layers[name], own = {"quant_algo": algorithm}, {"input_scale": torch.tensor(3.0)}
        if algorithm == "NVFP4":
            codes = torch.randint(16, (rows, inputs), generator=generator)
            steps = (100 + 300 * torch.rand(rows, inputs // 16)).to(e4m3)
            scale = (1 + torch.rand(())) / 10_000
            decoded[name] = e2m1[codes] * (steps.float() * scale).repeat_interleave(16, 1)
            own |= {"weight": (codes[:, ::2] | codes[:, 1::2] << 4).byte(), "weight_scale": steps}
            own["weight_scale_2"] = scale
        else:
            shape = {"FP8": (), "FP8_PB_WO": (rows // 32, 1, inputs // 32, 1)}.get(
                algorithm, [rows]
            )
            codes, scale = (linear.weight * 500).to(e4m3), (1 + torch.rand(shape)) / 750
            blocks = codes.float().view(-1, 32, inputs // 32, 32)
            scaled = blocks * scale if scale.ndim == 4 else codes.float() * scale.view(-1, 1)
            decoded[name] = scaled.view(rows, inputs)
            own |= {"weight": codes, "weight_scale": scale}
            layers[name] |= {"group_size": 32} if scale.ndim == 4 else {}
        parts[name] = own | ({"k_scale": torch.ones(())} if name.endswith("k_proj") else {})
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    replace_weights(folder, parts, None if alone else settings | {"quant_method": "modelopt"})
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return decoded


def fp8(folder, **settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(**settings)
    encoder, parts, decoded = Fp8Quantize(SimpleNamespace(quantization_config=config)), {}, {}
    for name, linear in linears(folder).items():
        made = encoder.convert({"m.weight": linear.weight.data})
        parts[name] = {key.removeprefix("m."): tensor for key, tensor in made.items()}
        decoded[name] = encoder.reverse_op.convert(parts[name])["weight"]
    replace_weights(folder, parts, config.to_dict())
    return decoded


def mxfp4(folder, exponents=(120, 123)):
    """transformers packs only on a GPU, so gpt-oss's experts get random blocks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    decoded = {}

    def edit(stored):
        for name in [name for name in stored if name.endswith("_proj")]:
            experts, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(*exponents, blocks.shape[:-1], dtype=torch.uint8)
            blocks[0, 0], scales[0, 0] = 0, 0
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded[name] = convert_moe_packed_tensors(blocks, scales)

    edit_weights(folder, edit)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return decoded


def awq(folder, group):
    # The package's own start imports every model that it supports, from an older transformers.
    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    parts, decoded = {}, {}
    for name, linear in linears(folder).items():
        scales, zeros = levels(linear.weight.data, 4, group)
        low, high = ((end - zeros) * scales for end in (0, 15))
        linear.weight.data.clamp_(*(end.repeat_interleave(group, 1) for end in (low, high)))
        packed = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        parts[name] = packed.state_dict()
        decoded[name] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, group
        ).T
    settings = {"bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    replace_weights(folder, parts, {"quant_method": "awq", **settings})
    return decoded


def gptq(folder, **settings):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, parts, decoded = QuantizeConfig(sym=False, offload_to_disk=False, **settings), {}, {}
    for name, linear in linears(folder).items():
        inputs, (bits, group) = linear.in_features, (config.bits, config.group_size)
        packed = TorchLinear(bits, group, False, config.desc_act, inputs, linear.out_features)
        scales, zeros = levels(linear.weight.data, bits, group := inputs if group < 0 else group)
        order = torch.randperm(inputs) if config.desc_act else torch.arange(inputs)
        linear.weight.data = linear.weight.data[:, order]
        packed.pack_original(linear, scales, zeros, (order // group).int())
        packed.post_init()
        packed.scales = packed.scales.float()
        with torch.compiler.set_stance("force_eager"):
            decoded[name] = packed.dequantize_weight().T
        packed.scales = packed.scales.half()
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        parts[name] = packed.state_dict()
    replace_weights(folder, parts, config.to_dict())
    return decoded


def in_words(folder, method, group=32, act_order=False):
    """4-bit AWQ or GPTQ as their formats are described, for tests that need neither library."""

    def words(values, places=range(8)):
        shifted = values.long().unflatten(1, (-1, 8))[..., list(places)] << 4 * torch.arange(8)
        return shifted.sum(2).int()

    parts, decoded = {}, {}
    for name, linear in linears(folder).items():
        weight, inputs = linear.weight.data, linear.in_features
        scales, zeros = levels(weight, 4, group)
        order = torch.randperm(inputs) if act_order else torch.arange(inputs)
        own = order // group
        codes = (weight[:, order] / scales[:, own] + zeros[:, own]).round().clamp(0, 15)
        decoded[name] = (codes - zeros[:, own]) * scales[:, own]
        parts[name] = {"scales": scales.T.half()}
        if method == "awq":
            places = 0, 2, 4, 6, 1, 3, 5, 7
            parts[name] |= {"qweight": words(codes.T, places), "qzeros": words(zeros.T, places)}
        else:
            parts[name] |= {"qweight": words(codes).T, "qzeros": words(zeros.T) - 0x1111_1111}
            parts[name] |= {"g_idx": own.int(), "bias": torch.zeros(len(weight))}
    settings = {"quant_method": method, "bits": 4, "group_size": group, "desc_act": act_order}
    replace_weights(folder, parts, settings)
    return decoded
