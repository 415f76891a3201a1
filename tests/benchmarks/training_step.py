"""The time of one training step on each backend, side by side: sampling, forward, backward and the optimiser.

    python tests/benchmarks/training_step.py [RECIPE] [KEY=VALUE]... [--backend NAME]... [--steps N] [--profile]

On a GPU, "stock" is the plain model on mamba-ssm's scan, eager, in bfloat16.
"""

import argparse
import time
from functools import partial
from statistics import median

import torch
from gpu import print_profile

from himamba_cli.commands.training_view import TrainingView
from himamba_cli.engine.device import choose_device
from himamba_cli.kernels import load_backend, usable_backends
from himamba_cli.training.learner import Learner
from himamba_cli.training.losses import Loss
from himamba_cli.training.memory import choose_parts
from himamba_cli.training.processes import Processes
from himamba_cli.training.recipe_files import load_recipe
from himamba_cli.training.start import new_network
from himamba_cli.training.stills import Stills


class Stock(Learner):
    def _record(self, number):
        self._accumulate = torch.autocast("cuda", torch.bfloat16)(self._accumulate_eagerly)


def learner_on(backend, recipe, device):
    network, ops = new_network(recipe).to(device), load_backend(backend, device)
    parts = choose_parts(recipe, network, ops, 1)
    part = recipe.cut_into(parts)
    task, loss = Stills(part, device, backend, TrainingView(silent=True)), Loss(recipe.loss, device)
    return (Stock if backend == "mamba-ssm" else Learner)(part, network, ops, task, loss, parts, Processes())


def seconds_a_step(learner, steps):
    times = []
    for number in range(steps + 1):
        began = time.perf_counter()
        learner.step(number, 0.1)
        times.append(time.perf_counter() - began)
    return median(times[1:])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("recipe", nargs="?", default="fast")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--backend", action="append")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="list the time of each GPU kernel")
    arguments, device = parser.parse_args(), choose_device(None)
    recipe = load_recipe(arguments.recipe, ["data.pictures=samples", *arguments.settings])
    for backend in arguments.backend or usable_backends(device):
        name, learner = "stock" if backend == "mamba-ssm" else backend, learner_on(backend, recipe, device)
        print(f"{name}: {seconds_a_step(learner, arguments.steps) * 1000:.1f} ms a step on {device}", flush=True)
        if arguments.profile:
            print_profile(name, partial(learner.step, arguments.steps + 1, 0.1))


if __name__ == "__main__":
    main()
