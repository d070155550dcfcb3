import numpy as np
import pytest
from frontends.harness import check, feed_for, outputs_of, parse, run

import planish
from planish.frontends.onnx import import_onnx, operators
from planish.ops import Constant


def as_complex(x):
    return x[..., 0].astype(np.complex128) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def assert_close(got, want, tolerance=2e-6):
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


@pytest.mark.parametrize(("length", "parts"), [(1, 2), (400, 1), (2**15, 2), (1009, 2)])
def test_fixed_lengths_of_one_two_and_three_factors_and_a_large_prime(length, parts):
    model = parse(f"float[b, {length}, {parts}] x", "y = DFT(x)")
    feed = feed_for(model, (3, length, parts))
    assert_close(as_complex(run(model, feed)[0][0]), np.fft.fft(as_complex(feed["x"])))


def test_the_roots_of_a_long_transform_are_computed_in_the_run(monkeypatch):
    for length in 2**24, 2**24 + 43:
        graph = import_onnx(parse(f"float[1, {length}, 2] x", "y = DFT(x)"))
        assert sum(node.op.payload.array.nbytes for node in graph.nodes if isinstance(node.op, Constant)) < length
    monkeypatch.setattr(operators.spectra, "_LONGEST_TABLE", 100)
    test_fixed_lengths_of_one_two_and_three_factors_and_a_large_prime(400, 2)


def test_a_run_time_length_cuts_or_pads_the_signal():
    model = parse("double[n, 3, p] x, int64 length", "y = DFT <axis = 0, inverse = 1> (x, length)", opset=17)
    cases = [((5, 3, 2), 1), ((5, 3, 1), 32), ((40, 3, 2), 13), ((5003, 3, 2), 5003), ((400, 3, 1), 400)]
    feeds = [feed_for(model, *case) for case in cases]
    for feed, (y,) in zip(feeds, run(model, *feeds)):
        assert_close(as_complex(y), np.fft.ifft(as_complex(feed["x"]), feed["length"], 0), 1e-13)


@pytest.mark.parametrize("length", [7, 8, 20])
def test_the_inverse_of_a_half_spectrum(length):
    body = "y = DFT <inverse = 1, onesided = 1> (x, length)"
    model = parse("float[b, 6, 2] x", body, constants=f"int64 length = {{{length}}}")
    feed = feed_for(model, (2, 6, 2))
    assert_close(run(model, feed)[0][0][..., 0], np.fft.irfft(as_complex(feed["x"]), length))


def test_stft():
    model = parse("float[b, n, 1] x, int64 step, float[16] window", "y = STFT(x, step, window)")
    check(model, [(2, 61, 1), 5, (16,)], [(1, 16, 1), 1, (16,)])
    with pytest.raises(planish.InputError, match="15 samples is shorter than a frame of 16"):
        outputs_of(model, (1, 15, 1), 4, (16,))


def test_mel_weight_matrix():
    model = parse("int64 bands, int64 n, int64 rate, float a, float b", "y = MelWeightMatrix(bands, n, rate, a, b)")
    check(model, [80, 400, 16000, 0, 7900], [40, 33, 8000, 125, 3800])


# As PyTorch's exporter spells atan2.
PHASE = """
    re = Gather <axis = -1> (z, first) im = Gather <axis = -1> (z, second)
    slope = Div(im, re) angle = Atan(slope) up = Add(angle, pi) down = Sub(angle, pi)
    above = Greater(im, zero) left = Less(re, zero) turned = Where(above, up, down) y = Where(left, turned, angle)"""


@pytest.mark.parametrize("length", [20, 16, 15, 400])
@pytest.mark.parametrize("node", ["STFT(x, n, , n)", "DFT <onesided = 1> (x)"])
def test_a_negative_real_bin_has_the_phase_pi(node, length):
    constants = f"int64 n = {{{length}}}, int64 first = {{0}}, int64 second = {{1}}, "
    constants += "float zero = {0}, float pi = {3.14159265}"
    model = parse(f"float[b, {length}, 1] x", f"z = {node} {PHASE}", "y, im", constants=constants)
    feed = feed_for(model, (30, length, 1))
    y, im = (result.reshape(30, -1) for result in run(model, feed)[0])
    spectrum, real_bins = np.fft.rfft(feed["x"][..., 0].astype(float)), [0] if length % 2 else [0, -1]
    np.testing.assert_allclose(y[:, real_bins], np.pi * (spectrum.real[:, real_bins] < 0), atol=1e-6)
    assert np.all(abs(im[:, real_bins]) <= 1e-9 * abs(spectrum[:, real_bins]))
    assert_close(im, spectrum.imag)


@pytest.mark.parametrize("node", ["STFT(x, n, , n)", "DFT <onesided = 1> (x)"])
def test_a_bin_that_cancels_has_the_phase_0_and_silence_stays_0(node):
    constants = "int64 n = {4}, int64 first = {0}, int64 second = {1}, float zero = {0}, float pi = {3.14159265}"
    model = parse("float[b, 4, 1] x", f"z = {node} {PHASE}", "y, z", constants=constants)
    y, z = run(model, feed_for(model, np.reshape([1, 2, 4, 3, 0, 0, 0, 0], (2, 4, 1))))[0]
    assert y[0].ravel()[-1] == 0
    assert abs(z[0].ravel()[-2:]).max() < 1e-8
    assert not z[1].any()
