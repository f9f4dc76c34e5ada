"""`install` and `uninstall`: patch each framework, whether it is imported before or after."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Callable

from ..core.overrides import Overrides
from ..core.settings import Settings

# The module whose import completes a framework, and the adapter that then patches it.
_ADAPTERS = {
    "torch": ".unguarded",
    "megatron.core.optimizer": ".megatron_core",
    "megatron.core.optimizer.muon": ".megatron_core",
    "megatron.core.pipeline_parallel.schedules": ".megatron_core",
    "megatron.training": ".megatron.loop",
    "megatron.training.training": ".megatron.loop",
    "deepspeed": ".deepspeed.engine",
    "accelerate.utils.deepspeed": ".deepspeed.schedulers",
    "lightning.pytorch.loops.training_epoch_loop": ".deepspeed.schedulers",
    "pytorch_lightning.loops.training_epoch_loop": ".deepspeed.schedulers",
    "transformers.trainer": ".trainer.loop",
}

_current: _Installation | None = None


def install(
    skip: bool | None = None,
    max_skips: int | None = None,
    locate: bool | str | None = None,
    max_replay_bytes: int | None = None,
    *,
    skip_spikes: bool | None = None,
    skip_steps: str | None = None,
    record_dir: Any = None,
    keep_batches: bool | None = None,
) -> None:
    """Patch whichever frameworks the program imports. A second call only changes the settings.

    A setting that is not given comes from MEGATRON_LOGFIX_<NAME>. docs/patch.md describes them.
    """
    settings = Settings.load(**locals())
    global _current
    if _current and _current.settings == settings:
        return
    uninstall()
    _current = _Installation(settings)
    try:
        _current.start()
    except BaseException:
        uninstall()
        raise


def is_installed() -> bool:
    return _current is not None


def uninstall() -> None:
    """Put back everything that `install` replaced."""
    global _current
    if _current:
        _current.stop()
    _current = None


class _Installation:
    """Sits on `sys.meta_path`, to patch each framework as soon as its import has finished."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.overrides = Overrides()

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in _ADAPTERS:
            if sys.modules.get(name):
                self._patch(sys.modules[name])

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self.overrides.undo()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _ADAPTERS or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self._patch)  # type: ignore[assignment]
                return spec
        return None

    def _patch(self, module: ModuleType) -> None:
        name = module.__name__
        if _current is not self or name not in _ADAPTERS:
            return
        if name == "megatron.training" and PathFinder.find_spec("training", getattr(module, "__path__", [])):
            return  # NVIDIA's is a package, with the loop one level down
        try:
            adapter = importlib.import_module(_ADAPTERS[name], __package__)
        except ModuleNotFoundError as error:
            if not str(error.name).startswith(f"{__package__}."):
                raise
            return  # it was left out of this copy. If that leaves an optimizer unguarded, the run is told.
        adapter.patch(module, self.settings, self.overrides)


class _Loader:
    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
