"""An experiment as a plain script: your own LightningModule under FedAvg and FedDyn, over three seeds.

python examples/experiment.py
"""

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from flight import Federation, LocalTraining
from flight.aggregators import FedAvg, FedDyn
from flight.analysis import read_runs
from flight.data import load_images, partition


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.2)


if __name__ == "__main__":
    digits = load_images("digits", size=8)
    for seed in range(3):
        clients = partition(digits, "dirichlet", clients=20, alpha=0.1, seed=seed)
        for name, aggregator in (("fedavg", FedAvg()), ("feddyn", FedDyn(alpha=0.05))):
            torch.manual_seed(seed)  # the initial weights are yours to seed
            Federation(
                Classifier(),
                clients.train,
                aggregator=aggregator,
                clients_per_round=5,
                local=LocalTraining(epochs=2, batch_size=20, loop="lean"),
                test_data=digits.test,
                seed=seed,
                output=f"runs/example/{name}-{seed}",
                progress=False,
            ).fit(rounds=20)
    print(read_runs("runs/example").table().markdown())
