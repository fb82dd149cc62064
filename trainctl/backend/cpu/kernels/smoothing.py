"""Exponential smoothing of time series: a bank of models, each weighted by how well it has forecast the series so far.

A model is a *profile* of the season with a *smoother* of the level and trend. Nothing is fitted beforehand, and what
is written for a row depends on no later one. `backend/smoothing.py` describes the arrays.
"""

from trainctl.backend.jit.pointers import Doubles, Floats, Ints, inline

_OUTLIER = 2.0  # usual errors, beyond which a value moves an effect or a slow smoother no further
_SETTLED = 14  # steps, before which errors are too wild to learn effects from
_LEAST_FACTOR = 0.25  # squared: a level learns little from a step that is usually near 0
_TINY = 1e-300


@inline
def _weigh(weights: Doubles, errors: Doubles, others: Doubles, count: int) -> None:
    """In proportion to the power -8 of two errors' product."""
    least, total = errors[0] * others[0], 0.0
    for i in range(count):
        least = min(least, errors[i] * others[i])
    for i in range(count):
        weights[i] = (least + _TINY) / (errors[i] * others[i] + _TINY)
    for _ in range(3):
        for i in range(count):
            weights[i] *= weights[i]
    for i in range(count):
        total += weights[i]
    for i in range(count):
        weights[i] /= total


@inline
def _seasonal(value: float, is_factor: float) -> tuple[float, float]:
    """What a level is multiplied by, and what is then added."""
    return (max(1 + value, 0.0), 0.0) if is_factor else (1.0, value)


@inline
def _departure(value: float, mean: float, is_factor: float) -> float:
    return (min(max(value / mean - 1, -1.0), 20.0) if mean > 0 else 0.0) if is_factor else value - mean


