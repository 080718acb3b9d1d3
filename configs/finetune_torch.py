"""Fine-tunes the last stage of a PyTorch ResNet-18 on the digits."""

import runpy
from pathlib import Path

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("digits.py")))["get_config"]()
    config.path = "runs/resnet18"
    config.epochs = 8
    config.model = dict(name="resnet18", params={})
    config.pretrained = dict(path="hf://timm/resnet18.a1_in1k", options=dict(skip="fc|head"))
    config.unfreeze = dict(initial=5, first_epoch=1, per_step=6, only="head|layer4_.*")
    config.schedule = dict(name="one_cycle", params=dict(initial=1e-3, peak=3e-3, final=1e-5))
    return config
