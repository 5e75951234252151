"""A BYOL round with the small CNN: flight beside the usual way of writing one.

The usual way transforms one PIL image at a time, deep-copies the model for each client, and keeps the default
memory format. flight runs under a real Trainer.
"""

import copy
import time

import torch
from augmentation import pil_pipeline, to_pil
from rounds import Clock, seconds_a_round
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from flight import Federation, LocalTraining
from flight.data import Augment, ImageSet
from flight.models import BYOL, Backbone

CLIENTS, IMAGES, BATCH = 5, 384, 128


def byol(augment):
    torch.manual_seed(0)
    return BYOL(Backbone("cnn"), augment=augment)


def flight_rounds(data, augment, rounds=2):
    clock, local = Clock(), LocalTraining(epochs=1, batch_size=BATCH, loop="lightning")
    options = {"callbacks": [clock], "local": local, "accelerator": "cpu", "progress": False}
    return Federation(byol(augment), data, evaluate_every=rounds + 1, **options).fit(
        rounds
    ).model, clock.marks


def usual_rounds(data, rounds=2):
    start, marks = byol(None).to(memory_format=torch.contiguous_format), []
    encoder = nn.Sequential(start.encoder.backbone.net, start.encoder.projector)
    server = nn.ModuleDict({"encoder": encoder, "predictor": start.predictor})
    targets = [copy.deepcopy(encoder).requires_grad_(False) for _ in data]
    for _ in range(rounds):
        states = []
        for client, target in zip(data, targets, strict=True):
            model = copy.deepcopy(server)
            optimizer = torch.optim.SGD(model.parameters(), 0.032, momentum=0.9, weight_decay=5e-4)
            for x1, x2 in DataLoader(client, BATCH, shuffle=True, drop_last=True):
                p1, p2 = (model.predictor(model.encoder(x)) for x in (x1, x2))
                loss = (
                    4 - 2 * (F.cosine_similarity(p1, target(x2)) + F.cosine_similarity(p2, target(x1))).mean()
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                for kept, online in zip(target.parameters(), model.encoder.parameters(), strict=True):
                    kept.data = 0.99 * kept.data + 0.01 * online.data
            states.append(copy.deepcopy(model.state_dict()))
        server.load_state_dict(
            {name: sum(state[name] for state in states) / len(states) for name in states[0]}
        )
        marks.append(time.process_time())
    return server, marks


class PilViews:
    def __init__(self, images):
        self.images, self.view = to_pil(images), pil_pipeline(32)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.view(self.images[index]), self.view(self.images[index])


def check_that_both_compute_the_same():
    """On fixed views and one batch a client, so that neither augmentation nor order plays a part."""
    pairs = [TensorDataset(*torch.rand(2, BATCH, 3, 32, 32)) for _ in range(2)]
    ours, _ = flight_rounds([[(pair, 0) for pair in client] for client in pairs], None)
    theirs, _ = usual_rounds(pairs)
    trained = [*ours.encoder.parameters(), *ours.predictor.parameters()]
    torch.testing.assert_close(trained, list(theirs.parameters()), atol=1e-4, rtol=0)


def measure(repeats=3):
    check_that_both_compute_the_same()
    images = F.interpolate(torch.rand(CLIENTS * IMAGES, 3, 8, 8), size=32, mode="bilinear").split(IMAGES)
    batched, single = [ImageSet((255 * part).byte()) for part in images], [PilViews(part) for part in images]
    ours, usual = seconds_a_round(
        lambda: flight_rounds(batched, Augment()), lambda: usual_rounds(single), repeats=repeats
    )
    return [
        {
            "work": f"A BYOL round with the small CNN, {CLIENTS} clients of {IMAGES} images",
            "measured": f"{usual / ours:.2f} times as fast as the usual way ({ours:.2f} s against {usual:.2f} s)",
        }
    ]
