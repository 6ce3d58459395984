"""Write the tiny quantized checkpoints in tests/model_engine/quantization/samples.

Each is packed by the library of the format's makers. Beside it, expected.safetensors holds
`W @ probe` for every quantized matrix, where W is that library's own float32 dequantization of
the saved tensors. Weights are rounded to nearest: the layouts matter here, not the accuracy.

Run `python scripts/write_quantized_samples.py MAKER` on a CPU, with torch 2.13.0,
transformers 5.27.1 and the maker's library:

    compressed-tensors        compressed-tensors 0.21.0
    compressed-tensors-g-idx  compressed-tensors 0.14.0.1 (0.21.0 refuses actorder "group")
    autoawq                   autoawq 0.2.9
    gptqmodel                 gptqmodel 7.7.0
    modelopt                  nvidia-modelopt 0.49.0
    transformers              nothing more
"""

import argparse
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

SAMPLES = Path(__file__).resolve().parents[1] / "tests/model_engine/quantization/samples"
TOKENS = torch.arange(64).view(2, 32)


def llama(dtype, kv_heads=2):
    """A random Llama whose magnitudes differ between rows, groups of columns and blocks."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=1,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        vocab_size=64,
        tie_word_embeddings=False,
        dtype=dtype,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.embed_tokens.weight.normal_()
    model.lm_head.weight.normal_(std=0.2)
    for linear in linears(model).values():
        rows, columns = linear.weight.shape
        linear.weight.normal_(std=0.6 * columns**-0.5)
        for height, width in (1, columns), (1, 16), (128, 128):
            gain = 2 ** torch.empty(-(-rows // height), columns // width).uniform_(-1, 1)
            linear.weight *= gain.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows]
    return model.to(dtype).eval()


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def shuffled_groups(name, columns, group_size):
    """A g_idx that is the same for matrices that read the same input."""
    seed = {"o_proj": 1, "gate_proj": 2, "up_proj": 2, "down_proj": 3}.get(name.split(".")[-1], 0)
    order = torch.randperm(columns, generator=torch.Generator().manual_seed(seed))
    return (order // group_size).int()


def save(sample, config, tensors):
    config.save_pretrained(SAMPLES / sample)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, SAMPLES / sample / "model.safetensors", {"format": "pt"})


def saved(sample, module):
    """One module's tensors, read back from the sample."""
    tensors = load_file(SAMPLES / sample / "model.safetensors")
    prefix = f"{module}."
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def sketch(weight):
    assert weight.dtype == torch.float32
    inputs = weight.shape[-1]
    return weight @ torch.cos(torch.arange(inputs * 4, dtype=torch.float32).view(inputs, 4))


def expect(sample, weights, original):
    """Save the sketches, after checking that the weights are near the unquantized model's."""
    errors = []
    for name, linear in linears(original).items():
        reference = linear.weight.float()
        errors.append(float((weights[name] - reference).norm() / reference.norm()))
    assert all(error < 0.25 for error in errors), (sample, errors)
    print(f"{sample}: relative error at most {max(errors):.4f}")
    sketches = {f"{name}.weight": sketch(weight) for name, weight in weights.items()}
    save_file(sketches, SAMPLES / sample / "expected.safetensors")


