"""Warm starts from what timm saves and the Hub serves. Usage, in a scratch folder: ... GRADWELL."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from safetensors.torch import load_file, save_file

SIDE, CLASSES = 32, "abc"
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
CONFIGS = Path(__file__).resolve().parents[2] / "configs"


def gradwell(*words):
    environment = os.environ | {"HF_HUB_CACHE": "hub"}
    done = subprocess.run(
        [sys.argv[1], *words], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


def train(config, model_dir, sets):
    sets += f" data.train=photos features.image.shape=[{SIDE},{SIDE},3] evaluate={{}}"
    flags = [word for pair in f"{sets} data.holdout=null".split() for word in ("--set", pair)]
    return gradwell("--config", CONFIGS / config, "--model_dir", model_dir, *flags).stderr


def exported(model_dir):
    file = f"{model_dir}.safetensors"
    gradwell("export", "--model_dir", model_dir, "--format", "safetensors", "--output", file)
    return load_file(file)


def changed_blocks(before, after):
    return {name.split(".")[0] for name in after if not torch.equal(before[name], after[name])}


torch.manual_seed(0)
rng, photos = np.random.default_rng(0), []
for name in CLASSES:
    Path("photos", name).mkdir(parents=True)
    for number in range(2):
        photos.append(rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
        Image.fromarray(photos[-1]).save(f"photos/{name}/{number}.png")
inputs = ((torch.tensor(np.stack(photos)) / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2)

for index, dtype in enumerate([torch.float16, torch.bfloat16]):
    network = timm.create_model("mobilenetv2_100", num_classes=len(CLASSES))
    # Averages that suit the weights keep the photos' predictions apart.
    torch.optim.swa_utils.update_bn([torch.cat([inputs, torch.randn(58, 3, SIDE, SIDE)])], network)
    save_file(network.to(dtype).state_dict(), "mobile.safetensors")
    sets = "warm_start.pretrained=mobile.safetensors train.max_steps=0"
    train("fine_tune_mobilenet.json", f"mobile{index}", sets)
    table = gradwell("predict", "--model_dir", f"mobile{index}", "photos").stdout
    rows = list(csv.DictReader(table.splitlines()))
    found = torch.tensor([[float(row[f"probability_{name}"]) for name in CLASSES] for row in rows])
    expected = network.float().eval()(inputs).softmax(1)
    assert expected.std(0).max() > 0.01 and (found - expected).abs().max() < 1e-3, (found, expected)

log = train("fine_tune.json", "head", "freeze.before=fc train.max_steps=1")
assert "starting fresh (it has 1000 outputs there and 3 here): fc.weight, fc.bias" in log, log
cached = try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors", cache_dir="hub")
head = exported("head")
assert changed_blocks(load_file(cached), head) == {"fc"}
train(
    "fine_tune.json", "tuned", 'freeze.before=layer4 train.max_steps=1 warm_start={"from":"head"}'
)
assert changed_blocks(head, exported("tuned")) == {"layer4", "fc"}
