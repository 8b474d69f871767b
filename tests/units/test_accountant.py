"""The accounts agree with an independent accountant, and the noise is what they assume."""

import dp_accounting as dp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedling.errors import PrivacyError
from fedling.plan.privacy import Budget
from fedling.privacy.accountant import ORDERS, Bound, cost_of, epsilon_of, noise_within
from fedling.privacy.allowance import Allowance
from fedling.privacy.gaussian import Gaussian
from fedling.privacy.ledger import LEDGER_FILES, Ledger
from fedling.privacy.randomness import poisson_sample
from fedling.protocol.messages import Task


def steps_of(noise, rate, steps):
    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)


@settings(max_examples=25)
@given(
    noise=st.floats(0.6, 30),
    rate=st.floats(-4, 0).map(lambda power: 10**power),
    steps=st.integers(1, 20_000),
    delta=st.sampled_from([1e-3, 1e-5, 1e-9]),
)
def test_epsilon_matches_dp_accounting(noise, rate, steps, delta):
    theirs = dp.rdp.RdpAccountant(ORDERS).compose(steps_of(noise, rate, steps)).get_epsilon(delta)
    ours = epsilon_of(steps * cost_of(noise, rate), delta)
    # At fractional orders dp-accounting gives a bound, which is loose where epsilon is large.
    assert ours <= theirs * 1.001 + 1e-3
    assert theirs > 20 or ours == pytest.approx(theirs, rel=0.02, abs=0.01)


def test_whole_orders_match_to_rounding():
    whole = np.rint(ORDERS) == ORDERS
    accountant = dp.rdp.RdpAccountant(ORDERS[whole]).compose(steps_of(4, 0.02, 1))
    np.testing.assert_allclose(cost_of(4, 0.02)[whole], accountant.rdp, 1e-7)


@pytest.mark.parametrize(("noise", "rate", "steps"), [(0.8, 0.005, 2400), (2, 0.034, 1200)])
def test_it_never_claims_less_than_the_exact_distribution_of_losses(noise, rate, steps):
    exact = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    exact = exact.compose(steps_of(noise, rate, steps)).get_epsilon(1e-5)
    assert exact < epsilon_of(steps * cost_of(noise, rate), 1e-5) < 1.25 * exact


@given(epsilon=st.floats(0.05, 50), steps=st.integers(1, 10**5), rate=st.floats(1e-3, 1))
@settings(max_examples=15)
def test_calibrated_noise_uses_the_budget(epsilon, steps, rate):
    noise = noise_within([Bound(Budget(epsilon))], steps, rate)
    assert 0.99 * epsilon < epsilon_of(steps * cost_of(noise, rate), 1e-5) <= epsilon


def test_the_noise_is_normal_and_independent():
    values = Gaussian(bytes(32)).draw((200_001,), 2.5)
    assert stats.kstest(values / 2.5, "norm").pvalue > 0.01
    assert np.abs(values).max() > 4 * 2.5
    for gap in (1, 2**14, 2**15):
        assert abs(np.corrcoef(values[gap:] ** 2, values[:-gap] ** 2)[0, 1]) < 0.01


def test_each_sample_is_drawn_by_itself():
    draws = [poisson_sample(50, 0.2) for _ in range(4000)]
    assert all(len(set(rows)) == len(rows) for rows in draws)
    assert np.var([len(rows) for rows in draws]) == pytest.approx(50 * 0.2 * 0.8, rel=0.15)
    np.testing.assert_allclose(np.bincount(np.concatenate(draws)) / 4000, 0.2, atol=0.04)


@pytest.fixture
def ledger(tmp_path):
    (ledger := Ledger(tmp_path)).begin()
    return ledger


def take_part(allowance, rounds, last, steps=lambda _: 20, samples=lambda _: 5000):
    for number in rounds:
        task = Task(number, b"", steps(number), 0.1, None, 0, rounds_left=last - number)
        allowance.charge(task, dose := allowance.dose(task, samples(number), 50))
        yield task, dose


