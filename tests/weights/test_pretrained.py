"""Published weights, fetched by name, against the loaders that they were published for."""

import pytest
import torch
from torch import nn

import torchkeep as tk

pytestmark = pytest.mark.slow


def download(repository, name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"the hub does not supply {repository}: {error}")


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Under the names that timm and torchvision use."""

    def __init__(self, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)) for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, classes)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


@torch.no_grad()
def test_gpt2_gives_the_logits_of_from_pretrained():
    from transformers import GPT2Config, GPT2LMHeadModel

    name = "openai-community/gpt2"
    download(name, "model.safetensors")
    model = GPT2LMHeadModel(GPT2Config.from_json_file(download(name, "config.json"))).eval()
    report = tk.load_weights(model, f"hf://{name}")
    assert not (report.missing or report.unexpected or report.mismatched)
    assert model.lm_head.weight is model.transformer.wte.weight
    tokens = torch.tensor([[464, 3139, 286, 4881, 318]])
    expected = GPT2LMHeadModel.from_pretrained(name).eval()(tokens).logits
    torch.testing.assert_close(model(tokens).logits, expected)


@torch.no_grad()
def test_resnet18_gives_the_outputs_of_the_safetensors_loader():
    from safetensors.torch import load_file

    name = "timm/resnet18.a1_in1k"
    model, reference = ResNet18().eval(), ResNet18().eval()
    reference.load_state_dict(load_file(download(name, "model.safetensors")))
    assert set(tk.load_weights(model, f"hf://{name}").loaded) == set(model.state_dict())
    images = torch.randn(2, 3, 64, 64)
    assert torch.equal(model(images), reference(images))
    assert set(tk.load_weights(ResNet18(10), f"hf://{name}", strict=False).mismatched) == {"fc.weight", "fc.bias"}
