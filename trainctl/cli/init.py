"""`trainctl init`."""

from pathlib import Path

import click

from trainctl.core.system import shell_words
from trainctl.ui.console import out


def _complete_template(_context: click.Context, _parameter: click.Parameter, incomplete: str) -> list[str]:
    from trainctl.config.templates import template_titles

    return [name for name in template_titles() if name.startswith(incomplete)]


@click.command("init")
@click.argument("template", required=False, shell_complete=_complete_template)
@click.option("--data", type=click.Path(exists=True, path_type=Path), help="Write a config for this file or folder.")
@click.option(
    "--target", "targets", multiple=True, metavar="COLUMN", help="A table's column to predict. May be repeated."
)
@click.option(
    "--pretrained",
    is_flag=False,
    flag_value="",
    metavar="[MODEL]",
    help="Fine-tune a pretrained model on text or images. Default: a small one chosen for the data.",
)
@click.option(
    "--forecast",
    type=click.IntRange(1, 10_000),
    metavar="HORIZON",
    help="Forecast the target column HORIZON steps ahead.",
)
@click.option("--series", multiple=True, metavar="COLUMN", help="Tells a forecast's series apart. May be repeated.")
@click.option("--known", multiple=True, metavar="COLUMN", help="Its future values are known. May be repeated.")
@click.option("--pairs", nargs=2, metavar="A B", help="Learn embeddings from two columns of texts that match.")
@click.option("--group", metavar="COLUMN", help="Rows with the same value in this column stay in one split.")
@click.option("--weight", metavar="COLUMN", help="How much each row counts.")
@click.option(
    "--interval",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="P",
    help="Also predict a lower and an upper bound that hold this share of new values, such as 0.9.",
)
@click.option("--set", "overrides", multiple=True, metavar="data.KEY=VALUE", help="Say how the data is read.")
@click.option(
    "--out",
    "path",
    type=click.Path(path_type=Path),
    default="config.yaml",
    show_default=True,
    help="The file to write.",
)
@click.option("--list", "list_templates", is_flag=True, help="List the templates.")
def command(
    template: str | None,
    data: Path | None,
    targets: tuple[str, ...],
    pretrained: str | None,
    forecast: int | None,
    series: tuple[str, ...],
    known: tuple[str, ...],
    pairs: tuple[str, str] | None,
    group: str | None,
    weight: str | None,
    interval: float | None,
    overrides: tuple[str, ...],
    path: Path,
    list_templates: bool,
) -> None:
    """Write a starter config: a copy of TEMPLATE (by default quickstart), or one made for your data.

    A JSON Schema is written next to it, for editors. No file is ever overwritten.
    """
    from trainctl.config.templates import read_template, refuse_existing, template_titles, write_starter

    if list_templates:
        for name, title in template_titles().items():
            out.print(f"{name:<18}{title}", soft_wrap=True)
        return
    if data and template:
        raise click.UsageError("Give a TEMPLATE or --data, not both.")
    given = {"--target": targets, "--pretrained": pretrained is not None, "--forecast": forecast, "--group": group}
    given |= {"--pairs": pairs, "--weight": weight, "--interval": interval, "--set": overrides}
    for option, is_given in given.items():
        if is_given and not data:
            raise click.UsageError(f"{option} is for a config that is made for your data: give it with --data.")
    if (series or known) and not forecast:
        raise click.UsageError(f"{'--series' if series else '--known'} needs --forecast.")
    if forecast and pretrained is not None:
        raise click.UsageError("--forecast cannot be used with --pretrained.")
    if pairs and (targets or forecast):
        raise click.UsageError("--pairs predicts no column, so it cannot be used with --target or --forecast.")
    refuse_existing(path)
    if data:
        from trainctl.config.dumping import dump_line
        from trainctl.starter import suggest_config

        # The config's paths are relative to its own folder.
        place = data if path.parent.resolve() == Path.cwd() else data.absolute()
        named = [f"data.{key}={dump_line(name)}" for key, name in (("group", group), ("weight", weight)) if name]
        lists = (("series", series), ("known", known))
        named += [f"data.forecast.{key}={dump_line(list(names))}" for key, names in lists if names]
        text = suggest_config(place, targets, pretrained, forecast, [*named, *overrides], interval, pairs or ())
    else:
        text = read_template(template or "quickstart")
    out.print(f"Wrote {', '.join(map(str, write_starter(text, path)))}.", soft_wrap=True)
    out.print(f"Next: trainctl train {shell_words(path)}", soft_wrap=True)
