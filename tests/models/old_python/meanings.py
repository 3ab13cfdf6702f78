# -*- coding: utf-8 -*-
"""What Python 2 did otherwise. On Python 2.7, this writes its results to meanings.json."""
import itertools, json, math, os, string, sys
import numpy as np
from package import inner

reload(sys); sys.setdefaultencoding("utf8")


def area((height, width), scale=1):
	if scale:
            return height * width * scale


def caught():
    try:
        raise ValueError, "bad"
    except (KeyError, ValueError), error: print >>sys.stderr, "caught", \
        error; return str(error)


def leaked():
    size = 1
    sizes = [size * 2 for size in (3, 4) if size]
    return sizes, size


def grown(names):
    table = {}
    for name in names:
        table[name] = 1
    return table


class Sizes:
    doubled = [each * 2 for each in range(2)]


print "a comment sign # in text", {1: 2}[1], (lambda a, b: a)(1, 2),  # and a comment
print
exec "made = 1"
async = 7
async /= 2
sizes = np.array([5, 7])
sizes /= 2
twice = map(abs, [-1, -2])
ten = {"conv1": 1, "conv2": 2, "conv3": 3, "pool": 4, "fc6": 5, "fc7": 6, "fc8": 7, "out": 8, "in": 9, "é": 10}
RESULTS = {
    "division": [7 / 2, -7 / 2, 7 / 2.0, async, sizes.tolist(), (np.array([5.0]) / 2).tolist(), int(np.int32(7) / 2)],
    "rounding": [round(2.5), round(-0.5), round(2.675, 2), round(3) / 2, math.ceil(2.2) / 2, round(1250, -2)],
    "lists": [range(2) + [5], list(twice) + list(twice), zip("ab", "cd")[0], filter(None, [0, 1]), map(None, [1], [])],
    "dicts": [ten.keys(), ten.values()[0], list(ten.iteritems())[1], ten.has_key("in"), [name for name in ten]],
    "listed": [list(ten), list(enumerate(ten))[1], zip(ten, ten.values())[2]],
    "grown": [grown("layer%d" % n for n in range(count)).keys() for count in (3, 6, 25)] + [grown([9, 1, -1]).keys()],
    "sorting": [sorted([1, 3, 2], lambda a, b: cmp(b, a)), sorted("bA", key=str.lower)],
    "syntax": [0755, 10L, 1 <> 2, `12`, ur"\d", "C:\Users", area((2, 3)), (lambda (a, b), c: a + b + c)((1, 2), 3)],
    "statements": [caught(), leaked(), made, Sizes.doubled],
    "library": [iter([4]).next(), list(itertools.izip([1], [2])), sys.maxint, string.lowercase, "é".decode("utf8")],
    "imports": inner.FOUND,
}

if __name__ == "__main__":
    json.dump(RESULTS, open("meanings.json", "w"), sort_keys=True)
