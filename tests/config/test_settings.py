import numpy as np
import pytest

import input_pipeline as ip
from tests.stores import config_for, names_in, write_store


def test_the_bundled_config_is_the_recipes_defaults_and_each_load_is_new():
    config = ip.load_config("speech")
    assert config == ip.SpeechConfig()
    config.batch.frame_budget = 1
    assert ip.load_config("speech").batch.frame_budget == 40_000


def test_a_misspelt_field_is_refused_as_it_is_set():
    with pytest.raises(
        ip.ConfigError, match=r"no setting 'frame_budjet'\. Did you mean frame_budget"
    ):
        ip.SpeechConfig().batch.frame_budjet = 1


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("seed", -1, "config.seed=-1 is out of range"),
        ("seed", True, "must be a whole number"),
        ("shuffle", "no", "must be True or False"),
        ("batch", {"size": 4}, "must be a BatchConfig"),
        ("batch__frame_budget", 1.5, "must be a whole number"),
        ("batch__size", 4, "exactly one of them must be above 0"),
        ("batch__remainder", "keep", "must be one of fill, pad, drop"),
        ("batch__frame_edges", (8, 0), "frame_edges=.8, 0. is out of range"),
        ("loader__prefetch_bytes", "plenty", "prefetch_bytes='plenty' is not a size"),
        ("sources", {}, "no source with a weight above 0"),
        ("sources", {"a": "data"}, "config.sources.a='data' is not valid"),
        ("sources__sample__weight", float("nan"), "config.sources.sample.weight=nan"),
        ("sources__sample__path", "", "needs either a path or a source"),
        ("sources__sample__format", "melz", "Did you mean mels"),
    ],
    ids=str,
)
def test_a_bad_value_gives_one_line_that_names_it(name, value, message):
    with pytest.raises(ip.ConfigError, match=message) as caught:
        ip.build(config_for(**{name: value}))
    assert "\n" not in str(caught.value)


def test_numbers_may_come_from_numpy_or_as_whole_floats_and_later_changes_do_nothing(tmp_path):
    store = write_store(tmp_path, [8] * 20)
    config = config_for(store, seed=np.int64(3), batch__frame_budget=6.4e1)
    pipeline = ip.build(config)
    config.seed, config.num_epochs = 4, 1
    plain = ip.build(config_for(store, seed=3, batch__frame_budget=64))
    assert names_in(pipeline, 7) == names_in(plain, 7)
    assert pipeline.to_numpy().get_state() == plain.to_numpy().get_state()


def test_build_takes_only_a_config():
    with pytest.raises(ip.ConfigError, match=r"ip\.load_config"):
        ip.build("speech")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no such config file. Give a file, or one of: .*speech"),
        ("x = 1", "it has no get_config"),
        ("def get_config():\n  pass", "returned NoneType"),
        ("def get_config(:", "SyntaxError"),
        ("def get_config():\n  return 1 / 0", ":2: ZeroDivisionError"),
    ],
)
def test_a_faulty_config_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "mine.py").write_text(text)
    with pytest.raises(ip.ConfigError, match=f"mine.py.*{message}"):
        ip.load_config(tmp_path / "mine.py")
