"""`llmc triton`."""

import click


@click.command()
def triton() -> None:
    raise click.ClickException("Not implemented yet.")
