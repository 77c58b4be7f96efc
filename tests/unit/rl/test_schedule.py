"""Which batches are in flight under `--max_staleness`, against a loop that counts micro-batches."""

from hypothesis import given
from hypothesis import strategies as st

from open_r1.rl.staleness import Schedule

SIZE = st.integers(1, 5)


def uses(batches_in_an_epoch, lifetime, accumulation_steps, steps):
    """Yield each micro-batch's step and batch, as transformers takes them."""
    step = batch = 0
    while True:
        for done in range(1, batches_in_an_epoch * lifetime + 1):
            if step == steps:
                return
            yield step, batch
            batch += done % lifetime == 0
            step += done % accumulation_steps == 0 or done == batches_in_an_epoch * lifetime


@given(SIZE, SIZE, SIZE, st.integers(1, 12), st.integers(1, 20))
def test_a_batch_starts_as_soon_as_the_bound_allows_and_is_always_used(epoch, lifetime, accumulation, bound, steps):
    schedule, used, started = Schedule(epoch, lifetime, accumulation), {}, {}
    for step, batch in uses(epoch, lifetime, accumulation, steps):
        if batch not in used:
            assert schedule.step_of(batch) == step
            assert schedule.earlier_in_its_step(batch) == sum(own[0] == step for own in used.values())
            started = dict.fromkeys(schedule.in_flight(batch, step, bound, steps), step) | started
        used.setdefault(batch, []).append(step)
    assert started.keys() == used.keys()
    for batch, own in used.items():
        assert own[-1] - started[batch] <= bound or started[batch] == own[0]
        earlier = [other[0] for other in used.values() if other[0] < started[batch]]
        assert not earlier or schedule.step_of(batch, lifetime - 1) - earlier[-1] > bound
