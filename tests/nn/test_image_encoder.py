"""The frozen image features, and their projection to a latent state."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.nn.colours import HUES, colour_moments
from oneiro.nn.dinov2 import BLOCKS, open_encoder
from oneiro.nn.image_encoder import ENCODER_FILE, load_encoder, subsampled_chroma
from oneiro.nn.projection import SEGMENTS, Components, segments_of


def pictures(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (*shape, 3), generator=generator, dtype=torch.uint8)


@pytest.mark.slow
def test_the_tokens_are_those_of_transformers(dinov2):
    transformers = pytest.importorskip("transformers", reason="needs transformers to compare with")
    theirs = transformers.Dinov2Model.from_pretrained(dinov2).eval()
    ours = open_encoder(dinov2).load(CPU).float()
    images = pictures(2, 14, 14).repeat_interleave(16, dim=1).repeat_interleave(16, dim=2)
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    with torch.no_grad():
        pixels = ((images / 255 - mean) / std).permute(0, 3, 1, 2)
        hidden = theirs(pixels, output_hidden_states=True).hidden_states[BLOCKS][:, 1:]
    expected = torch.nn.functional.layer_norm(hidden, hidden.shape[-1:])
    # Ours are stored in bf16. A wrong block or position table is off by 0.3 or more.
    assert (ours.tokens(images) - expected).norm() / expected.norm() < 0.03


def test_a_robots_encoder_reads_a_live_picture_as_it_reads_its_video(tiny_encoder):
    live = torch.full((1, 32, 32, 3), 200, dtype=torch.uint8)
    live[:, 9:12, 9:12], live[:, 21:24, 5:8] = torch.tensor([[220, 40, 40], [40, 90, 220]]).byte()
    video = av.VideoFrame.from_ndarray(live[0].numpy(), format="rgb24").reformat(format="yuv420p")
    recorded, files = (
        torch.from_numpy(video.to_ndarray(format="rgb24"))[None],
        open_encoder(tiny_encoder),
    )
    plain, filmed = (
        (encoder(live).float() - encoder(recorded).float()).norm()
        for encoder in (files.load(CPU), files.for_robot(32).load(CPU))
    )
    assert filmed < plain / 2


@pytest.mark.parametrize("shape", [(4, 6), (5, 7), (1, 1)])
def test_subsampling_chroma_again_changes_nothing(shape):
    once = subsampled_chroma(pictures(2, *shape) // 4 + 96)
    assert once.shape == (2, *shape, 3)
    assert (subsampled_chroma(once).int() - once).abs().max() <= 1


def test_a_saved_encoder_gives_the_same_features_for_any_shape_of_picture(tiny_encoder, tmp_path):
    files = open_encoder(tiny_encoder)
    files.load(CPU).save(tmp_path)
    again = load_encoder(tmp_path / ENCODER_FILE, files.size, CPU)
    for shape in ((2, 3, 16, 16), (1, 2, 150, 200)):
        features = again(pictures(*shape))
        assert features.shape[:2] == shape[:2]
        assert torch.equal(features, files.load(CPU)(pictures(*shape)))


@given(row=st.integers(0, 126), column=st.integers(0, 126))
def test_a_marker_of_four_pixels_is_found_exactly(row, column):
    image = torch.full((1, 128, 128, 3), 100, dtype=torch.uint8)
    image[0, row : row + 2, column : column + 2] = torch.tensor([0, 255, 0], dtype=torch.uint8)
    moments = colour_moments(image).view(HUES, 3)
    (marker,) = moments[moments[:, 2] == 4]
    assert ((marker[:2] + 1) * 127 / 2).tolist() == pytest.approx(
        [row + 0.5, column + 0.5], abs=1e-3
    )
    assert moments[:, 2].sum() == 128**2


def test_a_loud_camera_does_not_crowd_out_a_quiet_one():
    torch.manual_seed(0)
    causes = torch.randn(200, 3, 2)
    features = causes @ torch.randn(2, 30) * torch.tensor([100.0, 0.01, 0.0])[:, None] + 5
    components = Components(views=3, features=30, components=2)
    components.fit(features)
    found = components(features)
    assert found[:, :2].square().mean(dim=(0, 2)).tolist() == pytest.approx([1, 1], abs=0.01)
    assert not found[:, 2].any()
    quiet = causes[:, 1] - causes[:, 1].mean(dim=0)
    recovered = found[:, 1] @ torch.linalg.lstsq(found[:, 1], quiet).solution
    assert (recovered - quiet).abs().max() < 0.01


@given(chunk=st.integers(1, 100))
def test_a_chunk_of_any_length_keeps_its_course(chunk):
    segments = segments_of(torch.linspace(0, 1, chunk)[None, :, None])[0, :, 0]
    assert len(segments) == SEGMENTS
    assert (np.diff(segments) >= 0).all()
    assert float(segments.mean()) == pytest.approx(0.5 * (chunk > 1), abs=1e-5)


def test_an_encoder_that_is_missing_or_of_another_kind_names_its_remedy(tiny_encoder, tmp_path):
    with pytest.raises(OneiroError, match=r"config\.json does not exist"):
        open_encoder(tmp_path)
    folder = shutil.copytree(tiny_encoder, tmp_path / "other")
    weights = load_file(folder / "model.safetensors")
    del weights["embeddings.cls_token"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(OneiroError, match=r"lacks embeddings\.cls_token"):
        open_encoder(folder).load(CPU)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "vit"}))
    with pytest.raises(OneiroError, match="is not DINOv2"):
        open_encoder(folder)
