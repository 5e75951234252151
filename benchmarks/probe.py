"""The linear probe's defaults beside scikit-learn's logistic regression and the FedEMA paper's probe.

python benchmarks/probe.py digits
python benchmarks/probe.py folder CIFAR10_AS_JPEG_FOLDERS
"""

import sys
import time

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from flight import Federation, LocalTraining
from flight.data import Augment, load_images, partition
from flight.evaluation.linear import linear_predict
from flight.models import BYOL, Backbone


def features(backbone, images):
    with torch.no_grad():
        batches = [images.get_batch(rows) for rows in torch.arange(len(images)).split(500)]
        return torch.cat([backbone.eval()(x) for x, _ in batches]), torch.cat([y for _, y in batches])


def report(name, backbone, data):
    (bank, labels), (queries, truth) = features(backbone, data.train), features(backbone, data.test)
    began = time.process_time()
    default = linear_predict(queries, bank, labels)
    seconds = time.process_time() - began
    paper = linear_predict(queries, bank, labels, standardize=False, min_steps=0)
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=3000)).fit(bank, labels)
    scores = [(default == truth).float().mean(), peer.score(queries, truth), (paper == truth).float().mean()]
    ours, theirs, published = (f"{100 * score:.2f}" for score in scores)
    print(f"{name}: default {ours} in {seconds:.1f} s, scikit-learn {theirs}, FedEMA's {published}")


def main(source, root=None):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if source == "digits":
        data, backbone = load_images(source), Backbone("cnn", channels=1, size=16)
        augment = Augment(crop_min=0.7, rotation=15, flip=0, jitter=0, greyscale=0)
    else:
        data, backbone = load_images(source, root=root, limit=10_000), Backbone("cnn", channels=3, size=32)
        augment = Augment()
    report("untrained", backbone, data)
    clients = partition(data, "iid", clients=1, seed=0).train
    options = {"local": LocalTraining(steps=300), "accelerator": "cpu", "progress": False}
    trained = Federation(BYOL(backbone.train(), augment=augment), clients, **options).fit(rounds=1).model
    report("after 300 BYOL steps", trained.encoder.backbone, data)


if __name__ == "__main__":
    main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else sys.exit(__doc__)
