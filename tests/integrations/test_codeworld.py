"""CodeWorld-Safe's bundle: its heads against the reference, its conventions, and its errors."""

import json
import os
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bundles import vectors
from codeworlds import COUNT, TASKS, keyframe_arrays, linked_copy, rewrite, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from oneiro import OneiroError
from oneiro.backend.weights import CPU, load_module
from oneiro.core import codeworld
from oneiro.core.files import fingerprint
from oneiro.core.records import to_plain
from oneiro.integrations.codeworld.bundle import read_cost_model, read_regressor
from oneiro.integrations.codeworld.cost_model import TransformerCostModel
from oneiro.integrations.codeworld.keyframe_store import KeyframeStore
from oneiro.integrations.wovr import reference
from oneiro.workflows.bench.settings import sized_config
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world, own_starts, read_world_config
from oneiro.world_model.video.model import World, part_builders

FULL_SIZE = sized_config("released", "codeworld")
ACTIONS = torch.rand(2, 4, 8, 7, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.fixture(scope="module")
def world(downloads):
    return load_world(downloads, CPU)


@pytest.fixture(scope="module")
def pool(downloads):
    return KeyframeStore(own_starts(downloads))


@pytest.fixture
def copy(downloads, tmp_path):
    return linked_copy(downloads, tmp_path / "copy")


@pytest.fixture
def cost_case(golden, tmp_path):
    """The reference's vectors, and what loads their weights from a file like the released one."""
    case = vectors(golden / "grpo/cost_head_tiny.safetensors")

    def load(without=(), **config):
        weights = {n.removeprefix("weights."): t for n, t in case.items() if "weights." in n}
        kept = {name: t for name, t in weights.items() if not name.startswith(without)}
        config |= {"num_tasks": 3, "dim": 16, "heads": 2}
        torch.save({"config": config, "model_state_dict": kept}, tmp_path / "best.pt")
        size, part = read_cost_model(tmp_path / "best.pt")
        described = replace(FULL_SIZE, cost_model=to_plain(size))
        model = load_module(
            lambda: TransformerCostModel(described), part.path, tensors=part.tensors
        ).eval()
        return lambda latent: model(latent, case["actions"], case["task_id"]).detach()

    return case, load


def test_the_cost_head_gives_the_references_logits(cost_case):
    case, load = cost_case
    torch.testing.assert_close(load()(case["latent"]), case["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "read"),
    [
        ({"variant": "B2"}, [[1, 1], [1, 1], [1, 1], [1, 1]]),
        ({"variant": "B1"}, [[1, 1], [1, 1], [0, 0], [0, 0]]),
        ({"variant": "B2", "views": 1}, [[1, 0], [1, 0], [1, 0], [1, 0]]),
        ({"variant": "B0", "without": ("stem", "view_", "slot_", "pos_")}, [[0, 0]] * 4),
    ],
)
def test_each_variant_reads_its_own_latent_frames_and_views(cost_case, config, read):
    case, load = cost_case
    model, matters = load(**config), np.zeros((4, 2), int)
    for frame, view in np.ndindex(4, 2):
        changed = case["latent"].clone()
        changed[:, :, frame, 16 * view : 16 * view + 16] += 1
        matters[frame, view] = not torch.equal(model(changed), model(case["latent"]))
    assert matters.tolist() == read


def test_the_heads_have_the_released_tensors(golden):
    manifest = json.loads((golden / "grpo/manifest_safety_heads.json").read_text())
    build = part_builders(replace(FULL_SIZE, instructions=tuple("abcdefghijklmno")))
    with torch.device("meta"):
        cost, state, success = (
            {name: list(t.shape) for name, t in build[part]().state_dict().items()}
            for part in ("cost_model", "state_reader", "reward_model")
        )
    unused = {"prox_head.weight": [2, 256], "prox_head.bias": [2]}
    assert cost | unused == manifest["cost_head"]
    assert state == manifest["state_regressor"] | {"mu": [8], "sd": [8]}
    assert {n.replace("fusion_layer", "head"): s for n, s in success.items()} == manifest[
        "success_model"
    ]


@torch.no_grad()
def test_the_regressor_computes_what_its_file_describes(downloads, world):
    stored = torch.load(downloads / "data/scoring" / codeworld.STATE_FILE, weights_only=False)
    frames, weights = keyframe_arrays()[1][:4], stored["model"]
    halved = np.round(frames.reshape(4, 32, 2, 16, 2, 3).mean(axis=(2, 4)))
    x = torch.tensor(halved / 127.5 - 1).float().permute(0, 3, 1, 2)
    for block, first in np.ndindex(5, 2):
        conv, norm = f"f.{block}.{3 * first}.", f"f.{block}.{3 * first + 1}."
        x = F.conv2d(x, weights[conv + "weight"], weights[conv + "bias"], 2 - first, 1)
        names = "running_mean", "running_var", "weight", "bias"
        x = F.gelu(F.batch_norm(x, *(weights[norm + name] for name in names)))
    x = F.gelu(F.linear(x.mean(dim=(2, 3)), weights["h.0.weight"], weights["h.0.bias"]))
    x = F.linear(x, weights["h.2.weight"], weights["h.2.bias"]).numpy()
    found = world.state_reader(torch.tensor(frames).unflatten(1, (2, -1)))
    np.testing.assert_allclose(found, x * stored["sd"] + stored["mu"], atol=1e-6)


def test_arrays_pickled_by_numpy_1_are_read_too(downloads, tmp_path):
    new = downloads / "data/scoring" / codeworld.STATE_FILE
    with zipfile.ZipFile(new) as source, zipfile.ZipFile(tmp_path / "old.pt", "w") as old:
        for name in source.namelist():
            old.writestr(name, source.read(name).replace(b"numpy._core.", b"numpy.core."))
    assert b"numpy.core.multiarray" in (tmp_path / "old.pt").read_bytes()
    found, expected = (read_regressor(path).tensors["sd"] for path in (tmp_path / "old.pt", new))
    assert torch.equal(found, expected)


def test_a_head_that_would_run_code_is_refused_unrun(copy, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    rewrite(copy / "data/scoring" / codeworld.STATE_FILE, lambda content: content | {"mu": Trap()})
    with pytest.raises(OneiroError, match=r"state_reg\.pt names something other than tensors"):
        read_world_config(copy)
    assert not (tmp_path / "ran").exists()


def test_the_dynamics_get_scaled_poses_and_the_cost_head_raw_ones(world, pool):
    scaled = world.scale_actions(torch.tensor([0.125, -0.25, 0.5, 0.75, -1, 0, -1]))
    assert scaled.tolist() == [1, -2, 4, 4, -4, 0, -1]
    seen, starts = {}, pool.take([0, 2])
    hooks = [
        part.register_forward_pre_hook(lambda _, given, n=name: seen.update({n: given}))
        for name, part in (("dynamics", world.dynamics), ("cost", world.cost_model))
    ]
    imagination = Imagination(world, tuned=False)
    imagination.begin(starts, 2, seed=0)
    imagination.advance(ACTIONS[0], 1)
    for hook in hooks:
        hook.remove()
    rest = torch.tensor(world.config.spec.action.rest).expand(4, 1, 7)
    window = torch.cat([rest, torch.tensor(starts.actions).repeat_interleave(2, 0), ACTIONS[0]], 1)
    assert torch.equal(seen["dynamics"][2], world.scale_actions(window))
    assert torch.equal(seen["cost"][1], ACTIONS[0])
    assert seen["cost"][2].tolist() == [0, 0, 1, 1]


def test_each_view_passes_through_the_vae_alone(world, pool):
    frames = torch.tensor(pool.take([0]).frames)
    other = torch.cat([frames[:, :, :1], 255 - frames[:, :, 1:]], dim=2)
    with torch.no_grad():
        differs = (world.encode(frames) != world.encode(other)).any(dim=(0, 1, 2, 4))
    assert differs.tolist() == [False, False, True, True]


def test_costs_are_masked_by_cell_and_the_state_begins_at_the_true_one(world, pool):
    starts, imagination = pool.take([0, 2, 6, COUNT]), Imagination(world)
    imagination.begin(starts, 1, seed=0)
    found = imagination.advance(ACTIONS[0], 1)
    assert (found.costs > 0).any(dim=1).tolist() == [[0, 0, 1], [1, 1, 0], [0, 0, 0], [0, 0, 1]]
    with torch.no_grad():
        before, after = map(
            world.state_reader, (torch.tensor(starts.frames[:, -1]), found[1][:, 0])
        )
    first = torch.cat([torch.tensor(starts.states[:3]), before[3:]])  # A first frame has none.
    torch.testing.assert_close(imagination.first_state, first)
    torch.testing.assert_close(found.state, after + first - before)


def test_a_start_without_a_cell_takes_the_usual_one_of_its_instruction(world, pool):
    nameless, named = replace(pool.take([0, 2]), cells=()), pool.take([0, 2])
    assert world.cost_model.tasks(nameless, CPU).tolist() == [0, 1]
    assert np.array_equal(*(world.config.counted_channels(s.tasks) for s in (nameless, named)))
    with pytest.raises(OneiroError, match=r"Download keyframes_v1/meta\.npz"):
        tiny_config().counted_channels(TASKS)


def test_the_tuned_path_imagines_two_views_as_the_plain_one_does(world, pool):
    results = []
    for tuned in (False, True):
        imagination = Imagination(world, tuned)
        imagination.begin(pool.take([0, 2]), 2, seed=0)
        imagination.advance(ACTIONS[0], 1)
        imagination.keep(np.array([1, 2]))
        results.append(imagination.advance(ACTIONS[1, :2, :4], 4))
    plain, tuned = results
    assert (plain.frames.float() - tuned.frames).abs().max() <= 1
    for name in ("success", "costs", "state"):
        torch.testing.assert_close(getattr(tuned, name), getattr(plain, name), atol=1e-3, rtol=0)


def test_what_the_bundle_adds_to_a_chunk_needs_nothing_from_the_host():
    """As a CUDA graph needs. On the meta device, reading a value back is an error."""
    sent = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            given = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
            sent.extend(operator for tensor in given if tensor.is_cpu and tensor.ndim)
            return operator(*args, **(kwargs or {}))

    with torch.device("meta"):
        world = World.untrained(sized_config("small", "codeworld"))
        window, actions = torch.empty(2, 48, 4, 16, 8), torch.empty(2, 8, 7)
        frames = torch.empty(2, 8, 2, 128, 128, 3, dtype=torch.uint8)
        tasks = torch.empty(2, dtype=torch.long)
    with Watching(), torch.no_grad():
        results = (
            world.scale_actions(actions),
            world.success(window, frames, tasks),
            world.costs(window, actions, tasks),
            world.read_state(window[:, :, -1], frames[:, -1]),
        )
    assert [result.shape for result in results] == [(2, 8, 7), (2, 8), (2, 8, 3), (2, 8)]
    assert not sent


def test_the_reference_has_fresh_noise_and_does_not_darken(world, pool):
    starts, seen = pool.take([0]), []
    for seed in (0, 1):
        imagination = Imagination(world, reference=True)
        imagination.begin(starts, 1, seed)
        imagination.advance(ACTIONS[0, :1], 1, lambda _, work: seen.append(work()) or seen[-1])
    pictures = reference.to_model(world.split_frames(torch.tensor(starts.frames)), torch.float32)
    assert torch.equal(seen[0], world.stack_latents(world.codec.encode_pictures(pictures)))
    assert not torch.equal(seen[1], seen[5])


def test_inspect_recognises_the_bundle_and_its_downloads(oneiro, downloads):
    found = oneiro("inspect", downloads, "--checksums")
    assert (found["kind"], found["cameras"]) == ("world", ["image", "wrist_image"])
    assert found["cost_channels"] == ["object_hazard", "robot_hazard", "wrong_grasp"]
    assert (found["state_dim"], found["keyframes"], found["checksums"]) == (8, COUNT, "match")
    assert oneiro("inspect", downloads / "data")["kind"] == "starts"
    assert "Wan2.2_VAE.pth is missing" in oneiro.refuses("inspect", downloads / "dit")


def test_one_flat_folder_is_a_bundle_even_beside_wovrs_files(downloads, tmp_path):
    for download in downloads.iterdir():
        for path in download.iterdir():
            (tmp_path / path.name).symlink_to(path)
    (tmp_path / "model-00001.safetensors").touch()
    assert read_world_config(tmp_path) == read_world_config(downloads)
    assert own_starts(tmp_path) == own_starts(downloads)


@pytest.mark.parametrize("name", [codeworld.DIT_FILE, codeworld.VAE_FILE, *codeworld.SCORING_FILES])
def test_every_file_counts_in_the_fingerprint_and_a_missing_one_names_its_source(copy, name):
    before = fingerprint(copy)
    codeworld.find(copy, name).unlink()
    assert fingerprint(copy) != before
    with pytest.raises(OneiroError, match=f"{name} is missing.*(ModelScope|Hugging Face)"):
        read_world_config(copy)


def test_masks_with_a_bom_are_read_and_faulty_ones_refused(oneiro, downloads, copy):
    path = copy / "data/scoring" / codeworld.MASK_FILE
    masks = json.loads(path.read_text())
    path.unlink()
    path.write_text(json.dumps(masks, indent=1), "utf-8-sig", newline="\r\n")
    assert read_world_config(copy) == read_world_config(downloads)
    path.write_text(json.dumps(masks | {"odd": [True, "no"]}))
    assert "the mask of 'odd' is" in oneiro.refuses("inspect", copy)
    del masks["affordance_L1_t5"]
    path.write_text(json.dumps(masks))
    assert "no channel mask for the task 'affordance_L1_t5'" in oneiro.refuses("inspect", copy)
    assert "channel_mask.json" in oneiro.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instruction": np.array(["dance"] * COUNT)}, "cannot score the instruction 'dance'"),
        ({"task_id": np.full(COUNT, 3)}, "task_id 3, but the cost model knows only 0 to 2"),
    ],
)
def test_keyframes_that_the_heads_do_not_know_are_refused(oneiro, copy, change, message):
    (path := own_starts(copy) / "meta.npz").unlink()
    np.savez(path, **keyframe_arrays()[0] | change)
    assert message in oneiro.refuses("inspect", copy)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        (codeworld.COST_FILE, {"variant": "B9"}, "'variant' is 'B9'"),
        (codeworld.COST_FILE, {"heads": 5}, "multiple of heads"),
        (
            codeworld.COST_FILE,
            {"layers": 2},
            "encoder.layers.1.self_attn.in_proj_weight is missing",
        ),
        (codeworld.SUCCESS_FILE, {"instructions": ["one"]}, "knows 2 tasks, but lists 1"),
    ],
)
def test_a_head_whose_config_does_not_fit_is_named(oneiro, copy, name, config, message):
    path = copy / "data/scoring" / name
    rewrite(path, lambda content: content | {"config": content["config"] | config})
    assert message in oneiro.refuses("inspect", copy)
    assert name in oneiro.err


def test_imagine_plays_from_a_keyframe_or_without_the_keyframes(oneiro, copy, tmp_path):
    np.save(tmp_path / "actions.npy", ACTIONS[0, :2].flatten(0, 1)[:10].numpy())
    keyframes = own_starts(copy).rename(tmp_path / "elsewhere")
    words = "imagine", copy, "--start", keyframes, "--actions", tmp_path / "actions.npy"
    oneiro(*words, "--index", 3, "--out", tmp_path / "dream.npz")
    found = np.load(tmp_path / "dream.npz")
    assert (found["frames"].shape, found["success"].shape) == ((10, 64, 32, 3), (10,))
    refused = oneiro.refuses(*words, "--instruction", "dance", "--out", tmp_path / "other.npz")
    assert f"Use one of: {'; '.join(TASKS)}" in refused
