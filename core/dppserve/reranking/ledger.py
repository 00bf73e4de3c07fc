"""Which items the rules allow at a place: caps, `max_similarity` and quotas, together and under every strategy.

Items that are yet to come are pencilled in at their places while a choice is made, so that it leaves room for them:
those of slots, and a plan of items that would meet the quotas. Pencilled items are erased last in, first out.
"""

import numpy as np

from dppserve.reranking.pairs import alike, blended, card_of, roughly_alike
from dppserve.reranking.state import EXCLUDED, FREE, OPEN, Ledger, Pairs, Record
from dppserve.runtime.compiling import inlined_strictly, lean

# The `excess` of an item that breaks a rule which does not give way.
BARRED = 2**62
# Values of `n_planned`: the quotas ask nothing of this place, or they cannot be met without it.
NO_QUOTAS, NO_PLAN = -1, -2
# Meeting several quotas under caps is a packing problem. A search gives up after so many dead ends, or once it has
# tried so many items since its first.
_MOST_DEAD_ENDS, MOST_TRIES = 200, 2000
# More than the error of `roughly_alike`.
_ROUGH = 1e-4


@lean
def enter(pairs: Pairs, ledger: Ledger, item: int, place: int) -> None:
    """Put the item at a place, and count its values. A rule without a window does not count shown items."""
    ledger.sequence[place] = item
    pairs.run.n_ahead += 1
    pairs.run.ahead_key += _hash(item)
    for rule in range(len(ledger.rules) if item >= 0 else 0):
        if ledger.rules[rule].window or place >= pairs.run.n_shown:
            for code in ledger.codes[ledger.offsets[rule, item] : ledger.offsets[rule, item + 1]]:
                entry = ledger.entries[pairs.run.n_entries]
                entry.code, entry.place, entry.previous = code, place, ledger.latest[code]
                entry.count = _count(ledger, code) + 1
                ledger.latest[code] = pairs.run.n_entries
                pairs.run.n_entries += 1


@inlined_strictly
def erase(pairs: Pairs, ledger: Ledger, place: int) -> None:
    """Undo the last `enter`, which was for this place."""
    pairs.run.ahead_key -= _hash(ledger.sequence[place])
    ledger.sequence[place] = FREE
    pairs.run.n_ahead -= 1
    while pairs.run.n_entries and ledger.entries[pairs.run.n_entries - 1].place == place:
        pairs.run.n_entries -= 1
        entry = ledger.entries[pairs.run.n_entries]
        ledger.latest[entry.code] = entry.previous


@inlined_strictly
def _hash(item: int) -> np.uint64:
    """SplitMix64's mixing, so that two sets of items all but never have the same sum."""
    bits = np.uint64(item + 2) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return bits ^ (bits >> np.uint64(27))


@inlined_strictly
def _count(ledger: Ledger, code: int) -> int:
    return ledger.entries[ledger.latest[code]].count if ledger.latest[code] >= 0 else 0


@inlined_strictly
def over_cap(pairs: Pairs, ledger: Ledger, cap: int, item: int, place: int, n_entries: int) -> int:
    """By how much the cap would be exceeded with the item at this place, by the ledger's first so many entries."""
    rule, over = ledger.rules[cap], 0
    for code in ledger.codes[ledger.offsets[cap, item] : ledger.offsets[cap, item + 1]]:
        last = ledger.latest[code]
        while last >= n_entries:
            last = ledger.entries[last].previous
        count = ledger.entries[last].count if last >= 0 else 0
        if rule.window and count >= rule.limit:
            count = _most_in_a_window(ledger, last, rule.window, place, pairs.run.place)
        over = max(over, count + 1 - rule.limit)
    return over


@inlined_strictly
def _most_in_a_window(ledger: Ledger, last: int, window: int, place: int, present: int) -> int:
    """The most entries, from the `last` of a code back, in any window that holds `place`.

    The fullest such window ends there, or at a pencilled item. Going back, entries come pencilled ones first, in any
    order, and then those before the `present` place, latest first.
    """
    most, end, following = 0, place, last
    while True:
        count, number = 0, last
        while number >= 0 and place <= end < place + window:
            entry = ledger.entries[number]
            if entry.place < present and entry.place <= end - window:
                break
            count, number = count + (end - window < entry.place <= end), entry.previous
        most = max(most, count)
        if following < 0 or ledger.entries[following].place < present:
            return most
        end, following = ledger.entries[following].place, ledger.entries[following].previous


