"""Stacked clients, and the command's default loop, beside a bare PyTorch loop on one core."""

import torch
from rounds import bare_rounds, clients_of, flight_rounds, seconds_a_round

import flight

STACKS = {28: 50, 8: 100}  # by the images' side


def ratio(work, ours, bare):
    times = f"{1e3 * ours:.0f} ms against {1e3 * bare:.0f} ms"
    return {
        "work": work,
        "measured": f"{ours / bare:.2f} times the time of a bare loop ({times})",
    }


def measure(repeats=21):
    default = flight.build(["model=supervised"]).settings["local"]["loop"]
    rows = []
    for side, name in ((28, "784-200-200-10"), (8, "64-32-10")):
        clients, stack = clients_of(1000, 60, side), STACKS[side]
        lean, stacked = (flight_rounds(clients, rounds=1, stack=size)[0] for size in (None, stack))
        torch.testing.assert_close(lean.state_dict(), stacked.state_dict(), atol=1e-5, rtol=0)
        bare, stacked, unasked = seconds_a_round(
            lambda clients=clients: bare_rounds(clients),
            lambda clients=clients, stack=stack: flight_rounds(clients, stack=stack),
            lambda clients=clients: flight_rounds(clients, loop=default),
            repeats=repeats,
        )
        rows.append(ratio(f"100 small clients, MLP {name}, `local.stack={stack}`", stacked, bare))
        if side == 28:
            rows.append(ratio("The same under the command's default loop", unasked, bare))
    return rows