def test_uneven_tasks_use_nearly_all_and_add_up_as_dp_accounting_says(ledger):
    allowance, theirs = Allowance(ledger, b"a", Budget(3)), dp.rdp.RdpAccountant()
    for task, dose in take_part(allowance, [1, 2, 3, 7, 8, 10], 10, lambda n: 5 + 37 * n % 60):
        theirs.compose(steps_of(dose.noise, dose.rate, task.steps))
        theirs.compose(dp.GaussianDpEvent(dose.count_noise))
    assert 2.98 < allowance.spending().epsilon <= 3
    assert theirs.get_epsilon(1e-5) == pytest.approx(3, rel=0.02)
    with pytest.raises(PrivacyError, match="budget for this job is spent"):
        list(take_part(allowance, [11], 11))


def test_a_long_job_reaches_its_last_round(ledger):
    allowance = Allowance(ledger, b"a", Budget(3))
    assert len(list(take_part(allowance, range(1, 201), 200))) == 200
    assert 2.99 < allowance.spending().epsilon <= 3


def test_a_device_that_is_seldom_asked_still_uses_most(ledger):
    allowance = Allowance(ledger, b"a", Budget(3))
    list(take_part(allowance, range(3, 100, 10), 100))
    assert 2.75 < allowance.spending().epsilon <= 3


def test_the_count_is_noisy_and_follows_data_that_grows(ledger):
    allowance = Allowance(ledger, b"a", Budget(1))
    tasks = take_part(allowance, range(1, 7), 6, samples=lambda n: 5000 if n < 4 else 50_000)
    counts = [dose.samples for _, dose in tasks]
    assert counts == pytest.approx([5000] * 3 + [50_000] * 3, rel=0.1)
    task = Task(1, b"", 20, 0.1, None, 0)
    fresh = Allowance(ledger, b"b", Budget(1))
    assert len({fresh.dose(task, 5000, 50).samples for _ in range(8)}) > 3


def test_the_owners_limit_holds_through_jobs(ledger):
    def job(name):
        allowance = Allowance(ledger, name, Budget(3), limit=Budget(3.2))
        list(take_part(allowance, range(1, 4), 3))
        return allowance.spending()

    first, second = job(b"a"), job(b"b")
    assert first.epsilon == first.total == pytest.approx(3, rel=0.01)
    assert second.epsilon < 3 < 3.19 < second.total <= 3.2
    with pytest.raises(PrivacyError, match="owner's limit"):
        job(b"c")


def test_a_task_that_is_done_twice_pays_twice_and_not_past_the_budget(ledger):
    allowance = Allowance(ledger, b"a", Budget(3))
    ((task, dose),) = take_part(allowance, [1], 1)
    with pytest.raises(PrivacyError, match="spent"):
        allowance.charge(task, dose)


@pytest.mark.parametrize(
    "harm", [lambda f: f.unlink(), lambda f: f.write_bytes(f.read_bytes()[:-9])]
)
def test_one_copy_of_the_ledger_will_do_and_none_stops_the_device(ledger, tmp_path, harm):
    allowance = Allowance(ledger, b"a", Budget(3))
    list(take_part(allowance, [1], 2))
    before = allowance.spending()
    harm(tmp_path / LEDGER_FILES[0])
    assert allowance.spending() == before
    harm(tmp_path / LEDGER_FILES[1])
    with pytest.raises(PrivacyError, match="ledger is damaged or gone"):
        list(take_part(allowance, [2], 2))


def test_moving_an_old_copy_of_a_ledger_refunds_nothing(ledger):
    allowance = Allowance(ledger, b"a", Budget(3))
    list(take_part(allowance, [1], 3))
    old = ledger.accounts()
    list(take_part(allowance, [2], 3))
    before = allowance.spending()
    ledger.adopt(old | {b"b": old[b"a"]})
    after = allowance.spending()
    assert before.epsilon == after.epsilon < after.total