def ct_write(sample, preset, **changes):
    """Quantize with min-max scales, compress and save. Returns the scheme."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = llama(torch.bfloat16)
    ranges = {}
    for linear in linears(model).values():
        linear.register_forward_pre_hook(lambda m, x: ranges.update({m: x[0].aminmax()}))
    model(TOKENS)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for name, linear in linears(model).items():
        weight = linear.weight.data
        rows, columns = weight.shape
        if args.actorder == "group":
            linear.weight_g_idx.copy_(shuffled_groups(name, columns, args.group_size))
            weight = weight[:, linear.weight_g_idx.argsort()]
        if args.strategy == "block":
            weight = weight.view(-1, min(rows, 128), columns // 128, 128).transpose(1, 2)
        low, high = weight.reshape(*linear.weight_scale.shape, -1).aminmax(dim=-1)
        global_scale = getattr(linear, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.copy_(generate_gparam(low.min(), high.max()))
        scale, zero = calculate_qparams(low, high, args, global_scale)
        linear.weight_scale.copy_(scale)
        if not args.symmetric:
            linear.weight_zero_point.copy_(zero)
        if hasattr(linear, "input_global_scale"):
            linear.input_global_scale.copy_(generate_gparam(*ranges[linear]))
        if hasattr(linear, "input_scale"):
            linear.input_scale.copy_(
                calculate_qparams(*ranges[linear], scheme.input_activations)[0]
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(sample, model.config, model.state_dict())
    compressor.update_config(SAMPLES / sample)
    return model.model.layers[0].mlp.up_proj.quantization_scheme


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    original = llama(torch.bfloat16)
    for sample, preset, changes in [
        ("ct_int8_channel", "W8A8", {}),
        ("ct_int8_packed", "W8A16", {"strategy": "channel", "group_size": None}),
        ("ct_int4_group", "W4A16", {}),
        ("ct_int4_asymmetric", "W4A16_ASYM", {"group_size": 32}),
        ("ct_fp8_tensor", "FP8", {}),
        ("ct_fp8_channel", "FP8_DYNAMIC", {}),
        ("ct_fp8_block", "FP8_BLOCK", {}),
        ("ct_nvfp4", "NVFP4", {}),
        ("ct_mxfp4", "MXFP4", {}),
    ]:
        scheme = ct_write(sample, preset, **changes)
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        weights = {}
        for name, linear in linears(original).items():
            parts = saved(sample, name)
            if preset.endswith("FP4"):  # `decompress` would round these weights to bfloat16
                weights[name] = dequantize(
                    unpack_fp4_from_uint8(parts["weight_packed"], *linear.weight.shape).float(),
                    compressor.decompress(parts, scheme)["weight_scale"].float(),
                    args=scheme.weights,
                    global_scale=parts.get("weight_global_scale"),
                )
            else:
                parts["weight_scale"] = parts["weight_scale"].float()
                weights[name] = compressor.decompress(parts, scheme)["weight"]
        expect(sample, weights, original)


def compressed_tensors_g_idx():
    from compressed_tensors.compressors import PackedQuantizationCompressor

    sample, original = "ct_int4_g_idx", llama(torch.bfloat16)
    scheme = ct_write(sample, "W4A16", group_size=32, actorder="group")
    weights = {}
    for name in linears(original):
        parts = saved(sample, name)
        parts["weight_scale"] = parts["weight_scale"].float()
        weights[name] = PackedQuantizationCompressor().decompress_weight(parts, scheme.weights)
    expect(sample, weights, original)


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, weights = llama(torch.float16), {}
    settings = SimpleNamespace(w_bit=4, group_size=64, zero_point=True)
    for name, linear in linears(model).items():
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
            settings, linear.weight.data
        )
        packed = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T)
        model.set_submodule(name, packed)
        weights[name] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, 64
        ).T
    model.config.quantization_config = AwqConfig(q_group_size=64).to_transformers_dict()
    save("awq_gemm", model.config, model.state_dict())
    expect("awq_gemm", weights, llama(torch.float16))


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, QuantizeConfig
    from gptqmodel.quantization.quantizer import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for sample, bits, group_size, sym, desc_act, layout in [
        ("gptq_int4", 4, 64, True, False, FORMAT.GPTQ),
        ("gptq_int4_desc_act", 4, 32, False, True, FORMAT.GPTQ),
        ("gptq_int8", 8, -1, True, False, FORMAT.GPTQ),
        ("gptq_v2_int4", 4, 32, False, False, FORMAT.GPTQ_V2),
    ]:
        settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
        config = QuantizeConfig(**settings, format=layout, offload_to_disk=False)
        model, weights = llama(torch.float16), {}
        for name, linear in linears(model).items():
            rows, columns = linear.weight.shape
            size = group_size if group_size > 0 else columns
            g_idx = shuffled_groups(name, columns, size)
            if not desc_act:
                g_idx = g_idx.sort().values
            quantizer = Quantizer(config)
            quantizer.configure(perchannel=True)
            groups = linear.weight[:, g_idx.argsort()].float().reshape(-1, size)
            quantizer.find_params(groups, weight=True)
            scales, zeros = quantizer.scale.view(rows, -1), quantizer.zero.view(rows, -1)
            packed = TorchLinear(**settings, in_features=columns, out_features=rows)
            packed.pack_original(linear, scales, zeros, g_idx)
            weights[name] = packed.float().dequantize_weight().T
            if layout == FORMAT.GPTQ:
                convert_gptq_v2_to_v1_format_module(packed, config)
            model.set_submodule(name, packed.half())
        model.config.quantization_config = config.to_dict()
        save(sample, model.config, model.state_dict())
        expect(sample, weights, llama(torch.float16))


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    original = llama(torch.bfloat16)
    for sample, recipe, tensor_class in [
        ("modelopt_fp8", mtq.FP8_DEFAULT_CFG, FP8QTensor),
        ("modelopt_nvfp4", mtq.NVFP4_DEFAULT_CFG, NVFP4QTensor),
    ]:
        model = mtq.quantize(llama(torch.bfloat16), recipe, lambda model: model(TOKENS))
        export_hf_checkpoint(model, export_dir=SAMPLES / sample)
        (SAMPLES / sample / "generation_config.json").unlink(missing_ok=True)
        weights = {}
        for name, linear in linears(original).items():
            parts = saved(sample, name)
            scales = {"scale": parts["weight_scale"]}
            if tensor_class is NVFP4QTensor:
                scales |= {"double_scale": parts["weight_scale_2"], "block_sizes": {-1: 16}}
            tensor = tensor_class(linear.weight.shape, torch.float32, parts["weight"])
            weights[name] = tensor.dequantize(**scales)
        expect(sample, weights, original)


def transformers_fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for sample, kv_heads, settings in [  # the quantizer skips a matrix with a partial block
        ("fp8_block", 4, {}),
        ("fp8_block_ue8m0", 4, {"scale_fmt": "ue8m0"}),
        ("fp8_tensor", 2, {"weight_block_size": None}),
    ]:
        model, weights = llama(torch.bfloat16, kv_heads), {}
        config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head"], **settings)
        owner = SimpleNamespace(quantization_config=config)
        tensors = model.state_dict()
        for name, linear in linears(model).items():
            tensors |= Fp8Quantize(owner).convert({f"{name}.weight": linear.weight})
            weights[name] = Fp8Dequantize(owner)._dequantize_one(
                tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"], torch.float32
            )
        model.config.quantization_config = config
        save(sample, model.config, tensors)
        expect(sample, weights, model)


def transformers_gpt_oss():
    """The MXFP4 quantizer needs a GPU, so the blocks and scales are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    config = transformers.GptOssConfig(
        architectures=["GptOssForCausalLM"],
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=8,
        vocab_size=64,
        initializer_range=0.1,
        dtype=torch.bfloat16,
    )
    tensors, sketches = transformers.GptOssForCausalLM(config).bfloat16().state_dict(), {}
    for name in list(tensors):
        if name.endswith("bias"):
            tensors[name].normal_(std=0.1)
        elif ".experts." in name:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = blocks = torch.randint(256, (*shape, 16)).byte()
            tensors[f"{name}_scales"] = scales = torch.randint(120, 124, shape).byte()
            weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            sketches[name] = sketch(weight.mT)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config.quantization_config = transformers.Mxfp4Config(modules_to_not_convert=kept)
    save("gpt_oss_mxfp4", config, tensors)
    save_file(sketches, SAMPLES / "gpt_oss_mxfp4/expected.safetensors")


MAKERS = {
    "compressed-tensors": [compressed_tensors],
    "compressed-tensors-g-idx": [compressed_tensors_g_idx],
    "autoawq": [autoawq],
    "gptqmodel": [gptqmodel],
    "modelopt": [modelopt],
    "transformers": [transformers_fp8, transformers_gpt_oss],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write one maker's quantized samples.")
    parser.add_argument("maker", choices=MAKERS)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for write in MAKERS[parser.parse_args().maker]:
        write()