@lean
def excess(pairs: Pairs, ledger: Ledger, item: int, place: int) -> int:
    """By how much the item would exceed a soft cap at this place, or `BARRED`.

    A candidate that will never be allowed again is marked as excluded, so that it is not looked at twice.
    """
    run, worst = pairs.run, 0
    is_open = item < len(ledger.states) and ledger.states[item] == OPEN
    for cap in range(ledger.n_caps):
        over, rule = over_cap(pairs, ledger, cap, item, place, run.n_entries), ledger.rules[cap]
        if over and not rule.soft:
            if is_open and not rule.window and not run.n_ahead and place >= run.n_shown:
                ledger.states[item] = EXCLUDED
            return BARRED
        worst = max(worst, over)
    for other in ledger.sequence[run.place : len(ledger.sequence) if run.n_ahead else 0]:
        if other == item:  # It is pencilled in already.
            return BARRED
    if run.max_similarity >= 1 or pairs.rows[item] < 0:
        return worst
    card = card_of(pairs, item)
    looks_ahead = run.n_ahead > 0 and card.cleared_key != run.ahead_key
    for where in range(card.n_cleared, len(ledger.sequence) if looks_ahead else run.place):
        other = ledger.sequence[where]
        if other >= 0 and _are_too_alike(pairs, card, other):
            if is_open and where < run.place:
                ledger.states[item] = EXCLUDED
            return BARRED
        card.n_cleared = min(where + 1, run.place)
    card.cleared_key = run.ahead_key
    return worst


@inlined_strictly
def _are_too_alike(pairs: Pairs, card: Record, item: int) -> bool:
    if pairs.rows[item] < 0:
        return False
    other, limit = card_of(pairs, item), pairs.run.max_similarity
    if len(pairs.blends) and blended(pairs, card, other, 1.0) <= limit:  # Their labels alone keep them apart.
        return False
    rough = roughly_alike(pairs, card, other)
    return rough > limit if abs(rough - limit) > _ROUGH else alike(pairs, card, other) > limit


@inlined_strictly
def allows(pairs: Pairs, ledger: Ledger, item: int) -> bool:
    """Whether the item may take the present place, and leave the quotas within reach."""
    run = pairs.run
    if ledger.states[item] != OPEN or (not len(ledger.rules) and run.max_similarity >= 1):
        return ledger.states[item] == OPEN
    if run.n_planned != NO_PLAN and excess(pairs, ledger, item, run.place) <= run.slack:
        return True
    return run.n_planned != NO_QUOTAS and _fits_another_plan(pairs, ledger, item)


@lean
def _fits_another_plan(pairs: Pairs, ledger: Ledger, item: int) -> bool:
    """For an item that clashes with the present plan for the quotas, or where there is none."""
    run, n_planned = pairs.run, pairs.run.n_planned
    if n_planned == NO_PLAN and not _n_quotas_served(ledger, item):
        return False
    for cap in range(ledger.n_caps):  # A short cut for the many items that a cap stops whatever the plan.
        if over_cap(pairs, ledger, cap, item, run.place, run.plan_start) > run.slack * ledger.rules[cap].soft:
            return False
    erase_plan(pairs, ledger)
    allowed = excess(pairs, ledger, item, run.place) <= run.slack
    if allowed:
        enter(pairs, ledger, item, run.place)
        allowed = _search(pairs, ledger, run.place + 1) >= 0
        erase(pairs, ledger, run.place)
    _enter_plan(pairs, ledger, n_planned)
    return allowed


@lean
def prepare(pairs: Pairs, ledger: Ledger) -> None:
    """Settle how far soft caps and quotas must give way at the present place, and pencil in a plan for the quotas."""
    run, rules = pairs.run, ledger.rules
    has_soft_cap = False
    for cap in range(ledger.n_caps):
        has_soft_cap |= rules[cap].soft > 0
    if has_soft_cap:
        run.slack = _least_excess(pairs, ledger)

    n_lacking = 0
    for quota in range(ledger.n_caps, len(rules)):
        if run.slack:  # Otherwise what was out of reach at an earlier place still is.
            rules[quota].target = rules[quota].limit
        n_lacking += lack(ledger, quota)
    if not n_lacking:
        return
    n_steps = _search(pairs, ledger, run.place + 1)
    if n_steps < 0 and _search(pairs, ledger, run.place) < 0:
        _lower_targets(pairs, ledger)
        n_steps = _search(pairs, ledger, run.place + 1)
    for step in range(n_steps):
        ledger.steps[1, step] = ledger.steps[0, step]
    _enter_plan(pairs, ledger, n_steps if n_steps >= 0 else NO_PLAN)


@inlined_strictly
def _least_excess(pairs: Pairs, ledger: Ledger) -> int:
    """The least slack that lets some candidate in; a masked one only if no other can come."""
    least = least_masked = BARRED
    for item in range(len(ledger.states)):
        if ledger.states[item] == OPEN and least:
            over = excess(pairs, ledger, item, pairs.run.place)
            least, least_masked = min(least, over if ledger.bands[item] >= 0 else BARRED), min(least_masked, over)
    return least if least < BARRED else least_masked if least_masked < BARRED else 0


