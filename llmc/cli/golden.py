"""`llmc golden`."""

import click


@click.command()
def golden() -> None:
    raise click.ClickException("Not implemented yet.")
