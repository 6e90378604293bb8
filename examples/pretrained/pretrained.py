"""Fine-tunes a pretrained ResNet-18 on a folder of images: python pretrained.py FOLDER

The folder holds a folder for each class, or train/ and test/ with those inside. Needs `pip install timm`,
which fetches the weights from Hugging Face.
"""

import sys

import timm
from torch import nn
from torchvision.transforms import Normalize

import fedcip

SETTINGS = {
    "image_size": 64,
    "clients": 6,
    "rounds": 6,
    "epochs": 1,
    "optimizer": "adam",
    "learning_rate": 5e-4,
}


def build(classes):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
    return nn.Sequential(Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), model)


if __name__ == "__main__":
    run = fedcip.simulate("runs/pretrained", model=build, dataset=sys.argv[1], **SETTINGS)
    print(fedcip.trace(run.final_copy("client-03"), federation=run).summary)