@inlined_strictly
def _lower_targets(pairs: Pairs, ledger: Ledger) -> None:
    """Give each quota in turn the highest target that can be met beside those before it."""
    for rule in ledger.rules[ledger.n_caps :]:
        rule.target = 0
    for rule in ledger.rules[ledger.n_caps :]:
        met, too_many = 0, rule.limit + 1
        while met + 1 < too_many:
            rule.target = (met + too_many) // 2
            if _search(pairs, ledger, pairs.run.place) >= 0:
                met = rule.target
            else:
                too_many = rule.target
        rule.target = met


@inlined_strictly
def _enter_plan(pairs: Pairs, ledger: Ledger, n_planned: int) -> None:
    pairs.run.n_planned, pairs.run.plan_start = n_planned, pairs.run.n_entries
    for step in range(n_planned):
        enter(pairs, ledger, ledger.steps[1, step].item, ledger.steps[1, step].place)


@inlined_strictly
def erase_plan(pairs: Pairs, ledger: Ledger) -> None:
    """Erase the items that were pencilled in for quotas, and stop heeding quotas until the next `prepare`."""
    for step in range(pairs.run.n_planned - 1, -1, -1):
        erase(pairs, ledger, ledger.steps[1, step].place)
    pairs.run.n_planned = NO_QUOTAS


@inlined_strictly
def lack(ledger: Ledger, quota: int) -> int:
    """How many more items the quota needs to reach its target."""
    return max(ledger.rules[quota].target - _count(ledger, ledger.rules[quota].first_code), 0)


@inlined_strictly
def _serves(ledger: Ledger, quota: int, item: int) -> bool:
    return ledger.offsets[quota, item + 1] > ledger.offsets[quota, item]


@inlined_strictly
def _n_quotas_served(ledger: Ledger, item: int) -> int:
    count = 0
    for quota in range(ledger.n_caps, len(ledger.rules)):
        count += _serves(ledger, quota, item)
    return count


@lean
def _search(pairs: Pairs, ledger: Ledger, first_place: int) -> int:
    """Search depth first for items that meet every quota's target in the free places from `first_place` on.

    Returns how many it took, which are left in the first row of `steps`, or -1. The ledger ends as it began.
    """
    run, steps, n_free = pairs.run, ledger.steps[0], 0
    for item in ledger.sequence[first_place:]:
        n_free += item == FREE
    depth, n_dead_ends, start, n_found = 0, 0, -1, -1
    while run.tries_left >= 0 and (not n_dead_ends or (n_dead_ends < _MOST_DEAD_ENDS and run.n_tries < MOST_TRIES)):
        quota, most_lacking = -1, 0
        for other in range(len(ledger.rules) - 1, ledger.n_caps - 1, -1):
            if lack(ledger, other):
                quota, most_lacking = other, max(most_lacking, lack(ledger, other))
        if quota < 0:
            n_found = depth
            break
        if most_lacking <= n_free - depth:
            if start < 0:  # The items for one quota are taken in rising order, so that no set is tried twice.
                start = steps[depth - 1].item + 1 if depth and steps[depth - 1].quota == quota else 0
            steps[depth].quota = quota
            if _pencil_next(pairs, ledger, steps[depth], start, first_place):
                depth, start = depth + 1, -1
                continue
            n_dead_ends, run.n_tries = n_dead_ends + 1, run.n_tries if n_dead_ends else 0
        if depth == 0:
            break
        depth -= 1
        erase(pairs, ledger, steps[depth].place)
        start = steps[depth].item + 1
    for step in range(depth - 1, -1, -1):
        erase(pairs, ledger, steps[step].place)
    return n_found


@inlined_strictly
def _pencil_next(pairs: Pairs, ledger: Ledger, step: Record, start: int, first_place: int) -> bool:
    """Pencil in the first candidate from `start` on that serves the step's quota, at the last place where it fits."""
    has_window = False
    for cap in range(ledger.n_caps):
        has_window |= ledger.rules[cap].window > 0
    for item in range(start, len(ledger.states)):
        if not _serves(ledger, step.quota, item) or ledger.bands[item] < 0 or ledger.states[item] != OPEN:
            continue
        for place in range(len(ledger.sequence) - 1, first_place - 1, -1):
            if ledger.sequence[place] != FREE:
                continue
            pairs.run.n_tries, pairs.run.tries_left = pairs.run.n_tries + 1, pairs.run.tries_left - 1
            if excess(pairs, ledger, item, place) <= pairs.run.slack:
                step.item, step.place = item, place
                enter(pairs, ledger, item, place)
                return True
            if not has_window:  # Then one place is as good as another.
                break
    return False
