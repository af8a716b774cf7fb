"""Each family of embedder and classifier, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from conftest import BACKENDS
from safetensors.torch import load_file
from support import edit_json, ids
from support.pooled import QUIET, arrays
from support.poolers import save_dense, save_embedding_gemma, save_encoder, save_recipe

from tokenmill import LLM, RequestError, SetupError
from tokenmill.bench.features import passages

each_backend = pytest.mark.parametrize("target", BACKENDS, indirect=True)
TOKENS = [4 + token for token in ids(299)]
TEXTS = ["A short one.", "", "More words than the first has, and than a window"]
BIASED = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)


def error(got, exact):
    return np.sqrt(np.square(got - exact).mean())


@each_backend
@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [
        ("modernbert", "ForMaskedLM", {}),
        ("modernbert", "", BIASED | {"hidden_activation": "silu", "global_attn_every_n_layers": 2}),
        ("nomic_bert", "", {}),
        ("mpnet", "ForMaskedLM", {}),
        ("distilbert", "ForMaskedLM", {}),
        ("gemma3_text", "", {}),
    ],
)
def test_states_are_transformers_and_the_same_in_a_crowd(kind, head, settings, engine, tmp_path):
    def theirs(dtype):
        model = transformers.AutoModel.from_pretrained(tmp_path, dtype=dtype)
        return model(torch.tensor([TOKENS])).last_hidden_state[0].detach().float().numpy()

    llm = engine(save_encoder(tmp_path, kind, head, **settings))
    asked = {"task": "token_embed", "normalize": False}
    [alone], exact = arrays(llm, [TOKENS], **asked), theirs(torch.float32)
    assert error(alone, exact) <= 2 * error(theirs(torch.bfloat16), exact)
    assert np.array_equal(arrays(llm, [TOKENS[:37], TOKENS, [5]], **asked)[1], alone)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("modernbert", {}),
        ("modernbert", BIASED | {"classifier_pooling": "mean", "classifier_activation": "silu"}),
        ("nomic_bert", {}),
        ("mpnet", {}),
        ("distilbert", {}),
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 24}),
    ],
)
def test_logits_are_those_of_transformers(kind, settings, tmp_path):
    save_encoder(tmp_path, kind, "ForSequenceClassification", num_labels=5, **settings)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).float()
    inputs = [TOKENS[:45], TOKENS[:1]] + [[*TOKENS[:9], 1, 1]] * (kind == "qwen3")  # 1 is padding.
    for one, got in zip(inputs, arrays(LLM(tmp_path), inputs, use_activation=False), strict=True):
        assert got == pytest.approx(model(torch.tensor([one])).logits[0].tolist(), abs=0.04)


@pytest.mark.parametrize(
    ("kind", "dropped", "published"),
    [
        (
            "modernbert",
            ["layer_types", "rope_parameters"],
            {"global_attn_every_n_layers": 3, "global_rope_theta": 1.6e5, "local_rope_theta": 1e4},
        ),
        (
            "nomic_bert",
            ["hidden_size", "intermediate_size", "num_hidden_layers", "rope_parameters"],
            {"n_embd": 72, "n_inner": 170, "n_layer": 2, "rotary_emb_base": 1000},
        ),
    ],
)
def test_a_config_as_its_publisher_writes_it(kind, dropped, published, tmp_path):
    [want], file = arrays(LLM(save_encoder(tmp_path, kind)), [TOKENS]), tmp_path / "config.json"
    kept = {name: one for name, one in json.loads(file.read_text()).items() if name not in dropped}
    file.write_text(json.dumps(kept | published))
    assert np.array_equal(arrays(LLM(tmp_path), [TOKENS])[0], want)


def test_nomics_mixture_is_refused(tmp_path):
    with pytest.raises(SetupError, match="moe_every_n_layers"):
        LLM(save_encoder(tmp_path, "nomic_bert", moe_every_n_layers=2))


def with_a_pickled_dense(folder):
    """As LaBSE has, but after two modes of pooling."""
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}
    save_recipe(save_encoder(folder), pooling, ("Transformer", "Pooling", "Dense"))
    save_dense(folder / "2_Dense", 144, 50, "Tanh", bias=True)
    file = folder / "2_Dense/model.safetensors"
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()
    return folder


@pytest.mark.parametrize("save", [save_embedding_gemma, with_a_pickled_dense])
def test_dense_modules_are_those_of_sentence_transformers(save, tmp_path):
    library, llm = pytest.importorskip("sentence_transformers"), LLM(save(tmp_path))
    theirs = library.SentenceTransformer(str(tmp_path), model_kwargs={"dtype": torch.float32})
    exact = theirs.encode(TEXTS)
    assert error(np.array(arrays(llm, TEXTS, truncate_prompt_tokens=-1)), exact) < exact.std() / 25
    with pytest.raises(RequestError, match="from 1 to 50"):
        arrays(llm, ["a"], dimensions=51)


@pytest.mark.parametrize("save", [save_embedding_gemma, with_a_pickled_dense])
def test_dense_folders_are_downloaded(save, online, tmp_path):
    want = arrays(LLM(folder := save(tmp_path / "model")), ["mill"])
    with online(folder):
        LLM("some/model")
    assert np.array_equal(arrays(LLM("some/model"), ["mill"]), want)  # With no hub.
    for file in list((tmp_path / "cache").glob("*/snapshots/*/2_Dense/*")):
        file.unlink()
    with pytest.raises(SetupError, match=r"2_Dense/config\.json"):
        LLM("some/model")
    with online(folder):
        assert np.array_equal(arrays(LLM("some/model"), ["mill"]), want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation_function": "my.Own"}, r"activation_function my\.Own"),
        ({"use_residual": True}, "use_residual"),
        ({"module_input_name": "token_embeddings"}, "module_input_name"),
        ({"out_features": 91}, r"linear\.weight has the shape"),
    ],
)
def test_a_dense_module_that_cannot_be_honoured(change, message, tmp_path):
    edit_json(save_embedding_gemma(tmp_path) / "2_Dense/config.json", **change)
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)


def test_a_module_lies_inside_the_models_folder(tmp_path):
    file = save_embedding_gemma(tmp_path / "model") / "modules.json"
    (tmp_path / "model/2_Dense").rename(tmp_path / "2_Dense")
    file.write_text(file.read_text().replace('"2_Dense"', '"../2_Dense"'))
    with pytest.raises(SetupError, match="the path of a Dense module"):
        LLM(tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"]
)
def test_real_weights(model):
    texts = [*passages(24), *TEXTS, " ".join(passages(10))]
    theirs = pytest.importorskip("sentence_transformers").SentenceTransformer(model)
    exact = theirs.encode(texts, batch_size=1, normalize_embeddings=True)

    def cosines(**options):
        results = LLM(model, **options).embed(texts, truncate_prompt_tokens=-1, **QUIET)
        return ([one.outputs.embedding for one in results] * exact).sum(1)

    assert cosines().min() >= 0.9995
    # On a few inputs any rounding moves ModernBERT far, as does that of transformers to bf16.
    assert (rounded := cosines(quantization="int8")).min() >= 0.98 and np.median(rounded) >= 0.9995
