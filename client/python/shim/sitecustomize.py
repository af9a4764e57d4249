"""Python runs this at start-up, because `muster run` or `muster prolog` has put it on PYTHONPATH.

It waits for PyTorch to be imported, and runs the `sitecustomize` that it hides. Any Python may
load it, even Python 2, so it keeps to what all of them can parse, and imports nothing heavy.
"""

import os
import sys

# Once one of these modules has loaded, the `install` of ours is called.
_HOOKS = {
    "torch.distributed": "muster_rendezvous._shim.stores",
    "torch.distributed.launcher.api": "muster_rendezvous._shim.torchrun",
    "accelerate.utils.other": "muster_rendezvous._shim.accelerate",
}
_RELEASE_MIN = (3, 8)


def _install(name):  # type: (str) -> None
    try:
        if sys.version_info < _RELEASE_MIN:
            raise ImportError("this Python is older than 3.8")
        if __import__("torch.distributed", fromlist=["is_available"]).is_available():
            __import__(_HOOKS[name], fromlist=["install"]).install()
    except Exception as error:
        # Under the prolog alone nobody has asked for Muster, and the program may never need it.
        if "MUSTER_LAUNCH" in os.environ or "MUSTER_PROLOG" not in os.environ:
            sys.stderr.write("muster: " + name + " is left as it is: " + repr(error) + "\n")


class _Loader(object):
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, spec):  # type: (Any) -> None
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name):  # type: (str) -> Any
        return getattr(self._loader, name)

    def exec_module(self, module):  # type: (Any) -> None
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _install(self._spec.name)


class _Finder(object):
    def find_spec(self, name, path=None, target=None):  # type: (str, Any, Any) -> Any
        if name not in _HOOKS:
            return None
        # Only those behind us, since another finder may be asking us in the same way.
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in (it for it in finders if hasattr(it, "find_spec")):
            spec = finder.find_spec(name, path, target)
            if spec is not None and hasattr(spec.loader, "exec_module"):
                spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


def _run_the_hidden_one():  # type: () -> None
    """Folders of other releases of Muster are passed over too."""
    path, ours = list(sys.path), sys.modules.pop(__name__)
    hidden = [it for it in path if os.path.exists(os.path.join(it, "muster-shim"))]
    sys.path[:] = [it for it in path if it not in hidden]
    try:
        __import__(__name__)
    except ImportError as error:
        if not str(error).rstrip("'").endswith(__name__):
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        for folder in hidden:
            sys.path.insert(path.index(folder), folder)


MYPY = False
if MYPY:
    from typing import Any

if sys.version_info >= (3, 4):
    sys.meta_path.insert(0, _Finder())
_run_the_hidden_one()
