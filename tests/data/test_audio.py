import struct
import sys
import wave

import numpy as np
import pytest
import soundfile

from quantizer import DataError, OptionError
from tests.support.feeding import fed, model_taking
from tests.support.metadata import with_rate

STEPS = np.array([-128, -64, 0, 1, 32, 127])
SOUND = np.float32(STEPS / 128)


def pcm(path, steps=STEPS, width=2, rate=16000):
    """`steps` are of 8 bits, by frame and channel."""
    numbers = np.ravel(steps + 128 if width == 1 else steps << 8 * (width - 1)).tolist()
    with wave.open(str(path), "wb") as file:
        file.setparams((np.size(steps[0]), width, rate, 0, "NONE", ""))
        file.writeframes(b"".join(n.to_bytes(width, "little", signed=width > 1) for n in numbers))
    return path


def heard(path, shape=(1, 6), **options):
    return np.array(fed(model_taking(shape, **options), path)[0])[:, 0]


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_every_width_gives_values_from_minus_one_to_one(width, tmp_path):
    np.testing.assert_array_equal(heard(pcm(tmp_path / "a.WAV", width=width)), [[SOUND]])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not allow such a name")
def test_a_name_that_is_not_utf_8(tmp_path):
    np.testing.assert_array_equal(heard(pcm(tmp_path / "caf\udce9.wav")), [[SOUND]])


def test_floats_with_an_extensible_header_and_an_odd_chunk(tmp_path):
    header = struct.pack("<HHIIHHHHI", 0xFFFE, 1, 16000, 64000, 4, 32, 22, 32, 4)
    header += bytes.fromhex("0300000000001000800000aa00389b71")  # The GUID of floats.
    body = b"WAVEfmt \x28\0\0\0" + header + b"LIST\1\0\0\0x\0data\xff\xff\xff\xff" + SOUND.tobytes()
    (tmp_path / "a.wav").write_bytes(b"RIFF\xff\xff\xff\xff" + body)
    np.testing.assert_array_equal(heard(tmp_path), [[SOUND]])


def test_length_channels_and_type_follow_the_model(tmp_path):
    mono, stereo = pcm(tmp_path / "a.wav"), pcm(tmp_path / "b.wav", np.stack([STEPS, 0 * STEPS], 1))
    np.testing.assert_array_equal(heard(mono, (8,)), [[*SOUND, 0, 0]])
    np.testing.assert_array_equal(heard(mono, (1, 3, 1)), SOUND.reshape(2, 1, 3, 1))
    np.testing.assert_array_equal(heard(mono, (-1,)), [SOUND])
    np.testing.assert_array_equal(heard(mono, dtype="int16"), [[STEPS * 256]])
    np.testing.assert_array_equal(heard(stereo), [[SOUND / 2]])
    np.testing.assert_array_equal(heard(stereo, (1, 2, 6)), [[[SOUND, 0 * SOUND]]])


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def recorded(path, rate, seconds=1, extra=0):
    soundfile.write(path, tone(rate, seconds) + extra, rate)
    return path


def assert_is_the_tone(sound):
    np.testing.assert_allclose(np.ravel(sound)[200:-200], tone(16000)[200:-200], atol=1e-3)


@pytest.mark.parametrize("from_metadata", [False, True])
def test_recordings_at_any_rate_give_the_same_sound(from_metadata, tmp_path):
    for name, rate in (("a.wav", 8000), ("b.wav", 16000), ("c.flac", 44100), ("é d.aiff", 48000)):
        recorded(tmp_path / name, rate)
    net = model_taking((1, 16000))
    samples, stream = (
        fed(with_rate(net, 16000), tmp_path) if from_metadata else fed(net, tmp_path, sample_rate=16000)
    )
    assert len(samples) == 4
    for sample in samples:
        assert_is_the_tone(sample)
    assert "recordings: 48000 Hz, resampled to 16000 Hz" in stream.preparation


def test_what_lies_above_the_new_rate_is_filtered_out(tmp_path):
    whistle = 0.3 * np.sin(2 * np.pi * 11000 * np.arange(48000) / 48000)
    path = recorded(tmp_path / "a.wav", 48000, extra=whistle)
    assert_is_the_tone(fed(model_taking((1, 16000)), path, sample_rate=16000)[0])


def test_a_function_gets_the_resampled_sound(tmp_path):
    net, path = model_taking((1, 160, 100)), recorded(tmp_path / "a.wav", 48000)
    options = {"preprocess": lambda sound: sound[:16000].reshape(160, 100)}
    assert_is_the_tone(fed(net, path, sample_rate=16000, **options)[0])
    with pytest.raises(DataError, match=r"48000 Hz.*--sample-rate"):
        fed(net, path, **options)


@pytest.mark.parametrize(
    ("rate", "seconds", "length"), [(48000, 1, 16000), (44100, 3, 15600), (8000, 1, 16000), (16000, 1, 44100)]
)
def test_a_rate_that_may_not_be_the_models_is_refused(rate, seconds, length, tmp_path):
    with pytest.raises(DataError, match=f"recorded at {rate} Hz.*--sample-rate"):
        fed(model_taking((1, length)), recorded(tmp_path / "a.wav", rate, seconds))


@pytest.mark.parametrize(
    ("rate", "seconds", "length"), [(16000, 2, 5360), (8000, 2, 16000), (44100, 0.7, 44100)]
)
def test_a_rate_that_shows_signs_of_being_the_models_is_taken(rate, seconds, length, tmp_path):
    samples, stream = fed(model_taking((1, length)), recorded(tmp_path / "a.wav", rate, seconds))
    np.testing.assert_allclose(samples[0][0][0, :5000], tone(rate)[:5000], atol=1e-4)
    assert f"recordings: {rate} Hz, taken to be the model's rate" in stream.preparation


def test_mixed_rates_need_the_models(tmp_path):
    pcm(tmp_path / "a.wav"), pcm(tmp_path / "b.wav", rate=44100)
    with pytest.raises(DataError, match=r"b\.wav was recorded at 44100 Hz and .*a\.wav at 16000 Hz"):
        fed(model_taking((1, 6)), tmp_path)


@pytest.mark.parametrize(("rate", "cause"), [(48000, "takes 16000 Hz, not 48000"), (16, "such as 16000")])
def test_a_rate_against_the_metadata_or_in_kilohertz_is_refused(rate, cause, tmp_path):
    with pytest.raises(OptionError, match=cause):
        fed(with_rate(model_taking((1, 6)), 16000), pcm(tmp_path / "a.wav"), sample_rate=rate)


def test_a_model_of_features_needs_a_function(tmp_path):
    net, path = model_taking((1, 3, 3, 1)), pcm(tmp_path / "a.wav")
    with pytest.raises(DataError, match=r"not a waveform.*--preprocess"):
        fed(net, path)
    ((sample,),), _ = fed(net, path, preprocess=lambda sound: np.outer(sound[:3], sound[3:]))
    np.testing.assert_array_equal(sample[0, ..., 0], np.outer(SOUND[:3], SOUND[3:]))
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(DataError, match="not a valid WAV"):
        fed(net, path)
