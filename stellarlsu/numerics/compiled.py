"""The options with which numba compiles the numerical loops."""

import gc
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler import Compiler
from numba.extending import register_jitable

# Sums may be reordered, so that they vectorize; NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    # A call that is not inlined reaches one copy of its function in the process that compiled it,
    # and another in those that read the cache. The two can order their sums differently.
    "forceinline": True,
    # Nothing calls these functions from C, and that wrapper takes time to compile.
    "no_cfunc_wrapper": True,
}


class _LightCompiler(Compiler):
    """Compiles at LLVM's level 1. Higher levels only unroll what `simd` has vectorized already."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        # numba holds its global compiler lock, so no other compilation sees these values.
        config: Any = numba.config
        previous = config.OPT, config.LOOP_VECTORIZE, gc.isenabled()
        config.OPT, config.LOOP_VECTORIZE = type(config.OPT)(1), 0
        # Garbage collections would scan the compiler's many live objects again and again.
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            config.OPT, config.LOOP_VECTORIZE, was_enabled = previous
            if was_enabled:
                gc.enable()


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function on first use, cache it on disk, and run it without the GIL."""
    return _compile(function)


def inplace_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a `kernel` that neither allocates nor returns arrays, and nor do its subroutines.

    It needs no reference counts, and its loops are not vectorized except through `simd`. Both
    make it faster to compile.
    """
    return _compile(function, _nrt=False, pipeline_class=_LightCompiler)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function only as a part of the kernels that call it, which takes less time."""
    return register_jitable(**_OPTIONS)(function)


@cache
def _hash_sources(directory: Path) -> str:
    """Hash the modules in a kernel's directory and in this one."""
    paths = sorted({*directory.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in paths)):08x}"


def _compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    # numba checks only a kernel's own file for changes, and not those of its subroutines and
    # records. It names the cache after the function, so the name identifies those files too.
    function.__qualname__ += f"_{_hash_sources(Path(function.__code__.co_filename).parent)}"
    compiled = numba.njit(nogil=True, **_OPTIONS, **options)(function)
    if not numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        # With no writable cache directory, each process compiles for itself.
        with suppress(RuntimeError):
            compiled.enable_caching()
    return compiled
