"""Feeds a WAV file to a stream a chunk at a time, as a microphone would, and prints when it hears a knock.

python client.py SOCKET FILE.wav
"""

import sys

import soundfile

from agent.client import Client

socket, path = sys.argv[1:]
with Client(socket) as client, client.stream("knocks") as stream, soundfile.SoundFile(path) as sound:
    (takes,) = stream.describe()["signatures"][0]["inputs"]
    length, rate = takes["shape"][1], takes["sample_rate"]
    if (sound.samplerate, sound.channels) != (rate, 1):
        sys.exit(f"This client needs mono sound at {rate} Hz. `fieldmodel predict` converts any other.")
    for index, chunk in enumerate(sound.blocks(length, dtype="float32", fill_value=0)):
        # The daemon carries the background level from one call to the next.
        surprise = stream.predict(chunk[None]).outputs["surprise"].item()
        if surprise > 4:
            print(f"knock at {index * length / rate:.2f} s")
