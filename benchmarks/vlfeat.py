"""VLFeat's GMM posteriors and Fisher vectors, from Debian's libvlfeat-dev."""

import ctypes
import ctypes.util
from ctypes import c_int, c_size_t, c_void_p
from functools import cache

import numpy as np
import pytest

FLOAT, IMPROVED = 1, 3


@cache
def load_library():
    path = ctypes.util.find_library("vl")
    if path is None:
        pytest.skip("VLFeat is not installed (libvlfeat-dev)")
    vl = ctypes.CDLL(path)
    vl.vl_get_gmm_data_posteriors_f.argtypes = [
        *(c_void_p, c_size_t, c_size_t, c_void_p, c_void_p),
        *(c_size_t, c_void_p, c_void_p),
    ]
    vl.vl_fisher_encode.argtypes = [
        *(c_void_p, c_int, c_void_p, c_size_t, c_size_t),
        *(c_void_p, c_void_p, c_void_p, c_size_t, c_int),
    ]
    return vl


class Mixture:
    def __init__(self, gmm):
        self.arrays = [p.astype(np.float32) for p in (gmm.weights_, gmm.means_, gmm.variances_)]
        self.weights, self.means, self.variances = (array.ctypes.data for array in self.arrays)
        self.k, self.d = gmm.means_.shape

    def compute_posteriors(self, rows, out):
        rows = np.ascontiguousarray(rows, np.float32)
        load_library().vl_get_gmm_data_posteriors_f(
            *(out.ctypes.data, self.k, len(rows), self.weights, self.means),
            *(self.d, self.variances, rows.ctypes.data),
        )
        return out

    def compute_fisher_vector(self, bag):
        bag = np.ascontiguousarray(bag, np.float32)
        out = np.empty(2 * self.k * self.d, np.float32)
        load_library().vl_fisher_encode(
            *(out.ctypes.data, FLOAT, self.means, self.d, self.k),
            *(self.variances, self.weights, bag.ctypes.data, len(bag), IMPROVED),
        )
        return out
