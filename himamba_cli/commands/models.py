"""`himamba models`."""

from himamba_cli.commands.console import results
from himamba_cli.models.catalogue import CATALOGUE


def models() -> None:
    """List the models that come with himamba, and what each is for."""
    for entry in CATALOGUE:
        results.print(entry.name, entry.purpose)
