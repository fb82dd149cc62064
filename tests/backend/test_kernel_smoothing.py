"""The smoothing kernel, against a plain version that takes one series."""

import numpy as np
import pytest

from trainctl.backend.smoothing import _PROFILES, _SMOOTHERS, smoothed

GAIN, TREND_GAIN, LASTING = _SMOOTHERS.T


def weights(errors):
    found = ((errors.min() + 1e-300) / (errors + 1e-300)) ** 8
    return found / found.sum()


class Profile:
    def __init__(self, period, multiplies, gain, follows):
        self.period, self.multiplies, self.gain, self.follows = period, multiplies, gain, follows
        self.slots = np.zeros(period)

    def at(self, age):
        """A factor, and what is then added."""
        slot = self.slots[age % self.period]
        return (max(1 + slot, 0), 0) if self.multiplies else (1, slot)

    def learn(self, age, value, mean, gain):
        departure = (np.clip(value / mean - 1, -1, 20) if mean > 0 else 0) if self.multiplies else value - mean
        self.slots[age % self.period] += gain * (departure - self.slots[age % self.period])


def plain(values, regressors, seasons, horizon):
    """After each row, from the first with a value: its level and usual error, and both forecasts for each step."""
    profiles = [Profile(1, 0, 0, 0)]
    profiles += [Profile(own, *kind) for n, own in enumerate(seasons) for kind in _PROFILES[: 2 if n else 4]]
    multiplies, memory = np.array([[own.multiplies] for own in profiles]), max(40, 4 * horizon, 3 * min(seasons or [0]))
    trend, near, far = np.zeros((3, len(profiles), len(_SMOOTHERS)))
    level, effect, certainty = trend + values[0], *np.zeros((2, regressors.shape[1]))
    usual, recent, filled, old = regressors[0].copy(), regressors[0].copy(), [], (level, trend)
    seen, since, near_error, far_error, is_signed = 0, 0, 0, 0, False

    def forecasts(level, trend, steps, age):
        factor, added = np.array([own.at(age) for own in profiles]).T[..., None]
        return (level + trend * sum(LASTING**n for n in range(1, steps + 1))) * factor + added, factor

    for age, (value, x) in enumerate(zip(values, regressors, strict=False)):
        is_signed, value, since = is_signed or value < 0, value - effect @ (x - usual), since + 1
        near_weight, far_weight, guess = weights(near * near), weights(near * far), value
        if seen:
            (mine, factor), from_far = forecasts(level, trend, 1, age), forecasts(*old, since, age)[0]
            guess, level, trend = (near_weight * mine).sum(), level + trend * LASTING, trend * LASTING
        if seen and not np.isnan(value):
            error, rate, barred = value - mine, max(1 / seen, 1 / memory), 10 * is_signed * multiplies
            bounded = np.where((GAIN < 0.6) & (seen > 8), error.clip(-2 * far, 2 * far), error)
            near += rate * (np.abs(error) + barred * near_error - near)
            far += rate * (np.abs(value - from_far) + barred * far_error - far)
            for own, said, mean in zip(profiles, (mine + bounded)[:, 2], level[:, 2], strict=True):
                if own.follows and age >= own.period:
                    own.learn(age, said, mean, own.gain)
            change = np.maximum(GAIN, 1 / (seen + 1)) * bounded * factor / np.maximum(factor**2, 0.25)
            level, trend = level + change, trend + np.maximum(TREND_GAIN, 1 / (seen + 2)) * change
            news, total = (x - recent) * (age >= 14), 1 + ((x - recent) ** 2 / (1 + certainty)).sum()
            effect += news / (1 + certainty) / total * np.clip(value - guess, -2 * near_error, 2 * near_error)
            certainty = 0.999 * certainty + news**2 / np.maximum(total - news**2 / (1 + certainty), 1)
            recent += max((near_weight * GAIN).sum(), 1 / (seen + 1)) * (x - recent)
            usual += (x - usual) / (seen + 1)
            near_error, far_error = (near_weight * near).sum(), (far_weight * far).sum()
        seen, now = seen + (not np.isnan(value)), (far_weight * level).sum()
        filled.append(guess if np.isnan(value) else value)
        for place, own in list(enumerate(profiles))[1:]:
            mean, middle = np.mean(filled[-own.period :]), age - own.period // 2
            if age == own.period - 1:
                for early, earlier in enumerate(filled):
                    own.learn(early, earlier, mean, 1)
                level[place], trend[place], old[0][place], old[1][place] = mean, 0, mean, 0
            elif age >= own.period and not own.follows:
                own.learn(middle, filled[middle], mean, max(1 / (age // own.period + 1), own.gain))
        if since == horizon:
            since, old = 0, (level.copy(), trend.copy())
        for step in range(1, horizon + 1):
            mine = forecasts(level, trend, step, age + step)[0] + effect @ (regressors[age + step] - usual)
            yield now, far_error, (weights(near * near) * mine).sum(), (weights(near * far) * mine).sum()


@pytest.mark.parametrize(("seasons", "width", "horizon"), [((), 0, 1), ((2,), 1, 5), ((3, 13), 3, 4)])
def test_each_series_is_smoothed_as_it_would_be_alone(seasons, width, horizon):
    random, lengths = np.random.default_rng(width), [47, 1, 2, 33, 29]
    starts = np.cumsum([0, *lengths])
    regressors = random.normal(size=(starts[-1] + horizon, width)).astype(np.float32)
    values = (
        20 + 5 * np.sin(np.arange(starts[-1]) * 2.1) + regressors[:-horizon].sum(1) + random.normal(size=starts[-1])
    )
    values[[5, 20, 21, 46, 50, 51]], values[30], values[70:83:3], values[95:] = np.nan, 90, 0, values[95:] - 22
    ends, steps = np.arange(starts[-1]).repeat(horizon), np.tile(np.arange(1, horizon + 1), starts[-1])
    found = smoothed(values, starts, ends, steps, (regressors[:-horizon], regressors[ends + steps]), seasons, horizon)
    got = np.c_[found.level[ends], found.far_error[ends], found.near, found.far]
    for first, last in zip([0, 47, 48, 52, 83], starts[1:], strict=True):  # one starts with two gaps
        expected = list(plain(values[first:last], regressors[first:].astype(float), seasons, horizon))
        np.testing.assert_allclose(got[first * horizon : last * horizon], expected, rtol=1e-6, atol=1e-9)
    assert not found.seen[50:52].any()
