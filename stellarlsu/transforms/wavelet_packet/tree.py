"""The wavelet packet decomposition of many signals, with sub-bands in frequency order."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
lazy import pywt

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel
from stellarlsu.transforms.wavelet_packet.filters import get_filter_bank, resolve_extension

# The fraction of a basis function's energy that defines its span.
_SPAN_ENERGY_FRACTION = 0.95


@kernel
def _decompose_rows(
    signals: Array,
    filters: Array,
    levels: Array,
    boundaries: Array,
    signs: Array,
    node_order: Array,
    nodes: Array,
    phases: Array,
    coefficients: Array,
) -> None:
    """Decompose one signal at a time, so that the scratch arrays stay in the cache.

    At each level, the extended nodes are concatenated and split into even and odd samples. One
    polyphase convolution then filters all nodes; outputs that straddle two nodes are never read.
    Indices are unsigned, since numba's check for negative ones prevents vectorization.

    Parameters
    ----------
    signals : ndarray, (n_signals, n_samples)
    filters : ndarray, (2, n_taps)
        Reversed, and padded with zeros to a multiple of four taps.
    levels, boundaries, signs : ndarray
        See `PacketTree._build_kernel_tables`.
    node_order : ndarray, (n_bands,)
        The node of each sub-band.
    nodes : ndarray, (buffer_size,)
    phases : ndarray, (2, buffer_size)
        Scratch space, initialized to finite values.
    coefficients : ndarray, (n_signals, n_bands, band_length)
        The output.
    """
    one = np.uint64(1)
    for row in range(len(signals)):
        for i in range(signals.shape[1]):
            nodes[i] = signals[row, i]
        n_nodes, input_stride = one, one
        for level in range(len(levels)):
            stride, first_pair = levels[level, 0], levels[level, 1]
            first_sample, n_pairs = levels[level, 2], levels[level, 3]
            for node in range(n_nodes):
                source, target = node * input_stride, node * stride
                for j in range(n_pairs):
                    sample = source + first_sample + j + j
                    phases[0, target + first_pair + j] = nodes[sample]
                    phases[1, target + first_pair + j] = nodes[sample + one]
                for k in range(boundaries.shape[1]):
                    value = signs[level, k] * nodes[source + boundaries[level, k, 2]]
                    phases[boundaries[level, k, 0], target + boundaries[level, k, 1]] = value
            size = n_nodes * stride
            for k in range(0, filters.shape[1], 4):
                l0, l1, l2 = filters[0, k], filters[0, k + 1], filters[0, k + 2]
                h0, h1, h2 = filters[1, k], filters[1, k + 1], filters[1, k + 2]
                l3, h3, shift = filters[0, k + 3], filters[1, k + 3], np.uint64(k >> 1)
                for j in range(size):
                    x0, x2 = phases[0, j + shift], phases[0, j + shift + one]
                    x1, x3 = phases[1, j + shift], phases[1, j + shift + one]
                    approximation = l0 * x0 + l1 * x1 + l2 * x2 + l3 * x3
                    detail = h0 * x0 + h1 * x1 + h2 * x2 + h3 * x3
                    nodes[j] = approximation + nodes[j] if k else approximation
                    nodes[size + j] = detail + nodes[size + j] if k else detail
            n_nodes, input_stride = n_nodes + n_nodes, stride
        for band in range(len(node_order)):
            source = np.uint64(node_order[band]) * input_stride
            for j in range(np.uint64(coefficients.shape[2])):
                coefficients[row, band, j] = nodes[source + j]


class PacketTree:
    """The full wavelet packet tree of one wavelet, level and extension mode, for one length.

    Each level splits every node x into two children, y[i] = Σₖ h[k] x̃[2i + offset − k], where h
    is the low-pass or the high-pass filter and x̃ is the extension of x.

    Attributes
    ----------
    n_coefficients : int
    subband : ndarray of int, (n_coefficients,)
        Each coefficient's sub-band, from 0 at the lowest frequency.
    first_sample, last_sample : ndarray of int, (n_coefficients,)
        The inclusive limits of each coefficient's span.
    """

    def __init__(self, n_samples: int, wavelet: str, level: int, mode: str) -> None:
        self._wavelet, self._level, self._mode = wavelet, level, mode
        self._filters = get_filter_bank(wavelet)
        n_taps: int = self._filters.shape[1]
        self._offset, extra_samples = (
            (n_taps // 2, 1) if mode == "periodization" else (1, n_taps - 1)
        )
        self._node_lengths = [n_samples]
        for _ in range(level):
            self._node_lengths.append((self._node_lengths[-1] + extra_samples) // 2)
        # Bit l of a node's index is its branch at level l. Frequency order is a Gray code.
        bands, bits = np.arange(2**level), np.arange(level)[:, None]
        gray_code = bands ^ (bands >> 1)
        self._node_order = (((gray_code >> (level - 1 - bits)) & 1) << bits).sum(axis=0)
        self._kernel_filters = np.pad(self._filters[:, ::-1], ((0, 0), (0, -n_taps % 4)))
        self._levels, self._boundaries, self._signs = self._build_kernel_tables()
        self.n_coefficients = self._node_lengths[-1] << level
        self.subband = np.repeat(bands, self._node_lengths[-1])
        self.first_sample, self.last_sample = self._compute_spans()

    def decompose(self, signals: Array) -> Array:
        """Map ``signals``, (n_rows, n_samples), to (n_rows, n_coefficients) of the same dtype."""
        dtype, n_bands = signals.dtype, len(self._node_order)
        buffer_size = n_bands * int(self._levels[-1, 0]) + self._kernel_filters.shape[1]
        buffers = np.zeros((3, buffer_size), dtype)
        coefficients = np.empty((len(signals), n_bands, self._node_lengths[-1]), dtype)
        filters, signs = self._kernel_filters.astype(dtype), self._signs.astype(dtype)
        tables = self._levels, self._boundaries, signs, self._node_order
        _decompose_rows(signals, filters, *tables, buffers[0], buffers[1:], coefficients)
        return coefficients.reshape(len(signals), self.n_coefficients)

    def reconstruct(self, coefficients: Array) -> Array:
        """Invert `decompose`: map (n_rows, n_coefficients) to (n_rows, n_samples)."""
        nodes = self._split_into_nodes(coefficients)
        for length in self._node_lengths[-2::-1]:
            approximation, detail = np.split(nodes, 2, axis=1)
            nodes = pywt.idwt(approximation, detail, self._wavelet, self._mode)[..., :length]
        return nodes[:, 0]

    def apply_adjoint(self, weights: Array) -> Array:
        """Return Wᵀw, (n_rows, n_samples), for each row w of ``weights``; W is `decompose`."""
        nodes, (low_pass, high_pass) = self._split_into_nodes(weights), self._filters
        for n_outputs, n_inputs in pairwise(reversed(self._node_lengths)):
            positions = 2 * np.arange(n_outputs)[:, None] + self._offset - np.arange(len(low_pass))
            samples, signs = resolve_extension(positions, n_inputs, self._mode)
            approximation, detail = np.split(nodes, 2, axis=1)
            terms = signs * (approximation[..., None] * low_pass + detail[..., None] * high_pass)
            nodes = np.zeros((*approximation.shape[:2], n_inputs))
            np.add.at(nodes.T, samples.T, terms.T)
        return nodes[:, 0]

    def _split_into_nodes(self, coefficients: Array) -> Array:
        """Return (n_rows, n_nodes, node_length), in tree order."""
        bands = coefficients.reshape(len(coefficients), len(self._node_order), -1)
        return bands[:, np.argsort(self._node_order)]

    def _build_kernel_tables(self) -> tuple[Array, Array, Array]:
        """Describe how each level arranges an extended node as (even, odd) pairs of samples.

        Returns
        -------
        levels : ndarray, (n_levels, 4)
            The number of pairs in an extended node; and the first pair, the first sample and the
            number of pairs of its interior, which needs no extension.
        boundaries : ndarray, (n_levels, n_entries, 3)
            For each sample outside the interior: its phase, its pair and its source sample.
        signs : ndarray, (n_levels, n_entries)
            The factor on that source sample.
        """
        padding = self._filters.shape[1] - 1 - self._offset
        first_pair, first_sample = (padding + 1) // 2, padding % 2
        levels, entries = [], []
        for n_inputs, n_outputs in pairwise(self._node_lengths):
            stride = n_outputs + self._kernel_filters.shape[1] // 2 - 1
            n_pairs = (n_inputs - first_sample) // 2
            levels.append((stride, first_pair, first_sample, n_pairs))
            # The last sample is always listed, so that no table is empty.
            stop = min(2 * (first_pair + n_pairs), 2 * stride - 1)
            positions = np.r_[: 2 * first_pair, stop : 2 * stride]
            extension = resolve_extension(positions - padding, n_inputs, self._mode)
            entries.append(np.column_stack([positions % 2, positions // 2, *extension]))
        # Shorter tables are padded by repeating their entries.
        table = np.array([np.resize(rows, (max(map(len, entries)), 4)) for rows in entries])
        return np.array(levels, np.uint64), table[..., :3].astype(np.uint64), table[..., 3]

    def _compute_spans(self) -> tuple[Array, Array]:
        """Return the first and last sample of the central part of each basis function's energy."""
        # Row i is node i's equivalent filter; column m weights the sample at a lag of m.
        responses, n_taps = np.ones((1, 1)), self._filters.shape[1]
        for depth in range(self._level):
            n_nodes, length = responses.shape
            children = np.zeros((2, n_nodes, length + ((n_taps - 1) << depth)))
            for k, taps in enumerate(self._filters.T):
                children[..., k << depth : (k << depth) + length] += taps[:, None, None] * responses
            responses = children.reshape(2 * n_nodes, -1)
        energy = np.cumsum(responses[self._node_order] ** 2, axis=1)
        energy /= energy[:, -1:]
        min_lag = (energy < (1 - _SPAN_ENERGY_FRACTION) / 2).sum(axis=1)
        max_lag = (energy < (1 + _SPAN_ENERGY_FRACTION) / 2).sum(axis=1)
        stride, n_samples = 2**self._level, self._node_lengths[0]
        zero_lag = stride * np.arange(self._node_lengths[-1]) + self._offset * (stride - 1)
        half_width = np.maximum(max_lag - min_lag, stride - 1)[:, None] / 2
        center = zero_lag - (min_lag + max_lag)[:, None] / 2
        if self._mode in ("periodization", "periodic"):
            period = self.n_coefficients if self._mode == "periodization" else n_samples
            center = (center + 0.5) % period - 0.5
        first = np.clip(np.floor(center - half_width + 0.5), 0, max(0, n_samples - stride))
        last = np.clip(np.floor(center + half_width + 0.5), stride - 1, n_samples - 1)
        return first.astype(int).ravel(), last.astype(int).ravel()


@lru_cache(maxsize=32)
def get_packet_tree(n_samples: int, wavelet: str, level: int, mode: str) -> PacketTree:
    """Return a cached `PacketTree`."""
    return PacketTree(n_samples, wavelet, level, mode)
