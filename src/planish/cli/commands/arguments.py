"""The arguments that several commands have."""

from typing import Annotated

from typer import Argument, Option

INPUT_HELP = "An .npz or JSON file of inputs by name, or NAME=FILE.npy once for each."

Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="An .onnx or .pt2 model, or a saved engine: a path, or hf://owner/repo[@revision]/path."
    ),
]
Inputs = Annotated[
    list[str] | None,
    Option("--input", "-i", metavar="FILE", help=f"{INPUT_HELP} By default, --samples, or inputs that are made."),
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
