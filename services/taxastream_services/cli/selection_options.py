"""The command-line options that make up a `Selection`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from taxastream.analytics.selection import Measure, Period, Selection, SiteGrouping
from taxastream_services.cli.options import TaxonomyOption, parse_time_option

type Command = Callable[..., None]

_OPTION_TYPES: dict[str, Any] = {
    "by": Annotated[
        Period, typer.Option(case_sensitive=False, description="The period, in each deployment's local time.")
    ],
    "rank": Annotated[
        str | None, typer.Option(description="Roll labels up to this rank, from kingdom to species.")
    ],
    "deployment": Annotated[
        list[str] | None, typer.Option(metavar="NAME", description="Select this deployment; may be repeated.")
    ],
    "per": Annotated[
        SiteGrouping,
        typer.Option(
            case_sensitive=False, description="Report each deployment, or pool those of a location."
        ),
    ],
    "since": Annotated[
        str | None, typer.Option(metavar="DATE", description="Start at this local day or time.")
    ],
    "until": Annotated[
        str | None, typer.Option(metavar="DATE", description="End after this local day, or before this time.")
    ],
    "as_of": Annotated[
        str | None,
        typer.Option(
            metavar="TIME", description="Read the tables as they were at this time; UTC if it has no zone."
        ),
    ],
    "taxonomy": TaxonomyOption,
    "measure": Annotated[
        Measure,
        typer.Option(case_sensitive=False, description="The quantity per litre that plankton is counted in."),
    ],
    "event_gap_min": Annotated[
        float,
        typer.Option(description="The minimum gap between a camera trap's independent events, in minutes."),
    ],
}


def add_selection_options(*omitted_options: str, **defaults: Any) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's parameter `selection` with the options that build it.

    Args:
        omitted_options: The parameter names of the options that the command does not take.
        defaults: Values that replace the defaults of `Selection`.
    """
    option_parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(name, getattr(Selection, name, None)),
            annotation=option_type,
        )
        for name, option_type in _OPTION_TYPES.items()
        if name not in omitted_options
    ]

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_with_selection(**arguments: Any) -> None:
            option_values = {parameter.name: arguments.pop(parameter.name) for parameter in option_parameters}
            command(selection=_build_selection(**option_values), **arguments)

        command_parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != "selection"
        ]
        # Typer derives the options from both of these attributes.
        parameters = [*command_parameters, *option_parameters]
        run_with_selection.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_with_selection.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_with_selection

    return decorate_command


def _build_selection(
    deployment: list[str] | None = None,
    since: str | None = None,
    until: str | None = None,
    as_of: str | None = None,
    **other_fields: Any,
) -> Selection:
    """Build a `Selection` from option values. Times are parsed here, so that an error names the option."""
    return Selection(
        deployments=deployment or (),
        since=parse_time_option("--since", since),
        until=parse_time_option("--until", until, is_range_end=True),
        as_of=parse_time_option("--as-of", as_of, is_range_end=True),
        **other_fields,
    )
