"""Feedback, as the native socket and HTTP take it: each entry goes to its model's ledger, and gets its own answer."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from agent.errors import FieldmodelError, InvalidInput, NotFound, TooLarge, Unavailable
from agent.feedback.ledger import Receipt
from agent.frontends.gateway import Gateway
from agent.frontends.routes import HttpRequest, HttpResponse, HttpRoute
from agent.ipc.frames import MAX_FEEDBACK, MAX_REQUEST_HEADER, Feedback
from agent.serving.plane import DataPlane
from model_contracts.predictions import ParsedId, check_of, parse_id

_Outcome = Receipt | FieldmodelError


async def take(plane: DataPlane, entries: Sequence[Feedback]) -> list[_Outcome]:
    if len(entries) > MAX_FEEDBACK:
        raise TooLarge(f"Send feedback for at most {MAX_FEEDBACK} predictions at once.")
    outcomes: dict[int, _Outcome] = {}
    by_model: defaultdict[str, dict[int, tuple[ParsedId, Any]]] = defaultdict(dict)
    for place, entry in enumerate(entries):
        try:
            parsed = _own_id(plane, entry.id)
            by_model[parsed.model][place] = parsed, entry.truth
        except NotFound as error:
            outcomes[place] = error
    for model, found in by_model.items():
        ledger = plane.slots[model].ledger if model in plane.slots else None
        if ledger is None:
            outcomes |= dict.fromkeys(found, NotFound(f"The id is of the model {model!r}, which is no longer here."))
            continue
        # A daemon that is starting learns the labels from its live version.
        with suppress(Unavailable, NotFound):
            await plane.find_live(model)
        outcomes.update(zip(found, await ledger.add(list(found.values())), strict=True))
    return [outcomes[place] for place in range(len(entries))]


def _own_id(plane: DataPlane, text: str) -> ParsedId:
    parsed = parse_id(text)
    if parsed is None:
        raise NotFound(f"No prediction has the id {text[:60]!r}. Give one whole, as it came with the answer.")
    if parsed.identity.device != check_of(plane.device_id):
        raise NotFound("That id is of another device's prediction. Send its feedback to the device that answered.")
    return parsed


def as_json(outcome: _Outcome) -> dict[str, Any]:
    if isinstance(outcome, Receipt):
        return msgspec.structs.asdict(outcome)
    return {"status": "refused", "code": outcome.code, "message": str(outcome)}


async def _over_http(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    body = await request.body.peek(MAX_REQUEST_HEADER + 1)
    if len(body) > MAX_REQUEST_HEADER:
        raise TooLarge(f"Feedback may take at most {MAX_REQUEST_HEADER} bytes. Send less at once.")
    try:
        given = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=Feedback | list[Feedback])
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InvalidInput(f'The body must be {{"id": ..., "truth": ...}} or a list of those. {error}.') from None
    if isinstance(given, list):
        return HttpResponse.json([as_json(outcome) for outcome in await take(gateway.plane, given)])
    (outcome,) = await take(gateway.plane, [given])
    if isinstance(outcome, FieldmodelError):
        raise outcome
    return HttpResponse.json(as_json(outcome))


ROUTES = [HttpRoute("POST", "/feedback", _over_http)]
