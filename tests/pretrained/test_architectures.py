"""Every weight of real architectures, and the weights of real checkpoints."""

import copy

import pytest
import timm
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError
from torch import nn

import gen_stiefel as gs
from tests.pretrained.models import TOKENS, gpt2, llama
from tests.support import assert_same_state, snapshot

IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SEQUENCES = IMAGES[:, 0, :5, :16]


def _on_images(model):
    return nn.functional.cross_entropy(model(IMAGES), torch.arange(4))


def _on_tokens(model):
    return model(TOKENS, labels=TOKENS).loss


def _timm(name, **options):
    return lambda: timm.create_model(name, num_classes=4, **options)


ARCHITECTURES = {
    "ConvNeXt": (_timm("test_convnext"), _on_images),
    "EfficientNet": (_timm("test_efficientnet"), _on_images),
    "ViT": (_timm("vit_tiny_patch16_224", img_size=32, depth=2, embed_dim=48), _on_images),
    "GPT-2": (gpt2, _on_tokens),
    "Llama": (llama, _on_tokens),
    "Transformer": (
        lambda: nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True),
        lambda model: (model(SEQUENCES, SEQUENCES) - SEQUENCES).square().mean(),
    ),
    "LSTM": (
        lambda: nn.LSTM(16, 24, 2, bidirectional=True, proj_size=8),
        lambda model: (model(SEQUENCES)[0] - SEQUENCES).square().mean(),
    ),
}


def _grams(name, weight, report):
    """The short side's Gram matrix of each block, without the library's views."""
    weight = weight.detach().double()
    is_conv1d = ".c_" in name
    weight = weight.T if is_conv1d else weight
    for block in weight.flatten(1).chunk(report.layouts[name].blocks):
        yield block.T @ block if len(block) > block.shape[1] else block @ block.T


def _train(model, loss_of, lr, steps=4):
    optimizer = gs.optim.CayleyAdam(model.parameters(), lr, euclidean_lr=1e-5)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_all_the_weights_of_an_architecture_train_and_go_back(name):
    build, loss_of = ARCHITECTURES[name]
    model, plain = build(), build()
    report = gs.constrain(model, weights="*")
    assert not any("not known" in why for key, why in report.skipped.items() if "pos_" not in key)
    _train(model, loss_of, 0.02)
    for key in report.constrained:
        for gram in _grams(key, model.get_parameter(key), report):
            assert (gram - torch.eye(len(gram))).abs().max() < 1e-5, key
    plain.load_state_dict(gs.release(model).state_dict())
    assert loss_of(plain.eval()) == loss_of(model.eval())


def _from_hub(load):
    try:
        return load().eval()
    except (OSError, HfHubHTTPError, RuntimeError) as error:
        pytest.skip(f"the model hub cannot be reached: {error!r:.100}")


CHECKPOINTS = {
    "resnet18": (
        lambda: timm.create_model("resnet18.a1_in1k", pretrained=True),
        lambda model: model(IMAGES),
        _on_images,
    ),
    "distilgpt2": (
        lambda: transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        lambda model: model(TOKENS).logits,
        _on_tokens,
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_real_checkpoint_is_refused_by_default_and_can_be_kept(name):
    load, outputs, loss_of = CHECKPOINTS[name]
    model = _from_hub(load)
    before, expected = snapshot(model), outputs(model)
    # A few weights stand for all, which keeps the test short.
    weights = "layer[12].*" if name == "resnet18" else ["*.h.0.attn.c_proj.*", "*wpe*"]
    for manifold in ("stiefel", "sphere"):
        with pytest.raises(ValueError, match=r'look trained.*"keep".*"project"'):
            gs.constrain(model, manifold, weights=weights)
    assert_same_state(model, before)
    report = gs.constrain(model, weights=weights, init="keep")
    assert torch.equal(outputs(model), expected)
    _train(model, loss_of, 0.02, steps=3)
    for key in report.constrained:
        weight = model.get_parameter(key)
        assert not torch.equal(weight, before[key])
        for gram, kept in zip(
            *(_grams(key, w, report) for w in (weight, before[key])), strict=True
        ):
            assert (gram - kept).norm() < 1e-5 * kept.norm(), key


def test_weights_with_structure_are_refused_unless_they_are_feasible_already():
    layer = nn.Conv2d(16, 32, 3)
    layer.weight.data += torch.randn(32, 1, 1, 1) * torch.randn(16, 3, 3) / 30
    with pytest.raises(ValueError, match="look trained"):
        gs.constrain(layer, "sphere")
    gs.constrain(layer, "sphere", init="project")
    again = gs.release(copy.deepcopy(layer))
    gs.constrain(again, "sphere")
    assert_same_state(again, layer)
