"""The parameters that the debug commands share."""

from pathlib import Path
from typing import Annotated

import typer

from greenroom.messages.config import MAX_REPLICAS

Port = Annotated[int, typer.Option(help="The server's HTTP port.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Which model, if the server has several.")]
Replica = Annotated[
    int | None, typer.Option(metavar="N", min=0, max=MAX_REPLICAS, help="Which replica, if the model has several.")
]
Full = Annotated[bool, typer.Option("--full", help="Don't shorten long lists and texts.")]
RequestId = Annotated[str | None, typer.Option(metavar="ID", help="Only what concerns this request: a response's id.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that was given to --record.")]
