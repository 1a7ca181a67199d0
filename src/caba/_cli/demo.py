"""`caba demo`."""

from pathlib import Path

import click

from caba._cli.output import console, json_option, print_json, printable, progress_bar, table

_OPENING = (
    "A classifier reads handwritten digits from scans. A new scanner starts to send negatives, white on "
    "black, and the team updates the model every week. One copy ships every update. The other ships what "
    "caba lets through: the part that keeps 200 held-out scans within 0.05 nats, if fresh examples show "
    "that it helps."
)


@click.command("demo")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="A new folder.  [default: a temporary one]"
)
@json_option
def command(out: Path | None, as_json: bool) -> None:
    """Watch four updates of a digit reader, with and without caba."""
    import tempfile

    with progress_bar() as progress:
        from caba._workflow.demo.story import tell

        story = tell(out or Path(tempfile.mkdtemp(prefix="caba-demo-")), progress)
    if as_json:
        print_json(vars(story))
        return
    columns = ("Ungated:\nscans", "\nnegatives", "With caba:\nscans", "\nnegatives", "\nStep")
    rows = table("\nUpdate", *columns, "\nVerdict", numeric=columns)
    for week in story.weeks:
        accuracies = (f"{value:.0%}" for side in (week.ungated, week.gated) for value in side.values())
        rows.add_row(week.update, *accuracies, "" if week.step is None else f"{week.step:g}", week.verdict)
    screen = console()
    screen.print(_OPENING, end="\n\n")
    screen.print(rows)
    for number, week in enumerate(story.weeks[1:], 1):
        screen.print(f"\nWeek {number}, {week.verdict}. {week.reason}")
    screen.print(f"\nThe signed history: caba log --store {printable(story.store)}", soft_wrap=True)
    screen.print(f"The report: {printable(story.report)}", soft_wrap=True)
