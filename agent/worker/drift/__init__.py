"""Tells whether a model's traffic is still like its reference. docs/drift.md describes it.

It runs in the worker, because every protocol's requests pass there, with their pictures decoded, and numpy is at hand.

    meters      turn rows of the graph's inputs and outputs into a few numbers each: the measures
    reference   chooses the meters, and records each measure's distribution as a profile
    detector    judges recent measures against the profile
    watcher     samples requests for the detector, and words what it finds
"""
