"""Fits a conversion to what the model does: how each tensor is rounded, and which type it gets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from treadle.checkpoints import ModelFiles
from treadle.conversion import windows
from treadle.conversion.allocation import allocate, file_type, parse_size, tensor_budget
from treadle.conversion.calibration import calibrate
from treadle.conversion.converter import Plan
from treadle.conversion.encoding import MAX_THREADS, StoredFactors
from treadle.conversion.float_model import FloatModel
from treadle.conversion.imatrix import Entry, imatrix_factors, read_imatrix
from treadle.conversion.scratch import scratch_file
from treadle.conversion.sensitivity import measure_costs
from treadle.conversion.writer import header_bytes, write_gguf
from treadle.errors import InputError
from treadle.options import checks
from treadle.system.atomic import write_error
from treadle.system.textfiles import read_text
from treadle.text.tokenizer import read_tokenizer
from treadle.weights import WEIGHT_TYPES, Progress


@dataclass(frozen=True)
class Tuning:
    """What a caller asked for beyond a recipe, with its files read."""

    output: Path  # scratch files go beside it
    calibration: Path | None
    text: str
    imatrix: dict[str, Entry] | None
    bits: float | None
    size: int | None

    @staticmethod
    def of(
        output: Path, calibration: object, imatrix: object, bits: object, size: object
    ) -> "Tuning":
        """Checks `convert`'s arguments, as far as that needs no model."""
        if calibration is not None and imatrix is not None:
            raise InputError("give calibration or imatrix, not both: calibration measures more")
        path = None if calibration is None else checks.path("calibration", calibration)
        entries = None if imatrix is None else checks.path("imatrix", imatrix)
        for each in filter(None, (path, entries)):
            with suppress(OSError):  # one of them does not exist
                if each.samefile(output):
                    raise InputError(f"{output} is an input here: choose another output")
        text = read_text(path) if path else ""
        if path and not text.strip():
            raise InputError(f"{path} has no text to calibrate on")
        return Tuning(
            output,
            path,
            text,
            read_imatrix(entries) if entries else None,
            None if bits is None else checks.number("bits", bits, 0, 32, above=True),
            None if size is None else parse_size(size),
        )

    @property
    def chooses_types(self) -> bool:
        return self.bits is not None or self.size is not None


class Measured(NamedTuple):
    """A plan whose tensors have their factors, and what each type would cost them."""

    plan: Plan
    costs: Mapping[str, NDArray[np.float64]]

    def fitted(self, tuning: Tuning) -> Plan:
        """The plan, with the types for the size that is asked for."""
        if not tuning.chooses_types:
            return self.plan
        exports = allocate(self.plan.exports, self.costs, _budget(self.plan, tuning))
        return self.plan._replace(
            metadata={**self.plan.metadata, "general.file_type": file_type(exports)},
            exports=exports,
        )


@contextmanager
def measured(
    files: ModelFiles, plan: Plan, tuning: Tuning, threads: int, progress: Progress | None
) -> Iterator[Measured]:
    """Measures a model. The result's factors can be read until the block ends."""
    with ExitStack() as stack:

        def new_file() -> BinaryIO:
            return stack.enter_context(scratch_file(tuning.output.parent))

        # BLAS sums in an order that depends on its threads, so ours share out the work instead.
        stack.enter_context(threadpool_limits(1, "blas"))
        pool = ThreadPoolExecutor(min(threads, MAX_THREADS), "treadle-calibrate")
        stack.callback(pool.shutdown, cancel_futures=True)
        if tuning.imatrix:
            factors = imatrix_factors(tuning.imatrix, plan.exports, plan.layers, pool)
            plan = _with_factors(plan, factors)
        found = Measured(plan, {})
        if tuning.chooses_types:
            _budget(plan, tuning)  # refuses a size before the long work
        if tuning.chooses_types or tuning.calibration:
            try:
                found = _run_model(files, plan, tuning, threads, pool, new_file, progress)
            except OSError as cause:
                raise write_error(tuning.output, cause) from cause
        yield found


def _run_model(
    files: ModelFiles,
    plan: Plan,
    tuning: Tuning,
    threads: int,
    pool: Executor,
    new_file: Callable[[], BinaryIO],
    progress: Progress | None,
) -> Measured:
    """As far as each is needed: writes text, finds the factors, and measures the costs."""
    done, passes = 0.0, (not tuning.calibration) + (not tuning.imatrix) + tuning.chooses_types
    total = sum(part.nbytes for export in plan.exports for part in export.parts)

    def advance(share: float) -> None:
        nonlocal done
        done += share / passes
        if progress:
            progress("calibrate", min(int(done * total), total - 1), total)

    tokenizer, path = read_tokenizer(files), tuning.calibration
    start = [i for i in tokenizer.encode("") if i == tokenizer.bos_token_id][:1]
    ids = windows.text_tokens(tuning.text, path, tokenizer) if path else None
    advance(0)
    model = FloatModel.open(_float_copy(files, plan, new_file(), threads), threads)
    if ids is None:
        count = 0 if tuning.imatrix else windows.WRITTEN_TOKENS
        tokens = windows.written_windows(model, start, plan.context, count, advance)
    else:
        tokens = windows.cut_windows(ids, start, plan.context, tuning.chooses_types)
    if not tuning.imatrix:
        store, folder = new_file(), tuning.output.parent
        factors = calibrate(model, plan.exports, tokens.calibration, store, folder, pool, advance)
        plan = _with_factors(plan, factors)
    costs = {}
    if tuning.chooses_types:
        costs = measure_costs(model, plan.exports, tokens.probes, pool, advance)
    if progress:
        progress("calibrate", total, total)
    return Measured(plan, costs)


def _with_factors(plan: Plan, factors: Mapping[str, Sequence[StoredFactors]]) -> Plan:
    return plan._replace(
        exports=[replace(e, factors=factors.get(e.name, ())) for e in plan.exports]
    )


def _budget(plan: Plan, tuning: Tuning) -> int:
    return tensor_budget(
        plan.exports, header_bytes(plan.metadata, plan.exports), tuning.bits, tuning.size or 0
    )


def _float_copy(files: ModelFiles, plan: Plan, file: BinaryIO, threads: int) -> ModelFiles:
    """Running a copy of the file itself finds each matrix's columns in the order that it stores."""
    exports = [replace(e, type=WEIGHT_TYPES["BF16"]) if e.is_rounded else e for e in plan.exports]
    write_gguf(lambda _: nullcontext(file), plan.metadata, exports, threads, None)
    file.flush()
    path = Path("/dev/fd", str(file.fileno()))
    return ModelFiles(files.name, path.parent, (path,), is_temporary=True)
