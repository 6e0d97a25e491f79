"""What a latent state keeps of an arm's targets, and of filmed colours."""

import torch

from oneiro.envs.tabletop.spec import ARM_SPEC
from oneiro.nn.colours import ColourOffsets, colour_moments
from oneiro.nn.image_encoder import feature_size
from oneiro.nn.projection import SEGMENTS, Projection, inputs_of
from oneiro.nn.sizes import LatentSize, VitSize


def test_a_target_is_read_as_its_motion_from_the_pose():
    torch.manual_seed(0)
    size = LatentSize(VitSize(8, 1, 1, 8, 2, 8, 0), 0, 2, 2)
    state, motion = 5 * torch.randn(200, 4), torch.randn(200, SEGMENTS, 4)
    features = torch.rand(200, 2, feature_size(size.encoder))
    inputs = inputs_of(features, state.numpy(), (state[:, None] + motion).numpy(), [""] * 200)
    projection = Projection(ARM_SPEC, size)
    projection.fit(inputs)
    latents, action = projection(inputs), ARM_SPEC.action
    assert torch.allclose(latents[:, : 4 * SEGMENTS], motion.flatten(1), rtol=0.1, atol=1e-4)
    shares = (inputs.proposal - torch.tensor(action.center)) / torch.tensor(action.scale)
    assert torch.allclose(projection.proposal_in(latents), shares, atol=1e-4)


def test_broad_hues_follow_an_object_and_not_the_light():
    def moments(column, colour):
        picture = torch.full((1, 64, 64, 3), 200, dtype=torch.uint8)
        picture[:, 20:26, column : column + 6] = torch.tensor(colour)
        return colour_moments(picture)[None]

    red, tinted = (200, 30, 30), (200, 22, 30)  # On either side of a narrow hue's edge.
    seen, moved, relit = moments(10, red), moments(20, red), moments(10, tinted)
    for broad in (False, True):
        offsets = ColourOffsets(1, broad)
        offsets.fit(torch.cat([moments(column, red) for column in range(10, 50)]))
        by_motion, by_light = ((offsets(own) - offsets(seen)).norm() for own in (moved, relit))
        assert (by_light < by_motion) == broad
