"""The commands that write network weights."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from endo_nav.cli.options import (
    AssignmentsOption,
    CameraOption,
    ConfigOption,
    InputArgument,
    SeedOption,
    parse_settings,
)
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import register_ct_path

app = typer.Typer()


class NetworkName(StrEnum):
    DEPTH = "depth"
    DESCRIPTOR = "descriptor"
    AUGMENTATION = "augmentation"
    POSE = "pose"
    EDGES = "edges"


def _configure_training_process() -> None:
    """Give torch every core. Training is one stage, whereas navigation runs several."""

    import torch

    from endo_nav.runtime.process import configure_process, count_cores

    configure_process()
    torch.set_num_threads(count_cores())


@app.command()
def train(
    out: Annotated[
        Path, typer.Option(help="The weights file; training resumes from the checkpoint beside it")
    ],
    network: Annotated[NetworkName, typer.Argument()] = NetworkName.DEPTH,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: the network's own")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Default: the network's own")
    ] = None,
    ct: Annotated[
        list[Path] | None,
        typer.Option(help="A CT whose airway is rendered too, for depth; may be repeated"),
    ] = None,
    fine_tune: Annotated[
        bool,
        typer.Option("--fine-tune", help="Start from the shipped weights, or --set weights=FILE"),
    ] = False,
    seed: SeedOption = 0,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Train one of the shipped networks on simulated images."""
    for path in ct or []:
        register_ct_path(path)
    settings = parse_settings(config, assignments)
    if ct and network != NetworkName.DEPTH:
        raise InputError(f"--ct applies to the depth network only, not to {network}")
    from dataclasses import replace

    from endo_nav.networks.devices import select_device
    from endo_nav.training import anatomies, depth, edges, features, pose, trainer
    from endo_nav.visualization.progress import show_progress

    _configure_training_process()
    device = select_device(settings.device)
    defaults = {
        NetworkName.DEPTH: depth.make_training_config(
            device, anatomies.load_ct_volumes(ct or []), batch_size or depth.DEFAULT_BATCH_SIZE
        ),
        NetworkName.DESCRIPTOR: features.DESCRIPTOR_TRAINING_CONFIG,
        NetworkName.AUGMENTATION: features.AUGMENTATION_TRAINING_CONFIG,
        NetworkName.POSE: pose.TRAINING_CONFIG,
        NetworkName.EDGES: edges.TRAINING_CONFIG,
    }[network]
    if fine_tune:
        weights_path = Path(settings.weights) if settings.weights else None
        defaults = trainer.make_fine_tuning_config(defaults, weights_path)
    step_count = steps or defaults.step_count
    with show_progress() as update:
        trainer.train_network(
            replace(defaults, step_count=step_count, batch_size=batch_size or defaults.batch_size),
            out,
            device,
            seed,
            lambda step, loss: update(f"loss {loss:.3f}", step, step_count),
        )
    print(f"The weights are in {out}")


@app.command()
def adapt(
    source: InputArgument,
    out: Annotated[Path, typer.Option(help="The weights file to write, for --weights")],
    camera: CameraOption = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps of the depth network")] = 300,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Adapt the networks to one patient, from that patient's video and no labels."""
    settings = parse_settings(config, assignments)
    from endo_nav.training.adaptation import adapt_networks
    from endo_nav.visualization.progress import show_progress

    _configure_training_process()
    with show_progress() as update:
        for result in adapt_networks(source, camera, out, settings, steps, update):
            outcome = "adapted" if result.is_improved else "unchanged"
            print(
                f"{result.name}: held-out error {result.error_before:.3f} before, "
                f"{result.error_after:.3f} after; {outcome}"
            )
    print(f"The weights are in {out}")