def smooth(
    by_row: Doubles,
    forecasts: Doubles,
    values: Doubles,
    starts: Ints,
    series: int,
    ends: Ints,
    steps: Ints,
    examples: int,
    regressors: Floats,
    regressors_ahead: Floats,
    width: int,
    profiles: Doubles,
    profile_count: int,
    smoothers: Doubles,
    smoother_count: int,
    trend_sums: Doubles,
    horizon: int,
    memory: int,
    state: Doubles,
    state_size: int,
    filled: Doubles,
) -> None:
    count, example = profile_count * smoother_count, 0
    level, trend, old_level, old_trend = state, state + count, state + 2 * count, state + 3 * count
    near, far, near_weight, far_weight = state + 4 * count, state + 5 * count, state + 6 * count, state + 7 * count
    effect = state + 8 * count  # of each regressor
    certainty, usual, recent = effect + width, effect + 2 * width, effect + 3 * width
    sums = effect + 4 * width  # of each profile's last season
    seasons = sums + profile_count
    for own in range(series):
        for i in range(state_size):
            state[i] = 0
        _weigh(near_weight, near, near, count)
        _weigh(far_weight, near, far, count)
        seen, age, since, near_error, far_error, is_signed = 0, 0, 0, 0.0, 0.0, False
        for row in range(starts[own], starts[own + 1]):
            value, x, explained = values[row], regressors + row * width, 0.0
            is_known = value == value
            if is_known and not seen:
                for i in range(count):
                    level[i] = old_level[i] = value
                for k in range(width):
                    usual[k] = recent[k] = x[k]
            for k in range(width):
                explained += effect[k] * (x[k] - usual[k])
            is_signed |= value < 0
            value -= explained

            # Each model's error, from the last row and from up to a horizon ago, and then its update.
            rate, since = max(1 / max(seen, 1), 1 / memory), since + (is_known or seen > 0)
            guess, slow_guess, seasonal, speed, near_sum, far_sum, now = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
            for p in range(profile_count if seen else 0):
                profile = profiles + 5 * p
                slot = seasons + (int(profile[4]) + age % int(profile[0]))
                factor, added = _seasonal(slot[0], profile[1])
                back = factor / max(factor * factor, _LEAST_FACTOR)
                for k in range(smoother_count):
                    i, smoother = p * smoother_count + k, smoothers + 3 * k
                    trend[i] *= smoother[2]
                    level[i] += trend[i]
                    mine = level[i] * factor + added
                    from_far = (old_level[i] + old_trend[i] * trend_sums[k * (horizon + 1) + since]) * factor + added
                    guess += near_weight[i] * mine
                    slow_guess += far_weight[i] * from_far
                    seasonal += far_weight[i] * (mine - level[i])
                    speed += near_weight[i] * smoother[0]
                    if is_known:
                        error, most = value - mine, _OUTLIER * far[i]
                        is_barred = is_signed and profile[1] > 0
                        near[i] += rate * ((abs(error) + is_barred * 10 * near_error) - near[i])
                        far[i] += rate * ((abs(value - from_far) + is_barred * 10 * far_error) - far[i])
                        near_sum += near_weight[i] * near[i]
                        far_sum += far_weight[i] * far[i]
                        if smoother[0] < 0.6 and seen > 8:
                            error = min(max(error, -most), most)
                        change = max(smoother[0], 1 / (seen + 1)) * error * back
                        level[i] += change
                        trend[i] += max(smoother[1], 1 / (seen + 2)) * change
                        if k == 2 and profile[3] and age >= profile[0]:
                            slot[0] += profile[2] * (_departure(mine + error, level[i] - change, profile[1]) - slot[0])
                    now += far_weight[i] * level[i]
            if is_known and seen:
                total = 1.0
                for k in range(width):
                    total += (x[k] - recent[k]) * (x[k] - recent[k]) / (1 + certainty[k])
                surprise = min(max(value - guess, -_OUTLIER * near_error), _OUTLIER * near_error)
                for k in range(width):
                    news = (x[k] - recent[k]) * (age >= _SETTLED)
                    effect[k] += news / (1 + certainty[k]) / total * surprise
                    others = max(total - news * news / (1 + certainty[k]), 1.0)
                    certainty[k] = 0.999 * certainty[k] + news * news / others
                    recent[k] += max(speed, 1 / (seen + 1)) * (x[k] - recent[k])
                    usual[k] += (x[k] - usual[k]) / (seen + 1)
                near_error, far_error = near_sum, far_sum
            elif not seen:
                guess = slow_guess = now = value
            seen += is_known

            # A profile starts from the first whole season. Most then follow what lies around a centred average.
            filled[age] = value if is_known else guess
            for p in range(1, profile_count if seen else 0):
                profile = profiles + 5 * p
                period, slots = int(profile[0]), seasons + int(profile[4])
                sums[p] += filled[age] - (filled[age - period] if age >= period else 0)
                mean = sums[p] / period
                if age == period - 1:
                    for j in range(period):
                        slots[j] = _departure(filled[j], mean, profile[1])
                    for i in range(p * smoother_count, (p + 1) * smoother_count):
                        level[i] = old_level[i] = mean
                        trend[i] = old_trend[i] = 0
                elif age >= period and not profile[3]:
                    middle = age - period // 2
                    gain = max(1 / (age // period + 1), profile[2])
                    slots[middle % period] += gain * (
                        _departure(filled[middle], mean, profile[1]) - slots[middle % period]
                    )
            if since == horizon:
                since = 0
                for i in range(count):
                    old_level[i], old_trend[i] = level[i], trend[i]
            _weigh(near_weight, near, near, count)
            _weigh(far_weight, near, far, count)
            out = by_row + 7 * row
            out[0], out[1], out[2], out[3] = now, value - seasonal, value - slow_guess, value
            out[4], out[5], out[6] = near_error, far_error, seen

            while example < examples and ends[example] == row:
                step, explained = steps[example], 0.0
                out = forecasts + example * (3 + profile_count + smoother_count)
                for k in range(width):
                    explained += effect[k] * (regressors_ahead[example * width + k] - usual[k])
                out[2] = explained
                for p in range(profile_count):
                    profile, total = profiles + 5 * p, 0.0
                    factor, added = _seasonal(seasons[int(profile[4]) + (age + step) % int(profile[0])], profile[1])
                    for k in range(smoother_count):
                        i = p * smoother_count + k
                        mine = (level[i] + trend[i] * trend_sums[k * (horizon + 1) + step]) * factor + added + explained
                        out[0] += near_weight[i] * mine
                        out[1] += far_weight[i] * mine
                        out[3 + p] += (far_weight[i] + _TINY) * mine
                        out[3 + profile_count + k] += (far_weight[i] + _TINY) * mine
                        total += far_weight[i] + _TINY
                    out[3 + p] /= total
                for k in range(smoother_count):
                    total = 0.0
                    for p in range(profile_count):
                        total += far_weight[p * smoother_count + k] + _TINY
                    out[3 + profile_count + k] /= total
                example += 1
            age += seen > 0
