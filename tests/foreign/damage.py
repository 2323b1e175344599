"""Reading seeded corruptions of a file."""

import random

import torchkeep as tk


def refusals(file, source=None, *, rounds=150):
    """Corrupt the file in many ways, and count the refusals. Any error that is not torchkeep's own gets through."""
    sound, generator, count = file.read_bytes(), random.Random(0), 0
    for _ in range(rounds):
        data = bytearray(sound)
        for _ in range(generator.choice([1, 1, 3])):
            at = generator.randrange(len(data))
            data[at] = generator.choice([data[at] ^ 1 << generator.randrange(8), generator.choice(b"0189-\xff\0")])
        file.write_bytes(data[: generator.randrange(len(data))] if generator.random() < 0.1 else data)
        try:
            tk.read(source or file)
        except tk.TorchkeepError:
            count += 1
    return count
