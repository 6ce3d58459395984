"""`--quantization`, and the C code's products with each kind of quantized matrix."""

import pytest
import torch
from msgspec.structs import replace

from model_engine.backends.cpu.engine import cpu_engine
from model_engine.backends.cpu.kernels import native_kernels
from model_engine.backends.cpu.library import NativeLibrary, builds
from model_engine.backends.cpu.memory import WeightStore
from model_engine.layers.decoder import Decoder
from model_engine.loader.weights import LinearWeights
from model_engine.quantization.quantize import quantize
from model_engine.quantization.schemes import LOAD_TIME_FORMATS, MXFP4, NVFP4, WeightFormat
from relay_protocol.errors import SettingsError
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import config_of, load, logits_of, random_tokens, row
from tests.support.models import model_path

FORMATS = [*LOAD_TIME_FORMATS.values(), MXFP4, NVFP4, WeightFormat("int8", 32)]
FORMATS += [WeightFormat("int4", 128), WeightFormat("int8"), WeightFormat("fp8", 128)]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(("name", "error"), [("int8", 0.0065), ("fp8", 0.028), ("int4", 0.088)])
def test_the_error_on_normal_weights_and_rows_of_zeros(name, error):
    weights = (normal(300, 500) * torch.logspace(-6, 3, 300)[:, None]).bfloat16()
    weights[7] = 0
    found = quantize(weights, LOAD_TIME_FORMATS[name]).dequantize()
    assert not found[7].any()
    assert ((found - weights).norm(dim=1) / weights.float().norm(dim=1)).nanmean() < error


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_and_embeddings_of_every_height(build, form, dtype):
    kernels = native_kernels(NativeLibrary(build, 2), dtype)
    plain, bias = quantize(normal(70, 200).to(dtype), form), normal(70)
    zeros = (normal(*plain.scales.shape) * 100).long().remainder(16).to(torch.uint8)
    extras = {"scales": plain.scales.half(), "row_scales": normal(70, 1).exp()}
    extras |= {"int4": {"zeros": zeros}, "int8": {"zeros": zeros * 17}}.get(form.kind, {})
    for matrix in plain, replace(plain, **extras):
        linear, weights = kernels.linear(LinearWeights(matrix, bias)), matrix.dequantize()
        torch.testing.assert_close(linear.rows(torch.arange(70)), weights, atol=1e-5, rtol=1e-5)
        x = normal(19, 200).to(dtype)
        x[3] = 0
        whole, expected = linear(x), x.float() @ weights.T + bias
        errors = (whole - expected).abs() / weights.norm(dim=1)  # of a typical product
        assert errors.max() < (1e-5 if dtype == torch.float32 else 0.06)
        assert all(torch.equal(linear(x[:rows]), whole[:rows]) for rows in range(1, 10))


def test_the_largest_codes_do_not_saturate_an_integer_product(build):
    kernels = native_kernels(NativeLibrary(build, 1), torch.bfloat16)
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 128).bfloat16()
    for form in LOAD_TIME_FORMATS["int4"], WeightFormat("int8"):
        matrix = replace(quantize(signs.float(), form), dtype=torch.bfloat16)
        for code in 0, 255:
            matrix.codes.fill_(code)
            expected = signs.float() @ matrix.dequantize().T
            torch.testing.assert_close(kernels.linear(LinearWeights(matrix))(signs), expected)


CASES = ["tied, sharded", "odd sizes", "granite", "gpt-oss", "deepseek", "qwen3-next", "granite 4"]


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_layer_is_quantized_alike_in_c_and_in_torch(tmp_path, case):
    model, tokens = write_case(tmp_path, case), random_tokens(30)
    unquantized, errors = model(torch.tensor([tokens])).logits[0], {}
    for name in LOAD_TIME_FORMATS:
        engines = load(tmp_path, quantization=name), load(tmp_path, cpu_engine, quantization=name)
        expected, actual = (logits_of(engine, row(tokens)) for engine in engines)
        assert not engines[1].self_check.fallbacks
        torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)
        errors[name] = ((actual - unquantized).norm(dim=1) / unquantized.norm(dim=1)).median()
    assert 1e-3 < errors["int8"] < errors["fp8"] < errors["int4"] < 0.8
    assert errors["int8"] < 0.08


def test_workers_that_quantize_differently_refuse_each_other(llama):
    plain, int8 = (config_of(llama[0], quantization=name).format for name in (None, "int8"))
    assert "model_revision differs" in plain.mismatch(int8)


@pytest.mark.parametrize(
    "option", [{"quantization": "int8"}, {"kv_cache_dtype": "fp8"}, {"deterministic": True}]
)
def test_transformers_code_refuses_each_option_by_name(llama, option):
    flag = next(iter(option)).replace("_", "-")
    with pytest.raises(SettingsError, match=f"--{flag} cannot go with a model on transformers"):
        config_of(llama[0], model_impl="transformers", **option)


@pytest.mark.slow
def test_a_trained_models_weights_take_about_a_half_and_a_third_of_the_memory():
    def size(quantization):
        config, store = (
            config_of(model_path(), dtype="bfloat16", quantization=quantization),
            WeightStore(),
        )
        library = NativeLibrary(next(iter(builds().values())), 1)
        Decoder(
            config.weights,
            16,
            native_kernels(library, config.dtype, store=store),
            config.collective,
        )
        return store.bytes_kept

    whole = size(None)
    assert 0.5 < size("int8") / whole <= 0.55
    assert 0.25 < size("int4") / whole <= 0.32
