"""The command `feedback`, which sends a CSV file of truth to the daemon."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.cli.options import Json, Socket, connect
from agent.cli.terminal import complain, print_json, say
from agent.errors import InvalidInput

if TYPE_CHECKING:
    from agent.bulk._truth_table import TruthRow
    from agent.client import Client

_ERRORS_SHOWN = 20


def feedback(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CSV file with the columns id and truth.")],
    socket: Socket = None,
    as_json: Json = False,
) -> None:
    """Tell the daemon what was right for earlier predictions.

    Rows with no truth are skipped. A row that is refused is named, the others go on, and the exit status is 1.
    Sending a file again counts nothing twice.
    """
    from agent.bulk._truth_table import TruthTable

    try:
        rows = list(TruthTable(str(file), file.read_bytes()).rows())
    except InvalidInput as error:
        raise InvalidInput(f"{file}: {error}") from None
    refused: list[dict[str, Any]] = [{"row": row.number, "message": row.problem} for row in rows if row.problem]
    given = [row for row in rows if row.truth is not None]
    counts = Counter({"recorded": 0, "repeated": 0, "skipped": len(rows) - len(given) - len(refused)})
    with connect(socket) as client:
        for row, receipt in zip(given, _send(client, given), strict=True):
            if receipt["status"] == "refused":
                refused.append({"row": row.number, "message": receipt["message"]})
            else:
                counts[receipt["status"]] += 1
    refused.sort(key=lambda each: each["row"])
    if as_json:
        print_json({**counts, "refused": refused})
    else:
        for each in refused[:_ERRORS_SHOWN]:
            complain(f"Error: {file}, row {each['row']}: {each['message']}")
        say(
            f"{counts['recorded']:,} recorded, {counts['repeated']:,} already known, "
            f"{counts['skipped']:,} with no truth, {len(refused):,} refused."
        )
    if refused:
        raise typer.Exit(1)


def _send(client: "Client", rows: "list[TruthRow]") -> list[dict[str, Any]]:
    import msgspec

    from agent.ipc.frames import MAX_FEEDBACK, MAX_REQUEST_HEADER, Feedback, Request

    batches: list[list[Feedback]] = []
    size = 0
    for row in rows:
        entry = Feedback(row.id, row.truth)
        own_size = len(msgspec.json.encode(entry))
        size += own_size
        if not batches or len(batches[-1]) == MAX_FEEDBACK or size > MAX_REQUEST_HEADER // 2:
            batches.append([])
            size = own_size
        batches[-1].append(entry)
    return [each for batch in batches for each in client._call(Request("feedback", feedback=batch), None).header.result]
