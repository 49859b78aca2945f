"""The `mpiscope` command. Each command imports its machinery when it runs, to keep --help quick."""

import sys

import typer

from mpiscope import _processes
from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope.cli import demo, doctor, export, lab, report, run, tune, variables, view, why

app = typer.Typer(
    help="See what an MPI program is doing while it does it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Loading Rich would triple the time of --help.
    rich_markup_mode=None,
)
# Options after the program's name are the program's, with or without `--`.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command(context_settings={"allow_interspersed_args": False})(tune.tune)
app.command()(why.why)
app.command()(view.view)
app.command()(report.report)
app.command()(export.export)
app.command("vars")(variables.variables)
app.command()(doctor.doctor)
app.command()(demo.demo)
app.command(context_settings={"ignore_unknown_options": True})(lab.lab)


def main() -> None:
    _processes.collect_garbage_seldom()
    try:
        app(prog_name="mpiscope")
    except Error as error:
        say(str(error))
        sys.exit(2)
