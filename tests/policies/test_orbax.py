"""openpi's JAX checkpoints: written and restored by Orbax, and compared by what they compute."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from orbax_trees import (
    ATTENTION,
    BLOCK,
    FULL,
    IMG,
    LLM,
    PLAIN,
    TINY,
    lora_pair,
    random_tree,
    restore_tree,
    save_tree,
    tree_shapes,
)
from places import SUPPORT
from torch.nn import functional as F

from oneiro.core.errors import OneiroError
from oneiro.policies.orbax import files as orbax_files
from oneiro.policies.orbax.files import find_params, read_shapes, read_tensors, write_tensors
from oneiro.policies.orbax.names import Layout

os.environ["JAX_PLATFORMS"] = "cpu"
pytest.importorskip("orbax.checkpoint", reason="needs orbax-checkpoint to write test checkpoints")

PALIGEMMA = "paligemma_with_expert.paligemma"
SIGLIP = f"{PALIGEMMA}.model.vision_tower.vision_model"
GEMMA = f"{PALIGEMMA}.model.language_model"
EXPERT = "paligemma_with_expert.gemma_expert.model"
QUERY = f"{LLM}/layers/attn/q_einsum/w"
HERE = Path("params")


@pytest.fixture(scope="module")
def arrays():
    return random_tree(TINY)


@pytest.fixture(scope="module")
def params(arrays, tmp_path_factory):
    return save_tree(arrays, tmp_path_factory.mktemp("orbax") / "a 100% run" / "params")


@pytest.fixture(scope="module")
def tensors(params):
    return read_tensors(params)


@pytest.fixture
def copy(params, tmp_path):
    return shutil.copytree(params, tmp_path / "copy")


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape)


def linear(tensors, name, x):
    bias = tensors.get(f"{name}.bias")
    weight, inputs = tensors[f"{name}.weight"].double(), torch.tensor(x).flatten(1)
    return F.linear(inputs, weight, None if bias is None else bias.double()).numpy()


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected.reshape(found.shape), atol=1e-4)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


def assert_streams_agree(arrays, tensors, sizes):
    """The JAX side applies LoRA as two further contractions, and never forms a merged weight."""

    def project(leaf, layer, x, base, down, up):
        path = f"{LLM}/layers/{leaf}"
        result = np.einsum(base, x, arrays[path][layer].astype(float))
        if (pair := lora_pair(path))[0] in arrays:
            a, b = (arrays[half][layer] for half in pair)
            result += np.einsum(up, np.einsum(down, x, a), b)
        return result

    heads, kv_heads, head = sizes.heads
    stacked = "td,sndh->stnh", "td,sndr->stnr", "stnr,snrh->stnh"
    for end, model, (width, mlp, _) in zip(("", "_1"), (GEMMA, EXPERT), sizes.streams, strict=True):
        x, mixed, hidden = noise(7, width), noise(7, heads, head), noise(7, mlp)
        for n in range(sizes.depth):
            if heads == kv_heads:
                q, k, v = project(f"attn/qkv_einsum{end}/w", n, x, *stacked)
            else:
                steps = "td,ndh->tnh", "td,ndr->tnr", "tnr,nrh->tnh"
                q = project(f"attn/q_einsum{end}/w", n, x, *steps)
                k, v = project(f"attn/kv_einsum{end}/w", n, x, *stacked)
            steps = "tnh,nhd->td", "tnh,nhr->tr", "tr,nrd->td"
            o = project(f"attn/attn_vec_einsum{end}/w", n, mixed, *steps)
            steps = "td,sdf->stf", "td,sdr->str", "str,srf->stf"
            gate, up = project(f"mlp{end}/gating_einsum", n, x, *steps)
            down = project(f"mlp{end}/linear", n, hidden, "tf,fd->td", "tf,fr->tr", "tr,rd->td")
            for name, inputs, expected in (
                ("self_attn.q", x, q),
                ("self_attn.k", x, k),
                ("self_attn.v", x, v),
                ("self_attn.o", mixed, o),
                ("mlp.gate", x, gate),
                ("mlp.up", x, up),
                ("mlp.down", hidden, down),
            ):
                assert_near(linear(tensors, f"{model}.layers.{n}.{name}_proj", inputs), expected)


def test_merged_weights_compute_what_lora_does(arrays, tensors):
    assert_streams_agree(arrays, tensors, TINY)
    assert tensors[f"{GEMMA}.layers.0.mlp.up_proj.weight"].dtype == torch.float32
    assert tensors[f"{GEMMA}.norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "sizes",
    [
        PLAIN,
        TINY._replace(heads=(4, 1, 6), depth=1, streams=((24, 40, 16), (8, 14, 0))),
        TINY._replace(heads=(2, 2, 8)),
    ],
)
def test_other_heads_and_lora_on_fewer_streams(sizes):
    arrays = random_tree(sizes)
    layout = Layout(tree_shapes(sizes), HERE)
    tensors = layout.to_tensors(lambda path: torch.tensor(arrays[path].astype(np.float32)))
    assert_streams_agree(arrays, tensors, sizes)


def test_dense_layers_compute_the_same(arrays, tensors):
    def check(path, name, layer=(), axes=1):
        kernel, bias = (arrays[f"{path}/{x}"][layer].astype(float) for x in ("kernel", "bias"))
        x = noise(7, *kernel.shape[:axes])
        assert_near(linear(tensors, name, x), np.tensordot(x, kernel, axes) + bias)

    for n in range(TINY.siglip[0]):
        block = f"{SIGLIP}.encoder.layers.{n}"
        for part in ("query", "key", "value"):
            check(f"{ATTENTION}/{part}", f"{block}.self_attn.{part[0]}_proj", n)
        check(f"{ATTENTION}/out", f"{block}.self_attn.out_proj", n, axes=2)
        check(f"{BLOCK}/MlpBlock_0/Dense_0", f"{block}.mlp.fc1", n)
        check(f"{BLOCK}/MlpBlock_0/Dense_1", f"{block}.mlp.fc2", n)
    for n in range(TINY.depth):
        for norm, name in (("pre_attention", "input"), ("pre_ffw", "post_attention")):
            dense = f"{EXPERT}.layers.{n}.{name}_layernorm.dense"
            check(f"{LLM}/layers/{norm}_norm_1/Dense_0", dense, n)
    check(f"{LLM}/final_norm_1/Dense_0", f"{EXPERT}.norm.dense")
    check(f"{IMG}/head", f"{PALIGEMMA}.model.multi_modal_projector.linear")
    for name in ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out"):
        check(name, name)


def test_patches_are_embedded_the_same(arrays, tensors):
    image = noise(6, 6, 3)
    patches = np.einsum(
        "iyjxc,yxcd->ijd", image.reshape(3, 2, 3, 2, 3), arrays[f"{IMG}/embedding/kernel"]
    )
    expected = patches.reshape(9, -1) + arrays[f"{IMG}/embedding/bias"]
    stem = [tensors[f"{SIGLIP}.embeddings.patch_embedding.{x}"] for x in ("weight", "bias")]
    found = F.conv2d(torch.tensor(image).float().permute(2, 0, 1), *stem, stride=2).flatten(1).T
    assert_near(found.numpy(), expected)


def test_norms_and_tables_keep_their_numbers(arrays, tensors):
    block, layer = f"{SIGLIP}.encoder.layers.1", f"{GEMMA}.layers.2"
    for name, path, place in (
        (f"{SIGLIP}.embeddings.position_embedding.weight", f"{IMG}/pos_embedding", 0),
        (f"{block}.layer_norm1.weight", f"{BLOCK}/LayerNorm_0/scale", 1),
        (f"{block}.layer_norm2.bias", f"{BLOCK}/LayerNorm_1/bias", 1),
        (f"{SIGLIP}.post_layernorm.weight", f"{IMG}/Transformer/encoder_norm/scale", ()),
        (f"{PALIGEMMA}.lm_head.weight", f"{LLM}/embedder/input_embedding", ()),
        (f"{layer}.input_layernorm.weight", f"{LLM}/layers/pre_attention_norm/scale", 2),
        (f"{layer}.post_attention_layernorm.weight", f"{LLM}/layers/pre_ffw_norm/scale", 2),
        (f"{GEMMA}.norm.weight", f"{LLM}/final_norm/scale", ()),
    ):
        assert_same(tensors[name], torch.tensor(arrays[path][place].astype(float)))


def test_full_size_names_and_shapes_are_the_manifests(golden):
    manifest = json.loads((golden / "policies" / "manifest_pi05_openpi.json").read_text())
    del manifest["paligemma_with_expert.gemma_expert.lm_head.weight"]
    shapes = Layout(tree_shapes(FULL), HERE).tensor_shapes()
    assert shapes == {name: tuple(shape) for name, shape in manifest.items()}


def test_shapes_need_no_weights_but_a_lost_chunk_is_refused(arrays, tensors, tmp_path):
    folder = save_tree(arrays, tmp_path / "params", suffix="", use_ocdbt=False)
    assert_same(read_tensors(folder), tensors)
    (folder / "params.time_mlp_in.bias" / "0").unlink()
    assert read_shapes(folder) == {name: tensor.shape for name, tensor in tensors.items()}
    with pytest.raises(OneiroError, match="time_mlp_in/bias cannot be read"):
        read_tensors(folder)


@pytest.mark.slow
def test_a_checkpoint_sharded_over_devices_that_are_not_here(tensors, tmp_path):
    script = """
