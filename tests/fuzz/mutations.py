"""Ways to damage a file: blindly by its bytes, or knowingly by its structure."""

import copy
import struct

NUMBERS = [0, 1, -1, 2, 255, 2**15, 2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**63 - 1, 2**64]
TEXTS = ["", " ", "\n", "\r", "\0", '"', "\\", "\ufeff", "\ud800", "\u2028", "é", "a,b;c\td|e"]
ODD_VALUES = [*NUMBERS, *TEXTS, 10**400, 1e308, float("nan"), float("inf"), None, True, [], {}]
_BYTES = [b"\0", b"\xff", b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b", b"\xed\xa0\x80", b"\r", b"\n"]
_REPEATS = [2, 3, 10, 70, 1100, 5000, 100_000]


def mutate_bytes(random, data, tokens, most_bytes):
    """A few edits. `tokens` are pieces of the format's syntax."""
    for _ in range(random.choice([1, 1, 2, 3, 8])):
        at = random.randint(0, len(data))
        end = at + random.choice([1, 1, 2, 4, 8, 40, 400])
        token, repeats = random.choice([*tokens, *_BYTES]), random.choice(_REPEATS)
        number = struct.pack("<Q", random.choice(NUMBERS) % 2**64)[: random.choice([1, 4, 8])]
        match random.randrange(9):
            case 0:
                new, end = bytes(b ^ 1 << random.randrange(8) for b in data[at : at + 1]), at + 1
            case 1:
                new = b""
            case 2:
                new, end = b"", len(data)
            case 3:
                new = token
            case 4:
                new, end = token, at
            case 5:
                new, end = token * min(repeats, most_bytes // len(token)), at
            case 6:
                new = data[at:end] * min(repeats, most_bytes // (end - at))
            case 7:
                new, end = number, at + len(number)
            case _:
                new = data[random.randint(0, len(data)) :][: end - at]
        data = (data[:at] + new + data[end:])[:most_bytes]
    return data


def mutate_tree(random, value):
    """Replaces, drops, renames, nests or repeats one part of lists and dicts."""
    if isinstance(value, list | dict) and value and random.random() < 0.8:
        value = copy.copy(value)
        key = random.choice([*value] if isinstance(value, dict) else range(len(value)))
        if random.random() < 0.8:
            value[key] = mutate_tree(random, value[key])
        elif (dropped := value.pop(key)) and isinstance(value, dict):
            value[random.choice([*TEXTS, *value, str(key).upper(), 1, None])] = dropped
        return value
    match random.randrange(5):
        case 0:
            for _ in range(random.choice([1, 2, 30, 70])):
                value = random.choice([[value], {"text": value}])
            return value
        case 1:
            return [value] * random.choice([2, 30])
        case _:
            return random.choice(ODD_VALUES)
