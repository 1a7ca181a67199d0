"""Prove that an update moves a controller by little at every input, not just at the anchors.

    python examples/certificate.py

A greenhouse controller picks heat, wait or vent from two sensors, each scaled to lie between −1 and 1. That
known, small domain is what makes a proof possible. Needs only caba itself.
"""

import textwrap

import numpy as np
from scipy.special import rel_entr

import caba

ACTIONS = ["heat", "wait", "vent"]
current = caba.Head([[-3.0, -0.5], [0.0, 0.0], [3.0, 1.0]], [-0.5, 0.5, -0.5], classes=ACTIONS)
# The update vents more readily when the air is warm or damp.
candidate = caba.Head([[-3.0, -0.5], [0.0, 0.0], [4.5, 1.5]], [-0.5, 0.5, -0.2], classes=ACTIONS)
# Anchors need no labels, so they can be a grid over the whole domain.
side = np.linspace(-1, 1, 201)
anchors = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
readings = np.random.default_rng(0).uniform(-1, 1, size=(100_000, 2))

result = caba.gate(current, candidate, anchors, budget=0.02)
print(result.reason, end="\n\n")

found = caba.bounds(current, result, anchors, box=(-1, 1), sample=readings[:1000])
for bound in found.bounds:
    label = f"{bound.name} ({bound.basis}{', vacuous' * bound.vacuous}): "
    print(textwrap.fill(label + bound.statement, 100, subsequent_indent="    "))

# The proof needs no search. This one only shows how near to the truth it comes.
worst = rel_entr(current.predict_proba(readings), result.model.predict_proba(readings)).sum(axis=1).max()
print(f"\nThe worst of {len(readings):,} other inputs: {worst:.4f} nats.")
