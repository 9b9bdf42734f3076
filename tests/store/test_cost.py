import pytest

from kvstore.cost import CostModel, LinearFit, Meter, Savings, attention_pairs

WORKED = CostModel(a=1, b=1 / 1024)


def test_a_high_hit_rate_can_save_almost_nothing():
    savings = Savings()
    for tokens, reused in [(128, 16)] * 90 + [(8192, 0)] * 10:
        savings.add(WORKED, tokens, reused)
    hits, reuse, saved = savings.rates().values()
    assert (f"{hits:.2%}", f"{reuse:.2%}", f"{saved:.3%}") == ("90.00%", "1.54%", "0.344%")


def test_the_suffix_still_attends_to_the_cached_prefix():
    assert WORKED.prefill(8192, 4096) == 28_674
    assert WORKED.prefill(4096) == 12_290


def test_a_fetch_counts_only_where_it_is_quicker():
    fast, slow = CostModel(a=1e-3, fetch=1e-5), CostModel(a=1e-3, fetch=1e-2)
    assert fast.service(1000, remote=992) == pytest.approx((0.00992, 0, 0.008, 992))
    assert slow.service(1000, remote=992) == pytest.approx((0, 0, 1.0, 0))


def test_only_what_the_engine_lacks_is_loaded_and_only_what_the_store_lacks_is_fetched():
    costs = CostModel(a=100, load=2, fetch=3)
    assert costs.service(100, in_engine=40, stored=10, remote=90) == (3 * 80, 2 * 50, 1000, 90)


def test_the_meter_recovers_costs_and_follows_a_slowdown():
    meter, true = Meter(), CostModel(a=3e-5, b=1e-9, overhead=6e-3)
    steps = [(2, 0), (2048, 0), (16384, 14336)]

    def observe(slowdown, **options):
        for tokens, cached in steps:
            seconds = slowdown * (true.overhead + true.prefill(tokens, cached))
            meter.observe_step(tokens - cached, attention_pairs(tokens, cached), seconds, **options)

    observe(1, lasting=True)
    assert meter.costs().prefill(8192) == pytest.approx(true.prefill(8192), rel=1e-3)
    for _ in range(50):
        observe(2)
    assert meter.costs().prefill(8192) == pytest.approx(2 * true.prefill(8192), rel=0.15)


def test_noise_never_makes_a_cost_negative():
    fit = LinearFit(2)
    fit.observe((1, 1), 0.002)
    fit.observe((100, 1), 0.001)
    assert fit.coefficients() == [0, pytest.approx(0.0012, rel=0.01)]
