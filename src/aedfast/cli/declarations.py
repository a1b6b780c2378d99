"""Click commands from annotated functions, so that each flag is declared once, beside its type.

Typer does the same, but loads pydantic, which takes a quarter of a short run's time.
"""

import inspect
import signal
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Union, get_args, get_origin

import click
from click.exceptions import Exit

type Declaration = Callable[[inspect.Parameter], click.Parameter]


def declare_argument(metavar: str, help_text: str, **constraints: Any) -> Declaration:
    """Declare a positional argument. A list takes any number of them."""

    def make_argument(parameter: inspect.Parameter) -> click.Parameter:
        is_list, settings = _resolve_type(parameter, constraints)
        usage = (metavar if settings["required"] else f"[{metavar}]") + "..." * is_list
        nargs = -1 if is_list else 1
        return click.Argument(
            [parameter.name], metavar=usage, help=help_text, nargs=nargs, **settings
        )

    return make_argument


def declare_option(metavar: str, help_text: str, *names: str, **constraints: Any) -> Declaration:
    """Declare an option that takes a value. A list may be repeated."""

    def make_option(parameter: inspect.Parameter) -> click.Parameter:
        is_list, settings = _resolve_type(parameter, constraints)
        settings |= {"multiple": is_list, "show_default": "[default" not in help_text}
        flags = names or [f"--{parameter.name.replace('_', '-')}"]
        return click.Option([parameter.name, *flags], metavar=metavar, help=help_text, **settings)

    return make_option


def declare_flag(help_text: str, *names: str) -> Declaration:
    """Declare an option that takes no value."""
    return lambda parameter: click.Option(
        [parameter.name, *names], is_flag=True, default=parameter.default, help=help_text
    )


def _resolve_type(
    parameter: inspect.Parameter, constraints: dict[str, Any]
) -> tuple[bool, dict[str, Any]]:
    """Return whether a parameter is a list, and its type and default as Click takes them."""
    value_type = get_args(parameter.annotation)[0]
    if get_origin(value_type) is Union:  # only ``X | None``
        value_type = get_args(value_type)[0]
    is_list = get_origin(value_type) is list
    value_type = get_args(value_type)[0] if is_list else value_type
    if value_type is Path:
        value_type = click.Path(path_type=Path, **constraints)
    elif constraints:
        value_type = {int: click.IntRange, float: click.FloatRange}[value_type](**constraints)
    default = {} if parameter.default in (parameter.empty, None) else {"default": parameter.default}
    is_required = parameter.default is parameter.empty
    return is_list, {"type": value_type, "required": is_required, **default}


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Reject a repeated single-valued option, of which Click would use the last value."""
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        counts = Counter(entry for entry in occurrences if isinstance(entry, click.Option))
        for parameter, count in counts.items():
            if count > 1 and not (parameter.multiple or parameter.is_flag):
                ctx.fail(f"{'/'.join(parameter.opts)} takes one value, but was given {count} times")
        return super().parse_args(ctx, args)


def make_command(function: Callable[..., None]) -> click.Command:
    """Return the Click command. A dataclass parameter expands to one flag per field."""
    groups, parameters = {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
        else:
            parameters.append(parameter)
    for group in groups.values():
        flags = inspect.signature(group).parameters
        # A group's own flags come before those that it inherits.
        parameters += (flags[name] for name in dict.fromkeys([*group.__annotations__, *flags]))

    def run_command(**arguments: Any) -> None:
        arguments |= {
            name: [*value] or None for name, value in arguments.items() if type(value) is tuple
        }
        group_instances = {
            name: group(**{field.name: arguments.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        try:
            function(**arguments, **group_instances)
        except KeyboardInterrupt:  # Click's own status, 1, would mean that only some files failed
            raise Exit(128 + signal.SIGINT) from None

    return _Command(
        function.__name__.replace("_", "-"),
        callback=run_command,
        params=[get_args(parameter.annotation)[1](parameter) for parameter in parameters],
        help=function.__doc__,
    )
