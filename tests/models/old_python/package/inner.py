from __future__ import division
import place

FOUND = [place.PLACE, 7 / 2]
