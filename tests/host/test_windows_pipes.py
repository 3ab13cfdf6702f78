"""The names and access lists of pipes and sections. Wine has one account, so the lists are read back and not tried."""

import ctypes
import struct
from contextlib import ExitStack, closing

import pytest

from agent.errors import FieldmodelError, PermissionDenied, ProtocolError
from agent.host import sockets, transport
from agent.host.windows import api, peers
from agent.host.windows.transport import pipe_name

pytestmark = pytest.mark.windows

STRANGER = "S-1-5-21-1-2-3-1001"


def rights_to(handle):
    """By SID."""
    descriptor = ctypes.create_string_buffer(1024)
    peers._get_security(handle, 4, descriptor, len(descriptor), ctypes.byref(ctypes.c_ulong()))
    (start,) = struct.unpack_from("<I", descriptor, 16)
    (count,) = struct.unpack_from("<H", descriptor, start + 4)
    rights = {}
    start += 8
    for _ in range(count):
        size, mask = struct.unpack_from("<2xHI", descriptor, start)
        rights[api.text_of_sid(ctypes.addressof(descriptor) + start + 8)] = mask
        start += size
    return rights


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_every_spelling_of_a_path_names_the_pipe_that_the_wire_page_gives(monkeypatch):
    monkeypatch.chdir("C:\\")
    spellings = (r"C:\run\model.sock", "c:/RUN/x/../model.sock", r"run\model.sock")
    assert {pipe_name(each) for each in spellings} == {r"\\.\pipe\fieldmodel-4e22ba503c6f49d6"}
    assert pipe_name("//./pipe/fieldmodel") == r"\\.\pipe\fieldmodel"


def test_administrators_and_the_group_may_call_but_not_create_instances(tmp_path, stack, monkeypatch):
    monkeypatch.setattr(peers, "local_group", {"fieldmodel": STRANGER}.get)
    stack.enter_context(closing(sockets.listen(tmp_path / "sock")))
    rights = rights_to(stack.enter_context(transport.connect(str(tmp_path / "sock"))).fileno())
    del rights[api.own_sid()]
    assert {sid: mask & 7 for sid, mask in rights.items()} == {"S-1-5-32-544": 3, STRANGER: 3}


def test_no_client_calls_and_no_daemon_joins_a_pipe_of_another_user(tmp_path, stack, monkeypatch):
    stack.enter_context(closing(sockets.listen(tmp_path / "sock")))
    monkeypatch.setattr(peers, "owner_of", lambda _: STRANGER)
    with pytest.raises(PermissionDenied, match="held by another user"):
        transport.connect(str(tmp_path / "sock"))
    with pytest.raises(FieldmodelError, match="another user's program"):
        sockets.listen(tmp_path / "other")


def test_a_lane_is_kept_for_the_account_that_asked(stack, monkeypatch):
    server, _ = map(stack.enter_context, transport.stream_pair())
    invitation, workers = map(stack.enter_context, transport.lane_pair())
    monkeypatch.setattr(api, "user_of", lambda _: STRANGER)
    monkeypatch.setattr(peers, "token_of_caller", lambda _: api.open_token())
    offer = transport.offer_lane(invitation, server)
    owner_only_looks = {"S-1-3-4": 0x20000}
    assert rights_to(workers.fileno()) == {STRANGER: 0x12018B} | owner_only_looks
    assert rights_to(workers.section) == {STRANGER: 0x20006} | owner_only_looks
    assert transport.claim_lane(offer, []) is None


def test_a_size_that_a_peer_claims_for_its_region_is_safe_to_read_or_refused(stack):
    ends = [transport.MessageSocket(end.detach(), 100) for end in transport.lane_pair()]
    caller, worker = (stack.enter_context(closing(end)) for end in ends)
    caller._memory._own_size[0] = 1 << 20
    caller.send([b"x"])
    worker.receive()
    assert bytes(worker.peer_region) == bytes(1 << 20)
    caller._memory._own_size[0] = 1 << 27
    caller.send([b"x"])
    with pytest.raises(ProtocolError, match="has room for"):
        worker.receive()
    with pytest.raises(OSError, match="has room for"):
        caller.create_region(1 << 27)
