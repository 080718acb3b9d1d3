"""The way back after fine-tuning: LoRA in `to_torch`, and Hugging Face folders and adapters."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from converting import error, nnx_model, normal, randomised, torch_model, torch_output
from flax import nnx
from helpers import contents, python
from torch import nn as tnn

import jaxckpt

IDS, X = np.array([[3, 1, 4, 1, 5, 9]]), normal(3, 6)
RNGS = nnx.Rngs(0)


def lora(inputs, outputs, rank=2):
    return nnx.LoRALinear(inputs, outputs, lora_rank=rank, rngs=RNGS)


def train_lora(model):
    state = nnx.state(model, nnx.LoRAParam)
    leaves, tree = jax.tree.flatten(state)
    trained = [jnp.asarray(0.3 * normal(*a.shape, seed=n), a.dtype) for n, a in enumerate(leaves)]
    nnx.update(model, jax.tree.unflatten(tree, trained))
    return model


class Block(nnx.Module):
    """GPT-2's block with one head. The query, the key and the value are separate layers."""

    def __init__(self, rngs):
        self.ln_1, self.ln_2 = (nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.query, self.value = (nnx.LoRALinear(8, 8, lora_rank=r, rngs=rngs) for r in (2, 3))
        self.key, self.out = (nnx.Linear(8, 8, rngs=rngs) for _ in range(2))
        self.up = nnx.LoRALinear(8, 32, lora_rank=2, rngs=rngs)
        self.down = nnx.Linear(32, 8, rngs=rngs)

    def __call__(self, x):
        heads = (layer(self.ln_1(x))[:, :, None] for layer in (self.query, self.key, self.value))
        x += self.out(jax.nn.dot_product_attention(*heads, is_causal=True)[:, :, 0])
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class Gpt(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.wte, self.wpe = nnx.Embed(16, 8, rngs=rngs), nnx.Embed(6, 8, rngs=rngs)
        self.h = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.ln_f = nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids):
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))
        x = nnx.scan(lambda x, h: h(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.h)
        return self.wte.attend(self.ln_f(x))


def into_gpt(source):
    names = {"attn.c_proj": "out", "attn.c_attn": "qkv", "mlp.c_fc": "up", "mlp.c_proj": "down"}
    layouts = {"c_attn": "split:query,key,value"}
    return jaxckpt.from_torch(source, Gpt(), rename=[*names.items()], layouts=layouts, skip="lora")


def logits(module):
    return module.eval()(torch.tensor(IDS)).logits.detach().numpy()


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def gpt(transformers, tmp_path_factory):
    """A conversion from a folder, that folder, and the fine-tuned model with its logits."""
    sizes = {"vocab_size": 16, "n_positions": 6, "n_embd": 8, "n_layer": 2, "n_head": 1}
    module = randomised(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)))
    module.save_pretrained(base := tmp_path_factory.mktemp("base"))
    (base / "vocab.json").write_text('{"a": 0}')
    (base / "training_args.bin").write_text("")
    conversion = into_gpt(base)
    tuned = train_lora(nnx.clone(conversion.weights))
    expected = np.asarray(tuned(IDS))
    assert error(logits(module), expected) > 0.05
    return conversion, base, tuned, expected


def test_transformers_loads_each_export_that_replaces_the_last(gpt, transformers, run):
    conversion, base, tuned, expected = gpt
    for shard_bytes, shards in [(3000, 3), (5000, 2), (5e9, 1), (3000, 3)]:
        conversion.save_pretrained(run, tuned, max_shard_bytes=shard_bytes)
        module, info = transformers.GPT2LMHeadModel.from_pretrained(run, output_loading_info=True)
        assert not any(info.values())
        assert error(logits(module), expected) < 1e-5
        others = {file.name for file in run.iterdir() if not file.name.startswith("model")}
        assert others == {"config.json", "generation_config.json", "vocab.json"}
        assert len([*run.glob("model*")]) == shards + (shards > 1)
    assert (run / "config.json").read_text() == (base / "config.json").read_text()


