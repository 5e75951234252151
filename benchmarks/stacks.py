"""Stacked clients, and the command's default loop, beside a bare PyTorch loop on one core."""

import torch
from rounds import bare_rounds, clients_of, flight_rounds, seconds_a_round

import flight

STACKS = {28: 50, 8: 100}  # by the images' side


def ratio(work, most, ours, bare):
    return {
        "work": work,
        "target": f"at most {most} times a bare loop",
        "measured": f"{ours / bare:.2f} ({1e3 * ours:.0f} ms against {1e3 * bare:.0f} ms)",
        "met": ours <= most * bare,
    }


def measure(repeats=21):
    default = flight.build(["model=supervised"]).settings["local"]["loop"]
    rows = []
    for side, name, most in ((28, "784-200-200-10", 0.9), (8, "64-32-10", 0.4)):
        clients, stack = clients_of(1000, 60, side), STACKS[side]
        lean, stacked = (flight_rounds(clients, rounds=1, stack=size)[0] for size in (None, stack))
        torch.testing.assert_close(lean.state_dict(), stacked.state_dict(), atol=1e-5, rtol=0)
        bare, stacked, unasked = seconds_a_round(
            lambda clients=clients: bare_rounds(clients),
            lambda clients=clients, stack=stack: flight_rounds(clients, stack=stack),
            lambda clients=clients: flight_rounds(clients, loop=default),
            repeats=repeats,
        )
        rows.append(ratio(f"100 small clients, MLP {name}, `local.stack={stack}`", most, stacked, bare))
        if side == 28:
            rows.append(ratio("The same under the command's default loop", 1.25, unasked, bare))
    return rows
