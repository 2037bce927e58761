import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fogorch.errors import InputError
from fogorch.learning import profiling
from fogorch.learning.estimator.evidence import Hearsay, Samples
from fogorch.learning.estimator.summaries import DAY, HOUR, WEEK
from fogorch.learning.messages import Update
from fogorch.learning.profiles import Profile
from tests.support.learners import wavy

NAMES = Profile("shop", "web", "basis", identity="web")


def heard(seed, scale=1, length=2 * DAY):
    return profiling.from_samples(Samples(scale * wavy(seed, length), length))


def test_a_profile_keeps_the_hour_of_a_peak_by_the_calendar_and_says_which_hours_it_has_not_seen():
    series = wavy(0, 6 * HOUR)
    series[HOUR + 3, 1] = 1e9
    found = profiling.read(
        profiling.written(profiling.from_samples(Samples(series, 5 * DAY + 10 * HOUR)), NAMES)
    )
    assert np.flatnonzero(np.isfinite(found.hours[1])).tolist() == [4, 5, 6, 7, 8, 9]
    assert (np.nanargmax(found.hours[1]), np.nanmax(found.hours[1])) == (5, 1e9)
    assert np.isnan(found.stats[2:]).all()


def test_pooling_gives_the_figures_of_all_samples_together():
    both = np.vstack([wavy(0), 3 * wavy(1)])[:, :2]
    found = profiling.pooled([heard(0), heard(1, 3)])
    np.testing.assert_allclose(found.stats[:2, :3].T, [both.mean(axis=0), both.std(axis=0), both.max(axis=0)])
    assert found.services == 2


@given(st.lists(st.floats(0.5, 2), min_size=1, max_size=9), st.data())
def test_liars_who_are_no_majority_take_no_figure_below_every_honest_one(scales, data):
    honest = [heard(0, scale, 6 * HOUR) for scale in scales]
    claim = st.sampled_from([0, 1e-3, 1, 1e6])
    liars = [
        Hearsay(
            honest[0].stats * [data.draw(claim), data.draw(claim), data.draw(claim), 28],
            honest[0].hours * data.draw(claim),
            1e9,
        )
        for _ in range(data.draw(st.integers(1, len(honest))))
    ]
    found, least = profiling.screened([*liars, *honest], profiling.NODE_VOICE), honest[np.argmin(scales)]
    assert (found.stats[:2, :3] >= least.stats[:2, :3] * (1 - 1e-6)).all()
    assert not (found.hours < least.hours * (1 - 1e-6)).any()
    assert (found.samples, found.services <= 3 * sum(each.services for each in honest)) == (6 * HOUR, True)


def test_one_voice_among_many_cannot_raise_a_figure_without_bound():
    found = profiling.screened([heard(0), heard(1), heard(2, 1e6)], profiling.ZONE_VOICE)
    assert found.stats[1, 2] < 4.5 * heard(0).stats[1, 2]


def test_the_fleet_hears_only_news():
    zones = [profiling.shared([{"web": heard(seed)}], 2) for seed in range(3)]
    first = profiling.of_fleet(zones, ())
    assert (
        profiling.of_fleet([profiling.shared([{"web": heard(seed + 5)}], 2) for seed in range(3)], first)
        is None
    )
    assert profiling.of_fleet([*zones[:2], profiling.shared([{"web": heard(9, 3)}], 2)], first)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Profile("", "", "", hours={"cpu": b"short"}), "24 hours"),
        (lambda: Profile("", "", "", services=-1), "no machine has"),
        (lambda: Profile("", "", "", identity="x" * 65), "64 characters"),
        (lambda: Update(1, "", profiles=(NAMES,) * 129), "128 profiles"),
    ],
)
def test_nonsense_is_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_a_profile_with_gaps_and_boasts_is_read_as_far_as_it_makes_sense():
    found = profiling.read(
        Profile("", "", "", 2**32 - 1, {"cpu": 1, "gold": 1}, {"cpu": 0}, {"cpu": 2, "memory": 5})
    )
    assert (found.samples, np.isfinite(found.stats).all(axis=1).tolist()) == (
        WEEK,
        [True, False, False, False, False],
    )


def test_the_largest_figures_that_a_peer_may_send_can_be_merged_and_passed_on():
    sent = [
        Profile("", "", "", 9, {"cpu": mean}, {"cpu": 1e16}, {"cpu": 1e16}, identity="web")
        for mean in (0, 1e16)
    ]
    assert profiling.shared([profiling.of_sender(sent)], 2)[0].spread == {"cpu": 1e16}


def test_a_sender_with_many_identities_crowds_out_no_other():
    flood = {f"{number:03}": heard(0)._replace(services=9) for number in range(128)}
    assert "web" in {each.identity for each in profiling.shared([flood, {"web": heard(1, length=HOUR)}], 2)}