import sys, jax, numpy, orbax_trees as trees
from jax.sharding import Mesh, NamedSharding, PartitionSpec
mesh = Mesh(numpy.array(jax.devices()), ["fsdp"])
assert mesh.size == 4
def spread(array):
    axes = [None] * (array.ndim - 1) + [None if array.shape[-1] % 4 else "fsdp"]
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))
trees.save_tree(jax.tree.map(spread, trees.random_tree(trees.TINY)), sys.argv[1])
"""
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    command = [sys.executable, "-c", script, tmp_path / "params"]
    subprocess.run(command, env=env, cwd=SUPPORT, check=True)
    assert_same(read_tensors(tmp_path / "params"), tensors)


@pytest.mark.slow
def test_imports_wait_until_they_are_needed_and_jax_never_is(params):
    script = """
import pathlib, sys
from oneiro.policies.orbax import files as orbax_files
params = orbax_files.find_params(pathlib.Path(sys.argv[1]))
assert not {"torch", "tensorstore"} & set(sys.modules)
orbax_files.read_tensors(params)
assert not {"jax", "orbax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, params.parent], check=True)


def test_a_missing_extra_is_named(params, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(OneiroError, match=r"pip install 'oneiro\[orbax\]'"):
        read_shapes(params)


def test_finding_the_params(tmp_path):
    def add(folder):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "_METADATA").touch()
        return tmp_path / folder

    for other in ("run/100/train_state", "run/300.orbax-checkpoint-tmp-0/params", ".cache/params"):
        add(other)
    assert find_params(tmp_path) is find_params(tmp_path / "absent") is None
    first = add("run/100/params")
    assert find_params(tmp_path) == find_params(first.parent) == find_params(first) == first
    add("run/200/params")
    with pytest.raises(OneiroError, match="run/100/params, run/200/params"):
        find_params(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({QUERY: None}, "q_einsum/w is missing"),
        ({lora_pair(QUERY)[1]: None}, "q_einsum/lora_b is missing from its LoRA pair"),
        ({f"{IMG}/head/lora_a": (12, 4)}, "head/lora_a is surplus"),
        ({QUERY: (3, 4, 6, 24)}, r"q_einsum/w is \[3, 4, 6, 24\], not \[3, 4, 24, 6\]\. "),
        ({QUERY: (3, 24, 24)}, "q_einsum/w is .* needs 4 axes"),
        ({lora_pair(QUERY)[1]: (3, 4, 8, 6)}, r"lora_b is \[3, 4, 8, 6\], not \[3, 4, 16, 6\]"),
        ({f"{LLM}/final_norm_1/Dense_0/bias": (16,)}, r"bias is \[16\], not \[24\]"),
        ({"state_proj/kernel": (5, 8), "time_mlp_in/kernel": None}, "π0, not π0.5"),
    ],
)
def test_another_tree_is_refused(edit, message):
    shapes = {path: shape for path, shape in (tree_shapes(TINY) | edit).items() if shape}
    with pytest.raises(OneiroError, match=message):
        Layout(shapes, HERE)


