"""``stellarlsu plugins``."""

import click

from stellarlsu.errors import PluginError
from stellarlsu.plugins import registry


@click.command("plugins")
@click.option("--check", is_flag=True, help="Import each plugin, and report those that fail.")
def list_plugins(check: bool) -> None:
    """List the installed transforms, selectors, regressors and readers."""
    failure_count = 0
    for kind in registry.KINDS:
        entries = sorted(registry.available(kind), key=lambda entry: entry.name)
        click.secho(kind, bold=True)
        for entry in entries:
            same_name_count = sum(
                registry.is_same_name(entry.name, other.name) for other in entries
            )
            has_name_clash = same_name_count > 1 and entry.package != registry.BUILT_IN
            note = f"  name clash: use {entry.qualified_name}" if has_name_clash else ""
            try:
                if check:
                    entry.load()
            except PluginError as error:
                failure_count, note = failure_count + 1, f"{note}  {error}"
            click.echo(f"  {entry.name:<21} {entry.package} {entry.version}{note}")
    if failure_count:
        raise click.ClickException(f"{failure_count} plugin(s) failed to import.")
