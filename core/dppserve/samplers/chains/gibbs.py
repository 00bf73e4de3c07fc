"""Steps of the Gibbs down-up chain for an m-DPP, compiled.

A uniform member leaves, and an item enters the remaining set Y with probability proportional to w_i novelty(i | Y).
That conditional is drawn exactly, by rejection under the bound in `proposal`, so a step never scans the items.
"""

import math

import numpy as np

from dppserve.kernels.entries import Form
from dppserve.kernels.novelty.pool import draw_index
from dppserve.runtime.compiled import lean
from dppserve.runtime.streams import Stream, uniform
from dppserve.samplers.chains.members import Members, exchange_ratio, measure, move, rebuild
from dppserve.samplers.chains.proposal import Proposal

# After this many proposals a member, the set stays as it was. The chance of that depends on Y alone, which keeps the
# chain reversible.
_PATIENCE = 100


@lean
def gibbs_steps(
    form: Form, proposal: Proposal, members: Members, fixed: int, count: int, steps: int, stream: Stream
) -> int:
    """Advance `count` members, whose first `fixed` stay, and return how many steps changed the set.

    A step takes O(k) novelties, O(k² d + k³) in all.
    """
    rebuild(form, members, count)
    changed = 0
    for _ in range(steps):
        slot = fixed + int(uniform(stream) * (count - fixed))
        own = members.inverse[slot, slot]  # an item's novelty against Y is its exchange ratio over this

        log_bound = proposal.log_bounds[-1]
        for a in range(len(proposal.pivots)):
            novelty, noise = measure(form, members, count, proposal.pivots[a])
            ratio = exchange_ratio(members, slot, novelty, noise)
            if ratio > 0.0:
                log_bound = np.logaddexp(log_bound, proposal.log_bounds[a] + math.log(ratio / own))

        for _ in range(_PATIENCE * (count - fixed + 1)):
            item = draw_index(proposal.cumulative, uniform(stream))
            least = uniform(stream) * math.exp(log_bound - proposal.log_ratios[item])
            if not least < 1.0:
                continue
            novelty, noise = measure(form, members, count, item)
            if exchange_ratio(members, slot, novelty, noise) > least * own:
                differs = item != members.items[slot]
                if differs:
                    move(form, members, count, slot, differs, novelty)
                    changed += 1
                break
    return changed
