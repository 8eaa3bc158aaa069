"""The files that `--targets` and `--sample-weight` name."""

from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.store.files import find_files
from eigenstream.store.targets import SUFFIXES, read_weights


class TargetFiles:
    """Found, but not yet read."""

    def __init__(self, flags: TargetFlags) -> None:
        if not flags.targets:
            raise InputError("give the rows' targets with --targets")
        if flags.weight_column is not None and not flags.sample_weight:
            raise InputError("--weight-column needs --sample-weight, with the file that holds it")
        self.targets = find_files(flags.targets, SUFFIXES)
        self.weights = find_files(flags.sample_weight or (), SUFFIXES)
        self._weight_column = flags.weight_column

    def read_weights(self, count: int) -> Tensor | None:
        return read_weights(self.weights, self._weight_column, count) if self.weights else None
