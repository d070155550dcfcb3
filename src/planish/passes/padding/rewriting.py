"""Building the graph that a plan describes."""

from dataclasses import replace

from planish import ops
from planish.ir import dims, records
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Graph, Node, Value, builder
from planish.ir.rewrite import drop_dead_nodes
from planish.ops.build import GraphBuilder, broadcast, iota, move_axis, reshape, transpose
from planish.passes.broadcasts import aligned
from planish.passes.padding.axes import Axes, Role, counted_axes, no_roles, remaining, remaining_shape, resized, roles
from planish.passes.padding.packing import TokenPacking, arranged, roles_first
from planish.passes.padding.plan import PaddingPlan, without_lone_key
from planish.passes.padding.ranges import Ranges
from planish.passes.padding.readers import Picking
from planish.passes.padding.rows import one_row
from planish.passes.padding.tokens import leading_axes


class Rewriting:
    def __init__(self, old: Graph, plan: PaddingPlan) -> None:
        self._padded: dict[Value, Value] = {}
        self._packed: dict[tuple[Value, Axes], Value] = {}
        self._ranges = Ranges(plan.tokens.mask, {})
        self.token_outputs: dict[str, Value] = {}
        with GraphBuilder() as self.graph:
            self.graph.inputs, self.graph.interface = [Value(x.type) for x in old.inputs], old.interface
            self._padded.update(zip(old.inputs, self.graph.inputs))
            known = old.input_symbols
            for node in old.nodes:
                if node in plan.early or (isinstance(node.op, ops.Check) and node.op.symbols_read <= known):
                    self._copy(node)
            self.packing = self._start(plan, _unused_symbol(old))
            for node in old.nodes:
                if node not in plan.early:
                    self._rewrite(node, plan)
            for name, y in zip(old.output_names, old.outputs):
                self.graph.outputs.append(self._unpack(name, y) if y in plan.token_outputs else self._padded[y])
        drop_dead_nodes(self.graph)

    def _start(self, plan: PaddingPlan, kept: Symbol) -> TokenPacking:
        mask, read = self._padded[plan.tokens.mask], []
        for node, reader in plan.readers.items():
            if isinstance(reader, Picking):
                with builder().standing_for(*node.sources):
                    read.append(reader.flags(node, mask, self._padded))
        return TokenPacking(mask, read, plan.whole_rows, kept)

    def _unpack(self, name: str, y: Value) -> Value:
        with builder().standing_for(*(y.node.sources if y.node else ())):
            packed = reshape(self._take(y, leading_axes(y)), (self.packing.count, *y.shape[2:]))
            self.token_outputs[name] = packed
            return self.packing.unpack(packed, y.shape, leading_axes(y), 0)

    def _rewrite(self, node: Node, plan: PaddingPlan) -> None:
        if node in plan.padded:
            self._copy(node)
        with builder().standing_for(*node.sources):
            for axes, operands in plan.packed.get(node, {}).items():
                shape = (*self.packing.lead(axes), *remaining_shape(node.output.shape, axes))
                self._packed[node.output, axes] = reshape(self._compute(node, axes, operands), shape)
            if node in plan.spread:
                axes, operands = plan.spread[node]
                inputs = (
                    self._spread(x, own) if plan.can_spread(x, own) else self._padded[x]
                    for x, own in zip(node.inputs, operands)
                )
                self._packed[node.output, axes] = self.packing.pack(node.op(*inputs), axes)
            if reader := plan.readers.get(node):
                packed = [self._take(*source) for source in reader.sources]
                self._padded[node.output] = reader.build(node, self.packing, packed, self._padded)

    def _copy(self, node: Node) -> None:
        with builder().standing_for(*node.sources):
            op = records.replace(node.op, Graph, self._copy_region)
            self._padded.update(zip(node.outputs, builder().add(op, [self._padded[x] for x in node.inputs])))

    def _copy_region(self, old: Graph) -> Graph:
        with builder().region() as new:
            new.inputs = [self._padded.setdefault(x, Value(x.type)) for x in old.inputs]
            for node in old.nodes:
                self._copy(node)
            new.outputs = [self._padded[y] for y in old.outputs]
        return new

    def _take(self, x: Value, axes: Axes) -> Value:
        """A value at the kept tokens, or as it is if it is the same for all of them."""
        if not roles(axes):
            return self._padded[x]
        axes = without_lone_key(axes)
        if (x, axes) not in self._packed:
            self._packed[x, axes] = self.packing.pack(self._padded[x], axes)
        return self._packed[x, axes]

    def _spread(self, x: Value, axes: Axes) -> Value:
        if x in self._padded:
            return self._padded[x]
        return self.packing.spread(self._take(x, axes), x.shape, without_lone_key(axes))

    def _take_for(self, x: Value, own: Axes, axes: Axes, pairs: bool) -> Value:
        """Take a value so that it broadcasts to a packed result with these axes, which may be `pairs` of tokens."""
        sizes = dict(zip(remaining(own), remaining_shape(x.shape, own)))
        skipped = len(axes) - len(own)
        rest = [sizes.get(axis - skipped, 1) for axis in remaining(axes) if axis >= skipped or roles(own)]
        lead: Shape = (self.packing.count,) if roles(own) else ()
        if pairs and lead:
            by_key = Role.KEY in roles(own)
            lead = (lead[0] if Role.TOKEN in roles(own) or not by_key else 1, lead[0] if by_key else 1)
        return reshape(self._take(x, own), (*lead, *rest))

    def _compute(self, node: Node, axes: Axes, operands: list[Axes]) -> Value:
        op, pairs, lead = node.op, Role.KEY in roles(axes), self.packing.lead(axes)

        def place(axis: int, among: Axes = axes) -> int:
            return len(lead) + sum(other < axis for other in remaining(among))

        def taken() -> list[Value]:
            return list(map(self._take, node.inputs, operands))

        match op:
            case ops.Pointwise() | ops.Broadcast():
                inputs = [self._take_for(x, own, axes, pairs) for x, own in zip(node.inputs, operands)]
                if isinstance(op, ops.Broadcast):
                    return broadcast(inputs[0], (*lead, *remaining_shape(node.output.shape, axes)))
                return op(*inputs)
            case ops.Transpose(order):
                others = (place(order[i], operands[0]) for i in remaining(axes))
                return transpose(taken()[0], [*range(len(lead)), *others])
            case ops.Reshape():
                return taken()[0]
            case ops.Slice(axis) if axes[axis]:
                return taken()[0]
            case ops.Gather(axis) if not roles(operands[0]):
                picked = tuple(axes[i] for i in op.picked_axes(node))
                indices = [self._take_for(x, own, picked, pairs) for x, own in zip(node.inputs[1:], operands[1:])]
                result, after = op(self._padded[node.inputs[0]], *indices), axis + len(lead)
                return transpose(result, [*range(axis, after), *range(axis), *range(after, result.rank)])
            case ops.Gather() if any(map(roles, operands[1:])):
                return self._pick_features(node, op, axes, operands)
            case ops.Slice(axis) | ops.Concat(axis) | ops.Gather(axis):
                return replace(op, axis=place(axis))(*taken())
            # The tokens are the rows of a product with a matrix, on whichever side the model has them.
            case ops.MatMul() if operands[1] == no_roles(2):
                return op(*taken())
            case ops.MatMul() if operands[0] == no_roles(2) and len(axes) - 1 not in remaining(axes):
                matrix, tokens = taken()
                return op(tokens, transpose(matrix, (1, 0)))
            case ops.Attention():
                return self._attend(node, op, operands)
        # Any other operator stays as it is, and sees a batch of one row that has all kept tokens.
        sizes: dict[Role | None, Dim] = {Role.ROW: 1, Role.TOKEN: self.packing.count}
        shape, in_one_row = resized(node.output.shape, axes, sizes)
        inputs = [
            one_row(x, own, self._padded)
            if roles(own) == {Role.ROW}
            else arranged(self._take(x, own), *resized(x.shape, own, sizes))
            for x, own in zip(node.inputs, operands)
        ]
        if isinstance(op, ops.Conv):
            op = replace(op, window=tuple(replace(own, outputs=size) for own, size in zip(op.window, shape[2:])))
        return roles_first(op(*inputs), in_one_row)

    def _pick_features(self, node: Node, op: ops.Gather, axes: Axes, operands: list[Axes]) -> Value:
        """Index the packed table along all its axes. Those that run along the result's are counted through."""
        (table, *indices), pairs = node.inputs, Role.KEY in roles(axes)
        places, picked = remaining(axes), op.picked_axes(node)
        by_token = pairs and Role.TOKEN in roles(operands[0])
        found, links = [iota(self.packing.count, len(places) + by_token)], counted_axes(node)
        is_safe = True  # a check of each score's indices costs as much as its product
        for axis, size in zip(remaining(operands[0]), remaining_shape(table.shape, operands[0])):
            if isinstance(link := links[axis], int):
                found.append(iota(size, sum(place > link for place in places)))
            else:
                own = axis - op.axis
                held = self._ranges.of(indices[own], no_roles(indices[own].rank))
                is_safe &= 0 <= held.low <= held.high < dims.bounds(size)[0]
                index = self._take_for(indices[own], operands[1 + own], axes[: picked.stop], pairs)
                found.append(reshape(index, (*index.shape, *[1] * sum(place >= picked.stop for place in places))))
        result = replace(op, axis=0, clamps=op.clamps or is_safe)(self._take(table, operands[0]), *found)
        return broadcast(result, (*self.packing.lead(axes), *remaining_shape(node.output.shape, axes)))

    def _attend(self, node: Node, op: ops.Attention, operands: list[Axes]) -> Value:
        tokens = self.packing.count
        q, k, v = (reshape(self._take(x, own), (1, tokens, *x.shape[2:])) for x, own in zip(node.inputs[:3], operands))
        masks = []
        for x, own in zip(node.inputs[3:], operands[3:]):
            mask = self._take_for(x, own, no_roles(4), pairs=True)
            if roles(own):
                mask = move_axis(reshape(mask, (*mask.shape[:2], aligned(x.shape, 4)[1])), 2, 0)
            masks.append(mask)
        return ops.PackedAttention(op, self.packing.length)(q, k, v, *masks, self.packing.boundaries)


def _unused_symbol(graph: Graph) -> Symbol:
    taken = [symbol.serial for symbol in graph.symbols() if symbol.serial is not None]
    return Symbol.from_data(max(taken, default=-1) + 1)
