"""A release's notes, as they were first stored."""

from pathlib import Path

from model_contracts.release import decode_manifest


def test_stored_notes_keep_their_meaning():
    notes = decode_manifest((Path(__file__).parent / "2-notes/manifest.json").read_bytes()).notes
    assert notes.line() == (
        'run run-1; commit 0123456789 with changes; accuracy 97.0% on 300 samples; "First model"; val_loss=0.25'
    )
