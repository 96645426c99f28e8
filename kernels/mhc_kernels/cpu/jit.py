"""Compiles and caches the CPU kernels."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba._dispatcher import compute_fingerprint
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

# The kernels allocate nothing, so they need no reference counts.
_njit: Any = partial(numba.njit, nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]


def helper(function: Function) -> Function:
    """Decorates a function that only compiled code calls."""
    return cast(Function, _njit(no_cpython_wrapper=True)(function))


def inline_helper(function: Function) -> Function:
    """Decorates a helper that is always inlined, so that its vector arguments can stay in registers."""
    return cast(Function, _njit(no_cpython_wrapper=True, forceinline=True)(function))


def kernel(function: Function) -> Function:
    """Decorates a function that Python calls. Its machine code is cached on disk."""
    # Numba names the cache after the function and would miss a change to a helper in another file.
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = _njit()(function)
    try:
        dispatcher._cache = _BestEffortCache(function)  # This is what `cache=True` does, but with our class.
    except (RuntimeError, OSError):
        _warn_of_no_cache()
    return cast(Function, dispatcher)


_addresses: dict[tuple[object, bytes], int] = {}


def address_of_build(work: Any, arguments: tuple[Any, ...]) -> int:
    """Returns the address of the kernel's machine code for these arguments' types, and compiles it if need be."""
    key = work, compute_fingerprint(arguments)
    if key not in _addresses:
        kinds = tuple(numba.typeof(each) for each in arguments)
        work.compile(kinds)
        build = work.overloads[kinds]
        if build.signature.return_type != numba.none:
            raise TypeError(f"The kernel {work.__name__} must return nothing, if it is to run on several threads.")
        _addresses[key] = build.library.get_pointer_to_function(build.fndesc.llvm_func_name)
    return _addresses[key]


class _BestEffortCache(FunctionCache):
    """A cache that is damaged or full costs a compilation, and nothing more."""

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # A truncated pickle can raise nearly any exception.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: object, data: object) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:  # Saving first reads the cache's index, which may be damaged too.
            _warn_of_no_cache()


@cache
def _warn_of_no_cache() -> None:
    logging.getLogger("mhc_kernels").warning(
        "mHC: no writable cache folder, so every process recompiles the CPU kernels. Set NUMBA_CACHE_DIR to one."
    )
