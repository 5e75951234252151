"""Federated DINO: a student learns to match its own moving average on several crops of each image.

The module is ordinary Lightning and knows nothing of flight. Its schedules count epochs and steps, so
`count="run"` stretches them over the whole federation. A collate function draws the crops.

python examples/dino.py
"""

import math
from copy import deepcopy

import torch
from lightning import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from flight import Federation, LocalTraining
from flight.data import load_images, partition

LARGE = v2.Compose([v2.RandomRotation(10), v2.RandomResizedCrop(16, scale=(0.7, 1.0))])
SMALL = v2.RandomResizedCrop(12, scale=(0.4, 0.7))


def crops(items):
    """Two large and two small views of each image, as four batches."""
    return [torch.stack([view(image) for image, _ in items]) for view in (LARGE, LARGE, SMALL, SMALL)]


class Network(nn.Module):
    def __init__(self, width, prototypes):
        super().__init__()
        layers = []
        for inputs, outputs in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
            layers += [nn.Conv2d(inputs, outputs, 3, 1 + (inputs > 1), 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Sequential(
            nn.Linear(4 * width, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Linear(128, 32)
        )
        self.prototypes = nn.utils.parametrizations.weight_norm(nn.Linear(32, prototypes, bias=False))
        self.prototypes.parametrizations.weight.original0.requires_grad_(False).fill_(1)  # unit length

    def forward(self, images):
        return self.prototypes(F.normalize(self.head(self.backbone(images))))


class Dino(LightningModule):
    def __init__(self, width=16, prototypes=64, lr=3e-3, momentum=0.9):
        super().__init__()
        self.save_hyperparameters()
        self.student = Network(width, prototypes)
        self.teacher = deepcopy(self.student).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(prototypes))

    def encode(self, images):
        return self.teacher.backbone(images)

    def training_step(self, views, batch_idx):
        guesses = [self.student(view) / 0.1 for view in views]
        with torch.no_grad():
            scores = [self.teacher(view) for view in views[:2]]
            targets = [((each - self.centre) / 0.04).softmax(dim=1) for each in scores]
            self.centre.lerp_(torch.cat(scores).mean(dim=0), 0.1)
        pairs = [
            (guess, target) for t, target in enumerate(targets) for g, guess in enumerate(guesses) if g != t
        ]
        return sum(F.cross_entropy(guess, target) for guess, target in pairs) / len(pairs)

    def on_after_backward(self):
        if self.current_epoch == 0:  # the prototypes wait for the features
            self.student.prototypes.zero_grad()

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        progress = self.global_step / self.trainer.estimated_stepping_batches
        share = (1 - self.hparams.momentum) * (1 + math.cos(math.pi * progress)) / 2
        for follower, leader in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            follower.lerp_(leader, share)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.student.parameters(), self.hparams.lr)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


def main(rounds=10, limit=None, width=16):
    digits = load_images("digits", limit=limit)
    parts = partition(digits, "iid", clients=3, seed=0).train
    torch.manual_seed(0)
    federation = Federation(
        Dino(width),
        [DataLoader(part, batch_size=32, shuffle=True, drop_last=True, collate_fn=crops) for part in parts],
        local=LocalTraining(epochs=1, count="run"),
        knn_data=(digits.train, digits.test),
        evaluate_every=5,
    )
    return federation.fit(rounds=rounds)


if __name__ == "__main__":
    print(main().metrics[["round", "train/lr", "train/loss", "knn/top1"]].to_string(index=False))
