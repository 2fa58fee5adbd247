"""Operators on signals: TFLite Micro's audio front end, with its integer rounding, and Fourier transforms of floats.

The front end leads from a window of 16-bit samples to log mel features. A complex64 is held as the uint64 with the
same bytes, so operators that only move elements need not know of it.
"""

import math

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.fourier import fourier
from tilewright.graph.operators import pad, reduction, reshape
from tilewright.graph.operators.elementwise import elementwise, saturated
from tilewright.importers.tflite.call import Call, converts
from tilewright.tensor import Array, DType, Expr, Operand, Reduce, Tensor, te

_I16, _I32, _U32, _U64 = DType.INT16, DType.INT32, DType.UINT32, DType.UINT64
_SHIFTS, _FACTORS = range(32), range(2**31)


def _bit_length(x: Expr) -> Expr:
    return (x.dtype.bits - te.leading_zeros(x)).astype(_I32)


@converts("SignalWindow")
def _window(call: Call) -> Tensor:
    shift, samples, weights = call.custom_integer("shift", _SHIFTS), call.typed(0, _I16), call.typed(1, _I16, [None])
    return elementwise(lambda x, w: saturated(x.astype(_I32) * w.astype(_I32) >> shift, _I16), samples, weights)


@converts("SignalFftAutoScale")
def _auto_scale(call: Call) -> list[Tensor]:
    x = call.typed(0, _I16, [None])
    peak = reduction.reduce(x, [0], lambda v, over: te.max(abs(v.astype(_I32)), over), keep=False)
    bits = call.emit(elementwise(lambda v: te.select(v > 0, te.maximum(15 - _bit_length(v), 0), 0), peak, name="bits"))
    return [elementwise(lambda v, n: v.astype(_I32) << n, x, bits, dtype=_I16), bits]


def _rounded(product: Expr) -> Expr:
    return (product + (1 << 14) >> 15).astype(_I16).astype(_I32)


def _twiddles(angles: Array) -> Array:
    return np.asarray(np.floor(0.5 + 32767 * np.stack([np.cos(angles), np.sin(angles)], axis=-1)), np.int32)


def _turned(real: Expr, imaginary: Expr, cos: Expr, sin: Expr, part: Expr) -> Expr:
    return _rounded(te.select(part < 1, real * cos - imaginary * sin, real * sin + imaginary * cos))


