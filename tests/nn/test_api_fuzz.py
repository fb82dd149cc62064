from collections import Counter

from api_fuzzer import fuzz


def test_spoilt_calls_give_a_result_or_a_clear_error():
    outcomes = Counter()
    for seed in range(60):
        fuzz(seed, outcomes)
    assert min(outcomes["accepted"], outcomes["refused"]) > 400
    assert outcomes["compared"] > 40
