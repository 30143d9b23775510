"""ONNX, by tf2onnx, and ONNX Runtime's quantiser."""

import json
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..runtimes import FACTS, INPUT, Onnx, onnx_runtime
from .formats import Format, Operation, in_8_bits

OPSET = 18
KERNELS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


class OnnxFormat(Format):
    title, runtime = "ONNX", Onnx

    def _converted(self) -> bytes:
        onnx, convert = onnx_runtime("onnx"), onnx_runtime("tf2onnx.convert")
        model, _ = convert.from_function(self._forward, self._signature, opset=OPSET)
        if unknown := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type, node.domain)}:
            raise self.lacking(unknown)
        # tf2onnx takes the arrays that a layer keeps beside its weights, as Normalization does, for further inputs.
        kept = {inner.name: value for value, inner in self._forward.get_concrete_function().graph.captures}
        for each in [each for each in model.graph.input if each.name in kept]:
            model.graph.input.remove(each)
            model.graph.initializer.append(onnx.numpy_helper.from_array(kept[each.name].numpy(), each.name))
        for each in (*model.graph.input, *model.graph.output):
            each.type.tensor_type.shape.dim[0].dim_param = "batch"
        return model.SerializeToString()

    def calibrate(self, images: np.ndarray) -> list[Operation]:
        self._images = ({INPUT: image[None]} for image in images)
        return self.kernels()

    def kernels(self) -> list[Operation]:
        self._float = self._scratch / "float.onnx"
        self._float.write_bytes(self.data)
        # It folds batch norm into the kernels, which must come before their rounding.
        onnx_runtime("onnxruntime.quantization").quant_pre_process(self._float, self._float, skip_symbolic_shape=True)
        graph = onnx_runtime("onnx").load(self._float).graph
        sizes = {each.name: int(np.prod(each.dims)) for each in graph.initializer}
        return [
            Operation(each.name, sizes.get(each.input[1], 0) if each.op_type in KERNELS else 0) for each in graph.node
        ]

    def in_int8(self, but: Collection[str]) -> bytes:
        library, output = onnx_runtime("onnxruntime.quantization"), self._float.with_name("int8.onnx")
        library.quantize_static(
            self._float,
            output,
            SimpleNamespace(get_next=lambda: next(self._images, None)),
            per_channel=True,
            # Without VNNI, an x86 CPU's sums of products overflow unless the weights keep to 7 bits.
            reduce_range=True,
            activation_type=library.QuantType.QUInt8,
            nodes_to_exclude=list(but),
            calibration_cache_path=self._float.with_name("ranges.json"),
        )
        return output.read_bytes()

    def with_int8_weights(self, but: Collection[str]) -> bytes:
        """As a cast and a product of constants, which the runtime computes once, when it loads the file."""
        onnx = onnx_runtime("onnx")
        model = onnx.load(self._float)
        graph, restoring = model.graph, []
        stored = {each.name: each for each in graph.initializer}
        for node in (each for each in graph.node if each.op_type in KERNELS and each.name not in but):
            if (tensor := stored.pop(name := node.input[1], None)) is None:
                continue
            is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
            axis = {"Conv": 0, "ConvTranspose": 1}.get(node.op_type, 0 if is_transposed else -1)
            values, scales = in_8_bits(onnx.numpy_helper.to_array(tensor), axis)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, f"{name}/int8"))
            graph.initializer.append(onnx.numpy_helper.from_array(scales, f"{name}/scales"))
            restoring.append(onnx.helper.make_node("Cast", [tensor.name], [f"{name}/float"], to=onnx.TensorProto.FLOAT))
            restoring.append(onnx.helper.make_node("Mul", [f"{name}/float", f"{name}/scales"], [name]))
        nodes = [*restoring, *graph.node]
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
        return model.SerializeToString()

    def with_facts(self, data: bytes, facts: dict[str, Any]) -> bytes:
        model = onnx_runtime("onnx").load_from_string(data)
        model.metadata_props.add(key=FACTS, value=json.dumps(facts))
        return model.SerializeToString()