def test_peft_gives_the_logits_from_the_adapter(gpt, transformers, run):
    conversion, _, tuned, expected = gpt
    conversion.save_pretrained(run, tuned, lora="adapter")
    config = json.loads((run / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["fan_in_fan_out"]) == (5, 5, True)
    assert all("lora_" in name for name in jaxckpt.load(run))
    module = transformers.GPT2LMHeadModel.from_pretrained(config["base_model_name_or_path"])
    module = pytest.importorskip("peft").PeftModel.from_pretrained(module, run)
    assert error(logits(module), expected) < 1e-5


def test_an_adapter_is_refused_once_a_base_weight_has_changed(gpt, run):
    conversion, base, tuned, _ = gpt
    changed, stored = nnx.clone(tuned), jaxckpt.Conversion.from_json(conversion.to_json())
    changed.ln_f.bias[...] += 1e-3
    for each, source in ((conversion, None), (stored, base)):
        with pytest.raises(jaxckpt.ConversionError, match=r"1 base weight changed.*ln_f/bias"):
            each.save_pretrained(run, changed, lora="adapter", source=source)
    assert not run.exists()
    with pytest.warns(UserWarning, match="only if the base weights have not changed"):
        stored.save_pretrained(run, changed, lora="adapter")


def test_the_command_exports_a_run_without_torch(gpt, transformers, tmp_path, cli):
    conversion, base, tuned, expected = gpt
    conversion.save(mapping := tmp_path / "mapping.json")
    jaxckpt.Checkpoint(run := tmp_path / "run").save(jaxckpt.State(tuned, step=3))
    flags = [f"--mapping={mapping}", f"--source={base}"]
    code = "import sys; from jaxckpt._cli import main; sys.exit(main(sys.argv[1:]))"
    python(code, "export", run, tmp_path / "merged", *flags, without=["torch"])
    module = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged")
    assert error(logits(module), expected) < 1e-5
    cli("export", run, tmp_path / "command", *flags, "--lora=adapter", "--step=3")
    conversion.save_pretrained(tmp_path / "call", tuned, lora="adapter")
    files = [(tmp_path / name / "adapter_model.safetensors") for name in ("command", "call")]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert "needs --mapping" in cli("export", run, tmp_path / "x", "--lora=merge", status=2)


def test_other_weights_in_the_folder_are_never_replaced(gpt, run):
    conversion, base, tuned, _ = gpt
    conversion.save_pretrained(run, tuned)
    before = contents(base), contents(run)
    with pytest.raises(jaxckpt.CheckpointError, match=r"did not write: model\.safetensors"):
        conversion.save_pretrained(base, tuned)
    with pytest.raises(jaxckpt.CheckpointError, match="cannot share a folder"):
        conversion.save_pretrained(run, tuned, lora="adapter")
    assert (contents(base), contents(run)) == before


def test_a_module_gives_its_config_and_one_of_its_tied_names(gpt, transformers, run):
    module = transformers.GPT2LMHeadModel.from_pretrained(gpt[1]).bfloat16()
    conversion = into_gpt(module)
    for weights, dtype in ((None, "bfloat16"), (gpt[2], "float32")):
        conversion.save_pretrained(run, weights)
        config, stored = json.loads((run / "config.json").read_text()), jaxckpt.load(run)
        assert (config["architectures"], config["dtype"]) == (["GPT2LMHeadModel"], dtype)
        assert stored.keys() == module.state_dict().keys() - {"lm_head.weight"}
        assert {array.dtype.name for array in stored.values()} == {dtype}


def small_torch():
    def forward(self, x):
        return self.head(self.first(x).tanh() * self.second(x))

    layers = {"first": tnn.Linear(6, 4), "second": tnn.Linear(6, 4), "head": tnn.Linear(4, 5)}
    return torch_model(forward, **layers)


def small_nnx(fused):
    def forward(self, x):
        first, second = jnp.split(self.fused(x), 2, -1)
        return self.head(jnp.tanh(first) * second)

    return nnx_model(forward, fused=fused, head=nnx.Linear(4, 5, rngs=RNGS))


def converted(source, fused, **options):
    layouts = {"fused": "join:first,second"}
    return jaxckpt.from_torch(source, small_nnx(fused), layouts=layouts, **options)


@pytest.mark.parametrize("added", ["skipped", "left over", "replaced later", "wrapped later"])
def test_lora_goes_back_however_it_came_into_the_model(added, run):
    module = small_torch()
    if added.endswith("later"):
        conversion = converted(module, nnx.Linear(6, 8, rngs=RNGS))
        model, layer = nnx.clone(conversion.weights), lora(6, 8)
        layer.kernel, layer.bias = model.fused.kernel, model.fused.bias
        wrapped = nnx.LoRA(6, 2, 8, base_module=model.fused, rngs=RNGS)
        model.fused = layer if added == "replaced later" else wrapped
    else:
        options = {"skip": "lora"} if added == "skipped" else {"strict": False}
        conversion = converted(module, lora(6, 8), **options)
        model = conversion.weights
    expected = np.asarray(train_lora(model)(X))
    assert error(torch_output(module, X), expected) > 0.05
    for weights in (model, nnx.state(model)):
        (merged := small_torch()).load_state_dict(conversion.to_torch(weights))
        assert error(torch_output(merged, X), expected) < 1e-5
    conversion.save_pretrained(run, model, lora="adapter")
    adapted = pytest.importorskip("peft").PeftModel.from_pretrained(module, run)
    assert error(torch_output(adapted, X), expected) < 1e-5


def test_a_donated_base_is_compared_with_the_source(run):
    module = small_torch()
    conversion = converted(module, lora(6, 8), skip="lora")
    model = conversion.weights
    original, model.head.bias = model.head.bias[...], nnx.Param(jnp.zeros(5))
    original.delete()
    with pytest.raises(jaxckpt.ConversionError, match="head/bias"):
        conversion.save_pretrained(run, lora="adapter")


def test_lora_of_a_class_that_computes_otherwise_is_not_merged(run):
    class Scaled(nnx.LoRALinear):
        def __call__(self, x):
            return super().__call__(x) + 7 * self.lora(x)

    conversion = converted(small_torch(), Scaled(6, 8, lora_rank=2, rngs=RNGS), skip="lora")
    with pytest.warns(UserWarning, match="left out: fused/lora/lora_a"):
        conversion.to_torch(nnx.state(train_lora(conversion.weights)))
    with pytest.raises(jaxckpt.ConversionError, match="lora_a  is not in a plain"):
        conversion.save_pretrained(run)


def test_a_skipped_layer_is_refused_on_both_sides(run):
    conversion = converted(small_torch(), nnx.Linear(6, 8, rngs=RNGS), skip="head")
    with pytest.raises(jaxckpt.ConversionError, match=r"(?s)head.weight .*no leaf.*head/kernel"):
        conversion.save_pretrained(run)
    assert not run.exists() and "head.weight" not in conversion.to_torch()


def test_a_folder_with_no_config_gives_a_warning(run):
    with pytest.warns(UserWarning, match="has no config.json"):
        converted(small_torch(), nnx.Linear(6, 8, rngs=RNGS)).save_pretrained(run)
    stored = safetensors.torch.load_file(run / "model.safetensors")
    torch.testing.assert_close(stored, dict(small_torch().state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_save_takes_torch_tensors(name, tmp_path):
    state = small_torch().bfloat16().state_dict(keep_vars=True)
    jaxckpt.save(tmp_path / name, {"model": state, "rest": [torch.arange(6).reshape(2, 3).T]})
    found = jaxckpt.load(tmp_path / name)
    assert found["rest"][0].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert found["model"]["head.bias"].tolist() == state["head.bias"].tolist()


def test_a_safetensors_export_names_the_format_that_transformers_wants(tmp_path):
    jaxckpt.save(tmp_path / "x.safetensors", {"w": np.ones(2)})
    with safetensors.safe_open(tmp_path / "x.safetensors", "np") as file:
        assert file.metadata()["format"] == "pt"


def test_nostrict_applies_to_a_stored_mapping(tmp_path, cli):
    module = small_torch()
    converted(module, nnx.Linear(6, 8, rngs=RNGS)).save(tmp_path / "mapping.json")
    torch.save(module.state_dict() | {"extra.weight": torch.ones(2)}, tmp_path / "later.pt")
    command = "convert", tmp_path / "later.pt", tmp_path / "run"
    cli(*command, f"--mapping={tmp_path / 'mapping.json'}", status=1)
    cli(*command, f"--mapping={tmp_path / 'mapping.json'}", "--nostrict")
    bias = jaxckpt.load(tmp_path / "run")["params"]["head"]["bias"]
    assert bias.tolist() == module.head.bias.tolist()


def test_a_bfloat16_scale_is_not_rounded_when_its_one_is_added_back():
    source = {"norm.weight": torch.ones(2, dtype=torch.bfloat16)}
    like = {"norm": {"scale": jnp.zeros(2, jnp.bfloat16)}}
    conversion = jaxckpt.from_torch(source, like, layouts={"norm": "1+scale"})
    back = conversion.to_torch({"norm": {"scale": jnp.full(2, 2**-10, jnp.bfloat16)}})
    assert back["norm.weight"].tolist() == [1 + 2**-10] * 2


def test_the_command_checks_against_expected_outputs(tmp_path, cli):
    torch.save((module := randomised(tnn.Linear(6, 2))).state_dict(), tmp_path / "last.pt")
    (tmp_path / "net.py").write_text("import flax.linen as nn\nnet = nn.Dense(2)")
    np.save(tmp_path / "x.npy", X)
    flags = f"--model={tmp_path / 'net.py'}:net", f"--sample={tmp_path / 'x.npy'}"
    for factor, status, message in ((2, 1, "differ"), (1, 0, "relative error")):
        np.save(outputs := tmp_path / "y.npy", factor * torch_output(module, X))
        paths = tmp_path / "last.pt", tmp_path / "run"
        assert message in cli("convert", *paths, *flags, f"--expected={outputs}", status=status)


def test_a_lora_that_two_layers_share_is_merged_into_both():
    def forward(self, x):
        return self.head(jnp.tanh(self.first(x)) * self.second(x))

    head = nnx.Linear(4, 5, rngs=RNGS)
    target = nnx_model(forward, first=lora(6, 4), second=lora(6, 4), head=head)
    target.second.lora = target.first.lora
    conversion = jaxckpt.from_torch(module := small_torch(), target, skip="lora")
    expected = np.asarray(train_lora(conversion.weights)(X))
    module.load_state_dict(conversion.to_torch())
    assert error(torch_output(module, X), expected) < 1e-5


def test_lora_outside_nnx_is_not_merged_at_a_guessed_scale():
    factors = {"lora_a": jnp.ones((3, 1)), "lora_b": jnp.ones((1, 2))}
    like = {"params": {"fc": {"kernel": jnp.zeros((3, 2)), "lora": factors}}}
    conversion = jaxckpt.from_torch({"fc.weight": torch.ones(2, 3)}, like, skip="lora")
    with pytest.warns(UserWarning, match="LoRA weights are left out"):
        assert (conversion.to_torch()["fc.weight"] == 1).all()


def test_a_source_that_is_gone_or_has_an_odd_config_stops_nothing(transformers, tmp_path):
    module, like = tnn.Linear(3, 2, bias=False).bfloat16(), {"kernel": jnp.zeros((3, 2))}
    module.config = transformers.PretrainedConfig()
    module.config.activation = tnn.SiLU()
    torch.save(module.state_dict(), file := tmp_path / "last.pt")
    conversions = [jaxckpt.from_torch(source, like) for source in (module, file)]
    file.unlink()
    for conversion in conversions:
        with pytest.warns(UserWarning, match="has no config.json"):
            conversion.save_pretrained(tmp_path / "out")
    (config := tmp_path / "out" / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    conversions[1].save_pretrained(tmp_path / "out", {"kernel": jnp.full((3, 2), 1.001)})
    assert json.loads(config.read_text()) == {"torch_dtype": "float32"}
