"""One record for each operator, from which its node, Python op, gradient and samples derive."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnx_ops.errors import GraphError, InputError, OnnxOpsError, suggest
from onnx_ops.graph.control import call, conflict
from onnx_ops.graph.nodes import Operand, Tensor, as_tensor
from onnx_ops.graph.reading.importer import OWN_DOMAIN
from onnx_ops.graph.shapes.tensor_info import Array, DType
from onnx_ops.ops.framework.attributes import REQUIRED, Attribute, find_attribute, node_attribute
from onnx_ops.ops.framework.guards import (
    Guards,
    Layout,
    Tensors,
    behind_guards,
    layout_of,
    value_type,
    with_checked_shapes,
)
from onnx_ops.ops.framework.on_arrays import are_arrays, evaluate
from onnx_ops.ops.framework.parameters import gradient_signature, read_signature, taken_by
from onnx_ops.ops.framework.python_op import call_numpy
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.framework.signature import VALUE_TYPES, Slot, axis_counts

Impl = Literal["graph", "python"]
Result = TypeVar("Result")
Hook = TypeVar("Hook", bound=Callable[..., Any])

OPERATORS: dict[str, Operator[Any]] = {}


def find_operator(name: str) -> Operator[Any]:
    if name not in OPERATORS:
        remedy = "If it is your own, import its module first, or name that with --plugin"
        raise InputError(
            f"there is no operator {name!r}", remedy=suggest(str(name), OPERATORS) or remedy
        )
    return OPERATORS[name]


@dataclass(eq=False, repr=False)
class Operator(Generic[Result]):
    """An operator. Call it on tensors to add its node to a graph, or on arrays for its results.

    The functions given to `graph`, `guards`, `gradient` and `sampler` are called by keyword with
    the inputs and attributes that they name. An absent optional input is `None`.
    """

    name: str
    function: Callable[..., Any]
    inputs: list[Slot]
    outputs: list[Slot]
    attributes: dict[str, Attribute]
    autodiff: bool = True
    body: Callable[..., Any] | None = None
    guard_functions: list[Callable[..., Guards]] = field(default_factory=list)
    sample_function: Callable[..., Mapping[str, Any]] | None = None
    grad: Operator[Any] | None = None
    forward: Operator[Any] | None = None

    def graph(self, body: Hook) -> Hook:
        """Decorate the same computation on tensors, so that no Python is needed to run it."""
        self.body = body
        return body

    def guards(self, function: Hook) -> Hook:
        """Decorate a function that yields a `graph.fails_if` for each demand on the inputs.

        It may instead return checked inputs by name, and may raise for what is wrong before any
        run. It sees inputs whose shapes, and whose earlier guards, have been checked.
        """
        self.guard_functions.append(function)
        return function

    def sampler(self, function: Hook) -> Hook:
        """Decorate `function(draw)`, which returns the inputs that cannot be plain noise."""
        self.sample_function = function
        return function

    def gradient(self, function: Callable[..., Any]) -> Operator[Any]:
        """Decorate the NumPy gradient, which becomes the operator `<name>_grad`.

        Its parameters are any of the inputs, the outputs and the cotangents `<output>_grad`.
        It returns one gradient for each `float` or `number` input, in order.
        """
        with self.blamed():
            inputs, outputs = gradient_signature(
                function, self.inputs, self.outputs, self.attributes
            )
        grad: Operator[Any] = Operator(
            f"{self.name}_grad", function, inputs, outputs, self.attributes, forward=self
        )
        self.grad = _register(grad)
        return grad

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def is_built_in(self) -> bool:
        return str(self.function.__module__).startswith("onnx_ops.")

    @property
    def values(self) -> list[Slot]:
        """The inputs that have a gradient."""
        return [slot for slot in self.inputs if slot.is_value]

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """The types that it can compute in. Empty if all of its inputs have fixed types."""
        return VALUE_TYPES[self.values[0].kind] if self.values else ()

    @property
    def impls(self) -> tuple[Impl, ...]:
        return ("python",) if self.body is None else ("graph", "python")

    @property
    def differentiable(self) -> bool:
        by_body = self.autodiff and self.body is not None and self.outputs[0].is_value
        return bool(self.values) and (self.grad is not None or by_body)

    def outputs_for(self, inputs: Collection[str]) -> list[Slot]:
        """The outputs that exist when these inputs are given."""
        return [slot for slot in self.outputs if slot.needs is None or slot.needs in inputs]

    def check_attrs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute's value, with defaults filled in."""
        with self.blamed():
            attrs = {k: find_attribute(self.attributes, k).check(v) for k, v in given.items()}
            for name, attribute in self.attributes.items():
                if name not in attrs and attribute.default is REQUIRED:
                    raise InputError(f"the attribute {name!r} is required")
                attrs.setdefault(name, attribute.default)
            return {name: self.attributes[name].check(attrs[name]) for name in self.attributes}

    def check_impl(self, impl: str | None) -> str:
        if impl is not None and impl not in self.impls:
            raise InputError(f"`impl` must be {' or '.join(map(repr, self.impls))}, not {impl!r}")
        return impl or self.impls[0]

    def parse_attrs(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """Attribute values from their spelling on a command line."""
        with self.blamed():
            return {k: find_attribute(self.attributes, k).parse(v) for k, v in texts.items()}

    def __call__(self, *args: Operand | None, impl: Impl | None = None, **named: Any) -> Result:
        """Add the node, or compute arrays. Several outputs are a tuple, with `None` if absent."""
        names = [slot.name for slot in self.inputs]
        if len(args) > len(names) or not named.keys().isdisjoint(names[: len(args)]):
            raise GraphError(f"it takes the inputs {', '.join(names)}", node=self.name)
        inputs = dict(zip(names, args, strict=False)) | {
            n: named.pop(n) for n in names if n in named
        }
        found = (evaluate if are_arrays(inputs.values()) else Operator.apply)(
            self, inputs, named, impl
        )
        results = tuple(found.get(slot.name) for slot in self.outputs)
        return cast(Result, results[0] if len(results) == 1 else results)

    def apply(
        self,
        inputs: Mapping[str, Operand | None],
        attrs: Mapping[str, Any],
        impl: str | None = None,
    ) -> dict[str, Tensor]:
        """As a call, but with inputs and outputs by name."""
        attrs = self.check_attrs(attrs)
        with self.blamed(GraphError):
            impl, given = self.check_impl(impl), self.given(inputs)
            types = {name: x.dtype for name, x in given.items() if isinstance(x, Tensor)}
            dtype = value_type(self.inputs, types)
            typed = {slot.name: slot.dtype(dtype) for slot in self.inputs}
            tensors = {name: as_tensor(x, typed[name]) for name, x in given.items()}

            def body(*formals: Tensor | None) -> list[Tensor]:
                return self.expand(self.given(dict(zip(typed, formals, strict=True))), attrs, impl)

            labels = {k: node_attribute(v) for k, v in attrs.items() if v is not None}
            operands = [tensors.get(name) for name in typed]
            results = call(body, operands, name=self.name, domain=OWN_DOMAIN, attrs=labels)
        return {slot.name: x for slot, x in zip(self.outputs_for(given), results, strict=True)}

    def checked_inputs(self, inputs: Tensors, attrs: Mapping[str, Any]) -> Tensors:
        """The inputs, once their shapes are checked and the guards have passed."""
        inputs = with_checked_shapes(self.name, self.inputs, inputs)
        for function in self.guard_functions:
            inputs = behind_guards(self.inputs, inputs, self._run(function, inputs, attrs))
        return inputs

    def expand(
        self, inputs: Mapping[str, Tensor], attrs: Mapping[str, Any], impl: str
    ) -> list[Tensor]:
        """The nodes inside the operator's function: guards, then the body or the Python op."""
        dtype = value_type(self.inputs, {name: x.dtype for name, x in inputs.items()})
        inputs = self.checked_inputs(inputs, attrs)
        layout, slots = layout_of(self.inputs, inputs), self.outputs_for(inputs)
        facts = [layout.facts(slot, dtype) for slot in slots]
        if self.body is not None:
            results = list(self._named(self._run(self.body, inputs, attrs), inputs).values())
            for slot, wanted, x in zip(slots, facts, results, strict=True):
                if not isinstance(x, Tensor) or x.dtype != wanted.dtype:
                    raise InputError(f"its graph returns {x!r} as {slot.name}, which is {slot}")
                if conflict(wanted.shape, x.facts.shape):
                    raise InputError(f"{layout.demand(slot)}, but its graph returns {x}")
            if impl == "graph":
                return results
            facts = [x.facts for x in results]
        return call_numpy(self.name, inputs, attrs, facts)

    def reference(self, inputs: Mapping[str, ArrayLike | None], **attrs: Any) -> dict[str, Array]:
        """The outputs, by NumPy. Types and shapes are checked, but the guards do not run."""
        attrs = self.check_attrs(attrs)
        with self.blamed():
            arrays = {name: np.asarray(x) for name, x in self.given(inputs).items()}
            dtype = value_type(self.inputs, {name: x.dtype for name, x in arrays.items()})
            layout = Layout(self.inputs, {name: x.shape for name, x in arrays.items()})
            for slot in self.inputs:
                if slot.name in arrays:
                    layout.unproven(slot, arrays[slot.name].shape)
        returned = self._run(self.function, arrays, attrs)
        with self.blamed():
            results = self._named(returned, arrays)
            for slot in self.outputs_for(arrays):
                result = np.asarray(results[slot.name])
                if result.dtype.kind not in "fiub":
                    raise InputError(f"its function returned {result.dtype} as {slot.name}")
                layout.unproven(slot, result.shape)
                results[slot.name] = result.astype(slot.dtype(dtype), copy=False)
        return results

    def sample(
        self,
        seed: int | np.random.Generator = 0,
        dtype: DTypeLike | None = None,
        attrs: Mapping[str, Any] | None = None,
        *,
        without: Collection[str] = (),
        ranks: Mapping[str, int] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> dict[str, Array]:
        """Valid inputs, less the optional ones in `without`. `sizes` are wishes, by axis name."""
        chosen = np.dtype(np.float32 if dtype is None else dtype)
        with self.blamed():
            value_type(self.inputs, {slot.name: chosen for slot in self.values})
            counts = axis_counts(self.inputs, ranks or {})
        primal = self
        while primal.forward is not None:
            primal = primal.forward
        present = {
            slot.name for slot in primal.inputs if not (slot.optional and slot.name in without)
        }
        draw = Draw(np.random.default_rng(seed), chosen, present, dict(sizes or {}), counts)
        arrays = self._draw(draw, self.check_attrs(attrs or {}))
        wanted = [slot.name for slot in self.inputs if slot.name not in without]
        return {name: arrays[name] for name in wanted if name in arrays}

    def _draw(self, draw: Draw, attrs: Mapping[str, Any]) -> dict[str, Array]:
        if self.forward is None:
            draw.choose_sizes(self.inputs)
            sampler = self.sample_function
            chosen = {} if sampler is None else sampler(draw, **taken_by(sampler, attrs))
            return draw.complete(self.inputs, chosen)
        arrays = self.forward._draw(draw, attrs)
        inputs = {slot.name: arrays.get(slot.name) for slot in self.forward.inputs}
        outputs = self.forward.reference(inputs, **attrs)
        return arrays | outputs | {f"{n}_grad": draw.noise(x.shape) for n, x in outputs.items()}

    def given(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs that are present, in order. Refuses unknown and missing ones."""
        names = [slot.name for slot in self.inputs]
        for name in inputs:
            if name not in names:
                remedy = suggest(str(name), names) or f"It takes {', '.join(names)}"
                raise InputError(f"there is no input {name!r}", remedy=remedy)
        for slot in self.inputs:
            if not slot.optional and inputs.get(slot.name) is None:
                raise InputError(f"the input {slot.name!r} is missing")
        return {name: inputs[name] for name in names if inputs.get(name) is not None}

    def _run(self, hook: Hook, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
        arguments = {slot.name: inputs.get(slot.name) for slot in self.inputs} | dict(attrs)
        return hook(**taken_by(hook, arguments))

    def _named(self, returned: Any, inputs: Collection[str]) -> dict[str, Any]:
        several = isinstance(returned, tuple) or (
            isinstance(returned, list) and len(self.outputs) > 1
        )
        listed = list(returned) if several else [returned]
        if len(listed) > len(self.outputs):
            raise InputError(f"it declares {len(self.outputs)} outputs, but returns {len(listed)}")
        found = {slot.name: x for slot, x in zip(self.outputs, listed, strict=False)}
        for slot in self.outputs_for(inputs):
            if found.get(slot.name) is None:
                raise InputError(f"it returns nothing for {slot.name}")
        return {slot.name: found[slot.name] for slot in self.outputs_for(inputs)}

    @contextmanager
    def blamed(self, kind: type[OnnxOpsError] = InputError) -> Iterator[None]:
        """Put the operator's name on the errors that lack a node."""
        try:
            yield
        except (InputError, GraphError) as error:
            if error.node is not None:
                raise
            raise kind(error.cause, node=self.name, remedy=error.remedy) from error

    def __repr__(self) -> str:
        inputs = ", ".join(f"[{s.name}]" if s.optional else s.name for s in self.inputs)
        attrs = f"; {', '.join(self.attributes)}" if self.attributes else ""
        return f"{self.name}({inputs}{attrs}) -> {', '.join(s.name for s in self.outputs)}"


def _register(record: Operator[Any]) -> Operator[Any]:
    """A user's operator may be defined again, as in a notebook. Ours may not."""
    earlier = OPERATORS.get(record.name)
    if earlier is not None:
        if earlier.is_built_in or (earlier.forward is None) != (record.forward is None):
            raise InputError(
                f"there is already an operator {earlier}", remedy="Choose another name"
            )
        if earlier.grad is not None:
            OPERATORS.pop(earlier.grad.name, None)
    OPERATORS[record.name] = record
    return record


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[..., Array], /) -> Operator[Tensor]: ...
    @overload
    def __call__(
        self, function: Callable[..., Sequence[Any]], /
    ) -> Operator[tuple[Tensor, ...]]: ...


@overload
def operator(function: Callable[..., Any], /) -> Operator[Tensor]: ...
@overload
def operator(
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    name: str | None = None,
    autodiff: bool = True,
) -> _Decorator: ...
def operator(
    function: Callable[..., Any] | None = None,
    /,
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    name: str | None = None,
    autodiff: bool = True,
) -> Any:
    """Make an operator of a NumPy function. docs/custom-operators.md is the guide.

    Parameters that are keyword-only, or whose default is not `None`, are attributes. The rest are
    inputs: `float` of any shape, unless `inputs` describes them. Without `outputs`, there is one,
    `out`, like the first input. `autodiff=False` forbids differentiating the graph body.
    """

    def define(function: Callable[..., Any]) -> Operator[Any]:
        record: Operator[Any] = Operator(name or function.__name__, function, [], [], {}, autodiff)
        with record.blamed():
            record.inputs, record.outputs, record.attributes = read_signature(
                function, inputs or {}, outputs
            )
            if not record.name.isidentifier():
                raise InputError("its name must be an identifier", remedy="Pass `name`")
        return _register(record)

    return define if function is None else define(function)
