"""`himamba models`."""

from rich.table import Column, Table

from himamba_cli.commands.console import results
from himamba_cli.models.catalogue import CATALOGUE, DEFAULT
from himamba_cli.models.header import read_header


def models() -> None:
    """List the models that come with himamba, and what each is for."""
    columns = Column("Model", style="bold", no_wrap=True), Column("Heads"), Column("Parameters", justify="right"), "For"
    table = Table(*columns, box=None, pad_edge=False)
    for entry in CATALOGUE:
        header = read_header(entry.path)
        heads = " ".join(f"x{scale}" for scale in header.config["scales"])
        purpose = f"{entry.purpose} (default)" if entry.name == DEFAULT else entry.purpose
        table.add_row(entry.name, heads, f"{header.parameters / 1e6:.2f} M", purpose)
    results.print(table)
    results.print("\nEach works at any scale. -m also takes a .safetensors file, a training folder,")
    results.print("or a Hugging Face repository: OWNER/NAME[:FILE][@REVISION].")