def test_integer_weights_are_refused(arrays, tmp_path):
    folder = save_tree(arrays | {QUERY: arrays[QUERY].astype(np.int8)}, tmp_path / "params")
    with pytest.raises(OneiroError, match="q_einsum/w holds int8"):
        read_tensors(folder)


def test_an_unusual_lora_rank_is_warned_of(tmp_path):
    assert not Layout(tree_shapes(FULL), HERE).unusual_ranks()
    sizes = TINY._replace(streams=((24, 40, 4), (8, 14, 32)))
    folder = save_tree(random_tree(sizes), tmp_path / "params")
    with pytest.warns(UserWarning, match=r"LoRA of rank \[4\]"):
        read_tensors(folder)


@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "d/*", "ocdbt.process_0/d/*"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "damaged|not valid JSON"),
        (Path.unlink, "damaged|is missing"),
    ],
)
def test_a_damaged_folder_is_refused(copy, pattern, damage, message):
    for path in copy.glob(pattern):
        damage(path)
    with pytest.raises(OneiroError, match=message) as refusal:
        read_tensors(copy)
    assert str(copy) in str(refusal.value)


@pytest.mark.parametrize("tree", [None, {}, {"a": 1}, {"a": {"key_metadata": [{"key": "step"}]}}])
def test_a_strange_list_of_arrays_is_refused(copy, tree):
    (copy / "_METADATA").write_text(json.dumps({"tree_metadata": tree}))
    with pytest.raises(OneiroError, match=r"does not list|other than a model's parameters"):
        read_shapes(copy)


