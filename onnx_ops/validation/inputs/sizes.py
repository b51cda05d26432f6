"""Find two sizes of each dynamic axis at which a model runs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnx_ops.errors import InputError, OnnxOpsError, suggest
from onnx_ops.ops.framework.export import sample_inputs
from onnx_ops.validation.inputs.generate import Generator, Sizes, axis_names
from onnx_ops.validation.model_under_test import Arrays, Case
from onnx_ops.validation.process.sandbox import Crash, RunError
from onnx_ops.validation.report import Check, Status, listing

# Small sizes keep the checks quick. Strides and skip connections often need multiples of 32.
_EXTENTS = (12, 16, 32, 48, 64, 96, 128, 224, 256, 512, 1024, 2048, 4096, 16000, 32000)
_SMALLEST_IMAGE = 48
_MAX_SEARCHED_ELEMENTS = 2**22
_LARGE_SAMPLE = 100_000


class _BackwardFails(RunError):
    """A gradient file must run at every size at which its model does."""


@dataclass
class Search:
    """`fixed` holds the sizes that the user chose."""

    generator: Generator
    fixed: Sizes

    def __post_init__(self) -> None:
        axes = self.generator.axes
        for name, size in self.fixed.items():
            if name not in axes:
                remedy = suggest(str(name), axes) or f"It has {listing(list(axes), 10) or 'none'}"
                raise InputError(f"the model has no dynamic axis {name!r}", remedy=remedy)
            if not isinstance(size, int) or size < 0:
                raise InputError(f"the size of {name!r} must be a whole number, not {size!r}")

    def cases(self) -> tuple[list[Case], list[Check]]:
        """One case, or two, and what they show about the dynamic axes."""
        if (sampled := self._sampled(0, self.fixed)) is not None:
            sizes = self.generator.sizes_of(sampled.feeds)
            larger = {axis: size + 1 for axis, size in sizes.items()} | dict(self.fixed)
            return [sampled, *filter(None, [self._sampled(1, larger)])], []
        first = self._first(self.fixed, {})
        kinds = self.generator.axes
        # Axes that count the batch go by many names, and fixing one fixes all.
        tied = ("batch", "bounds") if "batch" in map(kinds.get, self.fixed) else ()
        free = [axis for axis, kind in kinds.items() if axis not in self.fixed and kind not in tied]
        if not free:
            return [first], []
        second, stuck = self._second(first, free)
        checks = [*stuck, *_misdeclared(self.generator, first, second)]
        passed = Check("sizes", "passed", f"it runs at two sizes of {listing(free)}")
        return [first] if second is first else [first, second], checks or [passed]

    def smallest(self) -> Case:
        """The first of `cases`, without the search for a second."""
        return self._sampled(0, self.fixed) or self._first(self.fixed, {})

    def attempts(self) -> Iterator[Arrays]:
        """Inputs of a few sizes for a model that does not run, as far as they can be made."""
        spread = [self._sizes(2, 16, 8), self._sizes(1, 32, 0), self._sizes(1, 224, 0)]
        for sizes in dict.fromkeys(tuple((x | dict(self.fixed)).items()) for x in spread):
            with suppress(OnnxOpsError):
                yield self.generator.feeds(dict(sizes))

    def complete(self, case: Case) -> Case:
        """A user's case, with the inputs that it lacks and with its outputs."""
        if case.feeds.keys() >= self.generator.purposes.keys():
            done = self._run(case.feeds)
        else:
            done = self._first({**self.fixed, **self.generator.sizes_of(case.feeds)}, case.feeds)
        return Case(case.label, done.feeds, done.outputs, case.expected)

    def _sampled(self, seed: int, sizes: Sizes) -> Case | None:
        """An operator's own file has a sampler, which knows what is valid."""
        self.generator.refuse_large(self._sizes(1, 1, 0) | dict(sizes), self.generator.shapes)
        feeds = sample_inputs(self.generator.tested.model, seed, sizes)
        return None if feeds is None else self._run(feeds)

    def _run(self, feeds: Arrays) -> Case:
        tested = self.generator.tested
        label = _label(self.generator, self.generator.sizes_of(feeds))
        try:
            return Case(label, feeds, tested.run(feeds))
        except Crash as error:
            raise Crash(f"{error} on {label}") from None
        except RunError as error:
            cause = f"on {label}: {error}"
        if tested.has_derivatives:
            gradients = tested.derivative_outputs
            forward = [str(x.name) for x in tested.model.graph.outputs if x.name not in gradients]
            try:
                tested.part(forward, feeds)
            except RunError:
                pass
            else:
                raise _BackwardFails(f"the forward pass runs, but the backward pass fails {cause}")
        raise RunError(f"it fails {cause}")

    def _try(self, sizes: Sizes, given: Arrays) -> Case | RunError:
        """An error that other sizes may cure is returned."""
        try:
            return self._run(self.generator.feeds(sizes, given))
        except (Crash, _BackwardFails):
            raise
        except RunError as error:
            return error

    def _sizes(self, batch: int, extent: int, spread: int) -> dict[str, int]:
        """With `spread`, each further extent is that much larger, so a swap of two would show."""
        by_kind = {"batch": batch, "bounds": batch + 1, "labels": batch, "label rows": 2 * batch}
        kinds = self.generator.axes
        extents = [axis for axis in kinds if kinds[axis] == "extent"]
        sizes = {axis: extent + spread * (index % 2) for index, axis in enumerate(extents)}
        return {axis: sizes.get(axis) or by_kind[kind] for axis, kind in kinds.items()}

    def _candidates(self, fixed: Sizes) -> Iterator[dict[str, int]]:
        generator = self.generator
        is_image = any(len(shape) > 3 for shape in generator.shapes.values())
        extents = [e for e in _EXTENTS if e >= _SMALLEST_IMAGE or not is_image]
        large = generator.elements(self._sizes(1, 1, 0)) > _LARGE_SAMPLE
        batches = [size for axis, size in fixed.items() if generator.axes[axis] == "batch"]
        preferred = batches[0] if batches else 1 if large else 2
        wishes = [
            self._sizes(batch, extent, spread)
            for batch in (preferred, 1)
            for extent in extents
            for spread in (extent // 2, 0)
        ]
        # Axes that must be equal, though nothing says so, or that are baked in at a small size.
        wishes += [dict.fromkeys(generator.axes, size) for size in (3, 2, 4, 5, 8, 1)]
        seen: list[dict[str, int]] = []
        for sizes in (wish | dict(fixed) for wish in wishes):
            if sizes not in seen and (not seen or self._affordable(sizes, seen[0])):
                seen.append(sizes)
                yield sizes

    def _affordable(self, sizes: Sizes, known: Sizes) -> bool:
        elements = self.generator.elements
        return elements(sizes) <= max(_MAX_SEARCHED_ELEMENTS, 2 * elements(known))

    def _first(self, fixed: Sizes, given: Arrays) -> Case:
        """The smallest sizes that run, or slightly larger ones if an output shrinks to nothing."""
        errors, cases = list[RunError](), list[Case]()
        for sizes in self._candidates(fixed):
            if isinstance(result := self._try(sizes, given), RunError):
                errors.append(result)
                continue
            if not _is_degenerate(self.generator, result):
                return result
            if len(cases := [*cases, result]) == 4:
                break
        if cases:
            return cases[0]
        tried = (
            f"Of {len(errors)} generated sizes, none runs"
            if errors[1:]
            else "The inputs were generated"
        )
        raise RunError(errors[0].cause, remedy=f"{tried}; supply real inputs with --inputs")

    def _second(self, first: Case, free: Sequence[str]) -> tuple[Case, list[Check]]:
        """Change all axes at once, else those of one kind or one size together, else each alone."""
        start, kinds = self.generator.sizes_of(first.feeds), self.generator.axes
        sizes, best, errors = dict(start), first, dict[str, str]()
        tied = [axis for axis in free if kinds[axis] != "extent"]
        alike = [[axis for axis in free if start[axis] == start[one]] for one in free]
        for group in dict.fromkeys(map(tuple, [free, tied, *alike, *([axis] for axis in free)])):
            if not group or any(sizes[axis] != start[axis] for axis in group):
                continue
            for attempt in range(3):
                moved = sizes | {a: _other_sizes(start[a], kinds[a])[attempt] for a in group}
                if not self._affordable(moved, start):
                    continue
                if isinstance(result := self._try(moved, {}), Case):
                    sizes, best = moved, result
                    break
                errors |= dict.fromkeys(group, result.cause)
        # It may have to equal an axis that the user fixed.
        status: Status = "warning" if self.fixed else "failed"
        return best, [
            Check("sizes", status, f"{a!r} is dynamic, but runs only at {start[a]}: {errors[a]}")
            if a in errors
            else Check("sizes", "skipped", f"another size of {a!r} would be too large")
            for a in free
            if sizes[a] == start[a]
        ]


def _other_sizes(size: int, kind: str) -> tuple[int, int, int]:
    if kind != "extent":
        return size + 1, size + 2, max(size - 1, 1) if size > 1 else 4
    # An odd size shows mistakes in the handling of strides.
    return size + 1 + size // 8 * 2, size + (32 if size % 32 == 0 else size // 2), size * 2


def _label(generator: Generator, sizes: Sizes) -> str:
    shapes = [
        f"{name}[{','.join(str(sizes.get(str(axis), axis)) for axis in shape)}]"
        for name, shape in generator.shapes.items()
    ]
    return listing(shapes, 3) or "no inputs"


def _output_axes(generator: Generator, case: Case) -> Iterator[tuple[str, int, int | str, int]]:
    """Each output's name, axis, declared size or axis name, and real size."""
    for value in generator.tested.model.graph.outputs:
        if value.shape is not None and isinstance(
            array := case.outputs[str(value.name)], np.ndarray
        ):
            for index, pair in enumerate(zip(axis_names(value), array.shape, strict=False)):
                yield str(value.name), index, *pair


def _is_degenerate(generator: Generator, case: Case) -> bool:
    sizes = generator.sizes_of(case.feeds).values()
    return any(
        isinstance(declared, str) and size < 2 and size not in sizes
        for _, _, declared, size in _output_axes(generator, case)
    )


def _misdeclared(generator: Generator, first: Case, second: Case) -> Iterator[Check]:
    """An output that runs at any size, but does not follow the axis that it names."""
    before, after = generator.sizes_of(first.feeds), generator.sizes_of(second.feeds)
    pairs = zip(_output_axes(generator, first), _output_axes(generator, second), strict=False)
    for (name, index, declared, old), (*_, new) in pairs:
        wanted = [sizes.get(str(declared), declared) for sizes in (before, after)]
        if all(isinstance(size, int) for size in wanted) and wanted != [old, new]:
            yield Check(
                "sizes",
                "failed" if old == new and wanted[0] != wanted[1] else "warning",
                f"axis {index} of the output {name!r} is declared {declared!r}, so it should be "
                f"{wanted[0]} and then {wanted[1]}, but is {old} and then {new}",
                tensor=name,
            )
