"""Functions such as Lambda layers have. Run this on an old Python to add its bytecode and answers to lambdas.json."""

import base64
import json
import marshal
import math
import os
import sys

OFFSET = 10


def branching(x, scale=3, *more, **named):
    import operator as operators
    from math import floor

    first, second = x[:2]
    total = 0
    for each in x:
        if each > 2 and each not in (4, 5) or each is None:
            total += each * scale
        elif 0 < each < 2:
            total -= 1
    assert total
    parts = [each + first for each in x if each != second] + [sum(each * scale for each in x), len(more), len(named)]
    parts[0] = (lambda a, b=2: a - b + second)(total)
    return parts + [operators.neg(total), floor(2.5), sorted(x, reverse=True)]


def closing(gain):
    return lambda x: [gain * each for each in x]


FUNCTIONS = [
    lambda x: x[3] / 127.5 - 1,
    lambda x: [x[2] / 2, x[2] // 2, -x[2] ** 2 % 5, round(2.5), 2 ** 70, 1e-3, u"\xe9", "last"],
    lambda x: [x[1:], x[:-1], x[:], x[::2], math.sqrt(x[3]) + OFFSET, x[0] if not x else x[1], [1, 2, 3]],
    branching,
    closing(4),
]

if __name__ == "__main__":
    recorded = json.load(open("lambdas.json")) if os.path.exists("lambdas.json") else {}
    recorded["%d.%d" % sys.version_info[:2]] = [
        {
            "code": base64.b64encode(marshal.dumps(function.__code__)).decode(),
            "defaults": function.__defaults__ or [],
            "closure": [cell.cell_contents for cell in function.__closure__ or ()],
            "answer": function([1, 2, 3, 4]),
        }
        for function in FUNCTIONS
    ]
    json.dump(recorded, open("lambdas.json", "w"), sort_keys=True)
