"""A stateful aggregator outside the package. Run it in either way:

python examples/own_aggregator.py
flight train --config-dir examples/conf aggregator=centered_clipping model=supervised rounds=5
"""

import torch

from flight import Aggregator, Federation, LocalTraining
from flight.aggregators import RunningMean
from flight.data import load_images, partition
from flight.errors import check_positive
from flight.models import Backbone, Supervised


class CenteredClipping(Aggregator):
    """Pull each delta to within `radius` of the last step, then average (after Karimireddy et al., 2021)."""

    def __init__(self, radius=1.0):
        check_positive("aggregator.radius", radius)
        self.radius = radius

    def setup(self, run):
        self.last_step = torch.zeros_like(run.weights.flat)

    def aggregate(self, updates, round):
        mean, clipped = RunningMean(), 0
        for update in updates:
            offset = update.delta - self.last_step
            if (length := offset.norm()) > self.radius:
                update.delta = self.last_step + offset * (self.radius / length)
                clipped += 1
            mean.add(update, update.weight)
        round.log("clipping/clipped", clipped)
        if not mean.count:
            return None
        self.last_step = mean.delta()
        return round.weights.step(self.last_step, mean.buffers())

    # These two are all it takes for the state to be checkpointed and resumed.
    def state_dict(self):
        return {"last_step": self.last_step}

    def load_state_dict(self, state):
        self.last_step = state["last_step"]


def main(rounds=20, output=None):
    digits = load_images("digits")
    channels, size, _ = digits.train.shape
    torch.manual_seed(0)
    federation = Federation(
        Supervised(Backbone("mlp", channels=channels, size=size), classes=10),
        partition(digits, "iid", clients=5, seed=0).train,
        aggregator=CenteredClipping(radius=0.1),
        local=LocalTraining(epochs=2, batch_size=20, loop="lean"),
        test_data=digits.test,
        output=output,
    )
    return federation.fit(rounds=rounds)


if __name__ == "__main__":
    print(main().metrics[["round", "clipping/clipped", "test/top1"]].tail())
