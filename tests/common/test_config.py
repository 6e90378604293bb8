import numpy as np
import pytest

from fedcip_common.config.models import Config, load_config
from fedcip_common.config.schedule import Schedule, cohort_size, shares
from fedcip_common.errors import InputError


def load(tmp_path, text):
    (tmp_path / "settings.toml").write_text(text)
    return load_config(tmp_path / "settings.toml")


def test_every_key_has_a_default(tmp_path):
    assert load(tmp_path, "") == Config()
    assert Config().federation.clients[:2] == ("client-00", "client-01")


def test_a_file_from_notepad_is_read(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbf[federation]\r\n\r\nrounds = 7\r\nfraction = 1\r\n")
    assert load_config(tmp_path / "a.toml").federation.rounds == 7


def test_paths_are_relative_to_the_file(tmp_path):
    task = load(tmp_path, '[task]\ndataset = "data/x.npz"\nmodel = "mine:build"').task
    assert (task.dataset, task.import_path) == (str(tmp_path / "data" / "x.npz"), [str(tmp_path)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[federation]\nrouds = 3", "nearest is federation.rounds"),
        ("[federation]\ncycle_rounds = 3", "nearest is federation.cycle-rounds"),
        ("[training]\nlr = 0.1", "nearest is training.learning-rate"),
        ("[task]\nepochs = 3", "nearest is training.epochs"),
        ("[Federation]\nrounds = 3", "nearest is federation"),
        ("rounds = 3", "nearest is federation.rounds"),
        ("task = 3", "task: should be a table"),
        ("[federation]\nrounds = 0", "federation.rounds: should be greater than or equal to 1, not 0"),
        ("[federation]\nrounds = true", "federation.rounds: should be a valid integer"),
        ("[federation]\nfraction = 1.5", "federation.fraction"),
        ("[federation]\nclients = 4\nfraction = 0.5", "cohort of 2"),
        ('[evaluation]\nmonitor = "f1"', "one of the metrics"),
        ('[evaluation]\nmetrics = ["kappa"]\npatience = 2', "monitor-mode"),
        ('[evaluation]\nmetrics = ["<b>"]', "its own name"),
        ("[federation]\nclients = 2", "from 3 to 10,000 clients"),
        ("[federation]\nclients = 1000000000", "from 3 to 10,000 clients"),
        ("[federation]\nclients = 1000\nrounds = 1000", "stay exact"),
        ('[federation]\nclients = ["a", "b", "A"]', "listed 2 times"),
        ('[federation]\nclients = ["a", "b", "../c"]', "cannot name a client"),
        ("[training]\nlearning-rate = nan", "training.learning-rate"),
        ('[training]\ndevice = "gpu"', "auto, cpu, cuda"),
        ('[task]\npartition = "random"', "'iid', 'labels' or 'dirichlet'"),
        ("[watermark]\nalpha = 0.05", "both alpha and beta"),
        ("[federation\n", "not TOML"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    with pytest.raises(InputError) as error:
        load(tmp_path, text)
    assert message in str(error.value)


def test_all_problems_are_listed_at_once(tmp_path):
    with pytest.raises(InputError, match=r"(?s)federation.rounds.*training.epochs"):
        load(tmp_path, "[federation]\nrounds = -1\n[training]\nepochs = 0")


def test_a_cycles_last_round_writes_the_next_cycles_mark():
    assert [Schedule(7, 3).mark_written_in(number) for number in range(1, 8)] == [1, 1, 2, 2, 2, 3, 4]


def test_cohorts_are_not_enlarged_by_rounding():
    assert [cohort_size(0.07, 100), cohort_size(0.5, 5), cohort_size(0.3, 10)] == [7, 3, 3]


@pytest.mark.parametrize("seed", range(20))
def test_shares_sum_to_one_and_none_exceeds_a_half(seed):
    rng = np.random.default_rng(seed)
    samples = {str(index): int(10 ** rng.uniform(0, 6)) for index in range(rng.integers(3, 8))}
    result = shares(samples)
    assert sum(result.values()) == pytest.approx(1)
    assert all(0 < share <= 0.5 for share in result.values())
    assert sorted(samples, key=samples.get) == sorted(samples, key=lambda name: (result[name], samples[name]))
