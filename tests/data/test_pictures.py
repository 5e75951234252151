import numpy as np
import torch

from flight.data import Augment, ImageData, ImageSet, partition
from flight.data.pictures import pairs_figure, partition_figure


def blank(labels):
    return ImageSet(torch.zeros(len(labels), 1, 1, 1, dtype=torch.uint8), labels)


def test_names_are_drawn_as_text_beside_their_counts():
    names = [r"$\nosuchcommand$", "[red]"]
    data = ImageData(blank([0, 0, 1, -1]), classes=names, sites=[names[0]] * 3 + [names[1]])
    figure = partition_figure(partition(data, "natural", clients=None, seed=0))
    figure.draw_without_rendering()
    table = figure.axes[0]
    assert [label.get_text() for label in table.get_xticklabels()] == [*names, "(no label)"]
    assert [label.get_text() for label in table.get_yticklabels()] == names
    assert table.images[0].get_array().filled(0).tolist() == [[2, 1, 0], [0, 0, 1]]


def test_each_of_a_thousand_clients_gets_a_row_of_pixels():
    figure = partition_figure(partition(ImageData(blank(np.arange(5000) % 100)), clients=1000, seed=0))
    figure.draw_without_rendering()
    assert figure.axes[0].bbox.height >= 1000
    assert len(figure.axes[0].get_yticklabels()) <= 25


def test_unlabelled_clients_show_their_sizes():
    figure = partition_figure(partition(ImageData(blank([-1] * 5)), clients=2, seed=0))
    assert figure.axes[0].images[0].get_array().tolist() == [[3], [2]]


def test_pairs_follow_the_seed_and_draw_nothing_from_training_randomness():
    images = ImageSet(torch.arange(128, dtype=torch.uint8).view(2, 1, 8, 8))
    state = torch.get_rng_state()
    first, again = (
        np.stack([panel.images[0].get_array() for panel in pairs_figure(images, Augment(), 0).axes])
        for _ in range(2)
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(first, again)
    assert len(np.unique(first, axis=0)) == 6