def test_writing_touches_only_the_changed_arrays(arrays, params, tensors, tmp_path):
    names = f"{EXPERT}.layers.1.self_attn.o_proj.weight", f"{EXPERT}.norm.dense.weight"
    changed = {name: (tensors[name].float() + 1e-5).requires_grad_() for name in names}
    write_tensors(params, changed, tmp_path / "params")
    assert_same(read_tensors(tmp_path / "params"), tensors | changed)

    restored = restore_tree(tmp_path / "params")
    assert restored.keys() == {f"params/{path}/value" for path in arrays}
    output = f"{LLM}/layers/attn/attn_vec_einsum_1/w"
    for path, before in arrays.items():
        after = restored[f"params/{path}/value"]
        if path in (output, f"{LLM}/final_norm_1/Dense_0/kernel"):
            assert (after.dtype, after.shape) == (np.float32, before.shape)
        else:
            expected = np.zeros_like(before) if path == lora_pair(output)[1] else before
            np.testing.assert_array_equal(after, expected, strict=True)


@pytest.mark.parametrize(("sizes", "zarr3"), [(TINY, False), (PLAIN, True)])
def test_orbax_restores_weights_that_were_all_replaced(tmp_path, monkeypatch, sizes, zarr3):
    monkeypatch.setattr(orbax_files, "CHUNK_ELEMENTS", 500)  # Several chunks, the last one short.
    source = save_tree(random_tree(sizes), tmp_path / "source", suffix="", use_zarr3=zarr3)
    generator = torch.Generator().manual_seed(0)
    changed = {n: torch.randn(s, generator=generator) for n, s in read_shapes(source).items()}
    write_tensors(source, changed, tmp_path / "out")
    restored = {p.removeprefix("params/"): a for p, a in restore_tree(tmp_path / "out").items()}
    assert {path: array.shape for path, array in restored.items()} == tree_shapes(sizes)
    assert_streams_agree(restored, changed, sizes)
    assert_same(read_tensors(tmp_path / "out"), changed)


def test_a_refused_write_leaves_nothing(params, tmp_path):
    for name, message in (("value_head.bias", "no such"), ("time_mlp_in.bias", r"\[8\] there")):
        with pytest.raises(OneiroError, match=message):
            write_tensors(params, {name: torch.zeros(2, 4)}, tmp_path / "out")
    assert not any(tmp_path.iterdir())
    with pytest.raises(OneiroError, match="exists"):
        write_tensors(params, {}, params)