def _merged(call: Call, spectra: Tensor, radix: int) -> Tensor:
    """One pass of KISS FFT: spectra of (row, group, bin, part) are divided by `radix`, and merged in such groups."""
    rows, groups, bins, _ = spectra.shape
    merged = groups // radix
    turns = _twiddles(-2 * np.pi * np.outer(range(radix), range(bins)) / (radix * bins))
    turns[0] = 1 << 15, 0  # the first of a butterfly's inputs is not multiplied
    roots = np.round(np.exp(-2j * np.pi * np.outer(range(radix), range(radix)) / radix))
    twiddles = call.table(turns)
    signs = call.table(np.array([[roots.real, -roots.imag], [roots.imag, roots.real]], np.int32))

    def term(row: Expr, j: Expr, group: Expr, k: Expr, part: Expr) -> Expr:
        real, imaginary = (
            _rounded(spectra[row, j * merged + group, k, p].astype(_I32) * (32767 // radix)) for p in (0, 1)
        )
        return _turned(real, imaginary, twiddles[j, k, 0], twiddles[j, k, 1], part)

    terms = te.compute((rows, radix, merged, bins, 2), term, "twiddled")

    def butterfly(row: Expr, group: Expr, q: Expr, k: Expr, part: Expr) -> Reduce:
        j, p = te.axis(radix, "j"), te.axis(2, "p")
        return te.sum(terms[row, j, group, k, p] * signs[part, p, q, j], (j, p))

    sums = te.compute((rows, merged, radix, bins, 2), butterfly, "butterfly")
    return call.emit(reshape(elementwise(lambda v: v, sums, dtype=_I16), (rows, merged, radix * bins, 2)))


@converts("SignalRfft")
def _real_fft(call: Call) -> Tensor:
    """Pairs of samples are transformed as complex numbers, and the two spectra are then told apart."""
    x, length = call.typed(0, _I16), call.custom_integer("fft_length", range(4, 2**16 + 1))
    if length.bit_count() != 1 or not x.size or not x.rank or x.shape[-1] > length:
        raise UnsupportedModel(f"its length {length} must be a power of two, and no shorter than its input")
    half = length // 2
    spectra = reshape(pad(reshape(x, (-1, x.shape[-1])), (0, 0), (0, length - x.shape[-1])), (-1, half, 1, 2))
    while spectra.shape[1] > 1:
        spectra = _merged(call, spectra, 4 if spectra.shape[1].bit_length() % 2 else 2)
    twiddles = call.table(_twiddles(-np.pi * (np.arange(half // 2 + 1) / half + 0.5)))

    def value(row: Expr, place: Expr, part: Expr) -> Expr:
        def halved(k: Expr, p: int, sign: int = 1) -> Expr:
            return _rounded((spectra[row, 0, k, p] * sign).astype(_I32) * 16383)

        k, lower = te.minimum(place, half - place), place < half // 2
        own, mirrored = (halved(k, 0), halved(k, 1)), (halved((half - k) % half, 0), halved((half - k) % half, 1, -1))
        even = te.select(part < 1, own[0] + mirrored[0], own[1] + mirrored[1]).astype(_I16).astype(_I32)
        real, imaginary = ((a - b).astype(_I16).astype(_I32) for a, b in zip(own, mirrored, strict=True))
        odd = _turned(real, imaginary, twiddles[k, 0], twiddles[k, 1], part)
        inner = te.select(lower, even + odd, te.select(part < 1, even - odd, odd - even)) >> 1
        outer = te.select(part < 1, te.select(lower, own[0] + own[1], own[0] - own[1]), 0)
        return te.select(k < 1, outer, inner).astype(_I16)

    return reshape(te.compute((spectra.shape[0], half + 1, 2), value, "spectrum"), (*x.shape[:-1], length + 2))


@converts("SignalEnergy")
def _energy(call: Call) -> Tensor:
    x = reshape(call.typed(0, _I16, [None]), (-1, 2))
    start, end = (call.custom_integer(name, range(x.shape[0] + 1)) for name in ("start_index", "end_index"))

    def value(k: Expr) -> Expr:
        real, imaginary = (x[k, part].astype(_I32) for part in (0, 1))
        return te.select((k >= start) & (k < end), real * real + imaginary * imaginary, 0).astype(_U32)

    return te.compute(x.shape[:1], value, "energy")


@converts("SignalFilterBank")
def _filter_bank(call: Call) -> Tensor:
    """A channel takes its own band's bins by their weights, and the band before by what is left of theirs."""
    x, channels = call.typed(0, _U32, [None]), call.custom_integer("num_channels", range(1, 2**10))
    bins, weights = int(x.count), np.array(call.integers(1), np.int64)
    rests = np.array(call.integers(2, weights.size), np.int64)
    bands = list(zip(*(call.integers(position, channels + 1) for position in (3, 4, 5)), strict=True))
    if bins > 2**16 or not all(min(b) >= 0 and b[0] + b[2] <= bins and b[1] + b[2] <= weights.size for b in bands):
        raise UserError("its bands lie outside its input or its weights")
    firsts = [min(bands[k][0], bands[k + 1][0]) for k in range(channels)]
    reach = max(1, *(bands[k + j][0] + bands[k + j][2] - firsts[k] for k in range(channels) for j in (0, 1)))
    firsts = [min(first, bins - reach) for first in firsts]
    filters = np.zeros((channels, reach), np.int32)
    for k, first in enumerate(firsts):
        for (start, offset, width), source in ((bands[k], rests), (bands[k + 1], weights)):
            filters[k, start - first : start - first + width] += source[offset : offset + width]
    starts, table, r = call.table(np.array(firsts, np.int32)), call.table(filters), te.axis(reach)

    def value(k: Expr) -> Reduce:
        return te.sum(x[te.checked(starts[k] + r, bins)].astype(_U64) * table[k, r].astype(_U64), r)

    return te.compute([channels], value, "filter")


@converts("SignalFilterBankSquareRoot")
def _square_root(call: Call) -> Tensor:
    """The nearest whole root, which stays within 16 bits for a number within 32."""

    def root(x: Expr) -> Expr:
        guess = te.minimum(te.sqrt(x.astype(DType.FLOAT64)), 2**32 - 1).astype(_U64)
        below = te.select(guess * guess > x, guess - 1, guess)
        nearest = below + (x - below * below > below).astype(_U64)
        held = te.minimum(nearest, te.select(x < 2**32, te.const(0xFFFF, _U64), 0xFFFFFFFF))
        return held.astype(_U32) >> (call.scalar(1).astype(_U32) & 31)

    return elementwise(root, call.typed(0, _U64))


@converts("SignalFilterBankSpectralSubtraction")
def _spectral_subtraction(call: Call) -> list[Tensor]:
    """Each channel less a running estimate of its noise, and that estimate."""
    x = call.typed(0, _U32, [None])
    extra, unit = (call.custom_integer(name, _SHIFTS) for name in ("smoothing_bits", "spectral_subtraction_bits"))
    before, clamps = call.own_state(np.zeros(x.shape, np.uint32)), call.custom_integer("clamping", range(2))

    def share(value: Expr, k: Expr, name: str) -> Expr:
        even, odd = (te.const(call.custom_integer(prefix + name, _FACTORS), _U64) for prefix in ("", "alternate_"))
        return value.astype(_U64) * te.select((k % 2).equal(0), even, odd)

    def estimate(k: Expr) -> Expr:
        blend = share(x[k] << extra, k, "smoothing") + share(before[k], k, "one_minus_smoothing")
        smooth = (blend >> unit).astype(_U32)
        return te.minimum(smooth, x[k] << extra) if clamps else smooth

    def cleaned(v: Expr, level: Expr) -> Expr:
        floor = (v.astype(_U64) * call.custom_integer("min_signal_remaining", _FACTORS) >> unit).astype(_U32)
        return te.maximum((v << extra) - te.minimum(level, v << extra) >> extra, floor)

    call.assigned[None] = noise = call.emit(te.compute(x.shape, estimate, "noise"))
    return [elementwise(cleaned, x, noise), noise]


def _leading_fraction(x: Expr, bits: int) -> Expr:
    """The `bits` bits that follow the highest one."""
    return (x << te.leading_zeros(x | 1) >> 31 - bits).astype(_I32) & (1 << bits) - 1


@converts("SignalPCAN")
def _gain_control(call: Call) -> Tensor:
    """The gain is a parabola for each octave of the noise. The signal-to-noise ratio s then gives s²/4, or s - 1."""
    x, table = call.typed(0, _U32, [None]), call.typed(2, _I16, [None])
    shift = call.custom_integer("snr_shift", range(64))

    def entry(index: Operand) -> Expr:
        return table[te.checked(te.maximum(index, 0), int(table.count))].astype(_I32)

    def value(signal: Expr, noise: Expr) -> Expr:
        first, fraction = 4 * _bit_length(noise) - 6, _leading_fraction(noise, 10)
        slope = (entry(first + 2) * fraction >> 5) + (entry(first + 1) << 5)
        curved = (entry(first) + (slope * fraction + (1 << 14) >> 15)).astype(_I16).astype(_I32)
        gain = te.select(noise > 2, curved, entry(te.minimum(noise, 2).astype(_I32))).astype(_U32)
        ratio = (signal.astype(_U64) * gain.astype(_U64) >> shift).astype(_U32)
        return te.select(ratio < 2 << 12, ratio * ratio >> 20, (ratio >> 6) - 64)

    return elementwise(value, x, call.typed(1, _U32, x.shape))


@converts("SignalFilterBankLog")
def _log(call: Call) -> Tensor:
    """log2 in 16 fractional bits: the octave, the fraction itself, and a table of what that misses."""
    correction = call.custom_integer("input_correction_bits", _SHIFTS)
    scale = call.custom_integer("output_scale", _FACTORS)
    fractions = np.arange(129) / 128
    missed = call.table(np.rint(65536 * (np.log2(1 + fractions) - fractions)).astype(np.int16))

    def value(x: Expr) -> Expr:
        x <<= correction
        fraction = _leading_fraction(x, 16)
        segment = te.checked(fraction >> 9, 128)
        start, end = (missed[index].astype(_I32) for index in (segment, segment + 1))
        log2 = (_bit_length(x) - 1 << 16) + fraction + start + ((end - start) * (fraction & 511) >> 16)
        natural = (log2.astype(_U64) * round(math.log(2) * 65536) + 32768 >> 16).astype(_U32)
        return te.select(x > 1, te.minimum(natural * scale + 32768 >> 16, 32767), 0)

    return elementwise(value, call.typed(0, _U32), dtype=_I16)


@converts("RFFT2D")
def _real_fourier(call: Call) -> Tensor:
    x, (height, width) = call.typed(0, DType.FLOAT32), call.integers(1, 2)
    if x.rank < 2 or max(height, width) > 1 << 24:
        raise UserError(f"cannot transform {list(x.shape)} with lengths {height} and {width}")
    parts, rank = reshape(x, (*x.shape, 1)), x.rank
    parts = fourier(call.builder, call.name, parts, rank - 1, width, inverse=False, onesided=True)
    if (height, x.shape[-2]) != (1, 1):
        parts = fourier(call.builder, call.name, parts, rank - 2, height, inverse=False, onesided=False)

    def packed(*i: Expr) -> Expr:
        real, imaginary = (parts[*i, k].bitcast(DType.UINT32).astype(DType.UINT64) for k in (0, 1))
        return real | imaginary << 32

    return te.compute(parts.shape[:-1], packed, "complex")


@converts("REAL", "IMAG", "COMPLEX_ABS")
def _of_complex(call: Call) -> Tensor:
    def value(packed: Expr) -> Expr:
        real, imaginary = (bits.astype(DType.UINT32).bitcast(DType.FLOAT32) for bits in (packed, packed >> 32))
        a, b = real.astype(DType.FLOAT64), imaginary.astype(DType.FLOAT64)
        return {"REAL": real, "IMAG": imaginary, "COMPLEX_ABS": te.sqrt(a * a + b * b)}[call.op_type]

    return elementwise(value, call.typed(0, DType.UINT64), dtype=DType.FLOAT32)
