"""How the kNN monitor's search grows with its bank."""

import torch
from measuring import extra_megabytes, median_times

from flight.functional import knn_predict


def measure():
    generator = torch.Generator().manual_seed(0)
    bank, queries = torch.randn(500_000, 128, generator=generator), torch.randn(512, 128, generator=generator)
    labels = torch.randint(10, (len(bank),), generator=generator)

    def search(items):
        return lambda: knn_predict(queries, bank[:items], labels[:items], 200, 0.1)

    small, large = median_times(search(50_000), search(500_000), repeats=3)
    extra = extra_megabytes(search(500_000))
    return [
        {
            "work": "kNN of 512 queries, a bank of 500,000",
            "measured": f"{large:.1f} s, {large / small:.1f} times the time with 50,000; "
            f"{extra:.0f} MB beyond a {bank.nbytes / 1e6:.0f} MB bank",
        }
    ]
