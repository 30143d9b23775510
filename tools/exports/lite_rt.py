"""LiteRT, by TensorFlow's converter and its quantiser."""

import io
import json
import re
import zipfile
from collections.abc import Collection
from typing import Any

import flatbuffers
import numpy as np
import tensorflow as tf

from framework.internal import naming_a_full_disk

from ..runtimes import FACTS, LiteRt, lite_rt
from .formats import Format, Operation, in_8_bits

KERNELS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
# Of DEQUANTIZE, the first that takes a scale for each channel.
PER_CHANNEL_VERSION = 5


class LiteRtFormat(Format):
    title, runtime = "LiteRT", LiteRt

    def _converter(self) -> Any:
        return tf.lite.TFLiteConverter.from_saved_model(str(self._scratch))

    def _converted(self) -> bytes:
        lite_rt()
        # The converter would save it too, but on a full disk go on without the signature.
        with naming_a_full_disk():
            tf.saved_model.save(tf.Module(), self._scratch, self._forward.get_concrete_function())
        try:
            return self._converter().convert()
        except Exception as error:  # Its class is private.
            if unknown := set(re.findall(r"'tf\.(\w+)' op is neither", str(error))):
                raise self.lacking(unknown) from None
            raise

    def calibrate(self, images: np.ndarray) -> list[Operation]:
        """The debugger is the converter's only public way to leave chosen operations in float."""
        converter = self._converter()
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([image[None]] for image in images)
        self._debugger = tf.lite.experimental.QuantizationDebugger(converter=converter)
        model = _unpacked(self._debugger.calibrated_model)
        graph = model.subgraphs[0]
        # It finds no convolution by the name that it has given it, so the tensors get plain ones.
        for number in set(range(len(graph.tensors))) - {*graph.inputs, *graph.outputs}:
            graph.tensors[number].name = f"t{number}_".encode()
        self._debugger.calibrated_model = _packed(model)
        return [_described(model, each) for each in graph.operators]

    def kernels(self) -> list[Operation]:
        model = _unpacked(self.data)
        return [_described(model, each) for each in model.subgraphs[0].operators]

    def with_int8_weights(self, but: Collection[str]) -> bytes:
        """The converter's own mode for this also rounds the activations, as each layer runs."""
        schema, model = lite_rt("schema_py_generated"), _unpacked(self.data)
        graph, codes = model.subgraphs[0], schema.BuiltinOperator
        restoring, restored = [], dict[int, int]()
        for operator in graph.operators:
            name, size = _described(model, operator)
            if not size or name in but:
                continue
            if (number := int(operator.inputs[1])) not in restored:
                kernel, kind = graph.tensors[number], model.operatorCodes[operator.opcodeIndex].builtinCode
                axis = len(kernel.shape) - 1 if kind in (codes.DEPTHWISE_CONV_2D, codes.BATCH_MATMUL) else 0
                values, scales = in_8_bits(
                    model.buffers[kernel.buffer].data.view(np.float32).reshape(kernel.shape), axis
                )
                model.buffers.append(schema.BufferT(data=values.view(np.uint8).ravel()))
                rule = schema.QuantizationParametersT(
                    scale=scales.ravel(), zeroPoint=[0] * scales.size, quantizedDimension=axis
                )
                in_int8 = schema.TensorT(
                    kernel.shape, schema.TensorType.INT8, len(model.buffers) - 1, kernel.name + b"/int8", rule
                )
                graph.tensors += [in_int8, schema.TensorT(kernel.shape, kernel.type, 0, kernel.name + b"/float")]
                restored[number] = last = len(graph.tensors) - 1
                restoring.append(schema.OperatorT(len(model.operatorCodes), [last - 1], [last]))
            operator.inputs = [operator.inputs[0], restored[number], *operator.inputs[2:]]
        code = {"deprecatedBuiltinCode": codes.DEQUANTIZE, "builtinCode": codes.DEQUANTIZE}
        model.operatorCodes.append(schema.OperatorCodeT(**code, version=PER_CHANNEL_VERSION))
        graph.operators[:0] = restoring
        read = {graph.tensors[number].buffer for each in graph.operators for number in each.inputs}
        for number in restored:
            if (buffer := graph.tensors[number].buffer) not in read:
                model.buffers[buffer].data = None
        return _packed(model)

    def in_int8(self, but: Collection[str]) -> bytes:
        self._debugger.options.denylisted_nodes = list(but)
        return self._debugger.get_nondebug_quantized_model()

    def with_facts(self, data: bytes, facts: dict[str, Any]) -> bytes:
        """LiteRT's convention for files that go with a model is a zip at its end."""
        file = io.BytesIO(data)
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(zipfile.ZipInfo(f"{FACTS}.json"), json.dumps(facts))
        return file.getvalue()


def _unpacked(data: bytes) -> Any:
    return lite_rt("schema_py_generated").ModelT.InitFromPackedBuf(data)


def _packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _described(model: Any, operator: Any) -> Operation:
    graph, codes = model.subgraphs[0], lite_rt("schema_py_generated").BuiltinOperator
    has_kernel = model.operatorCodes[operator.opcodeIndex].builtinCode in {getattr(codes, name) for name in KERNELS}
    kernel = graph.tensors[operator.inputs[1]] if has_kernel else None
    weights = np.prod(kernel.shape) if kernel and model.buffers[kernel.buffer].data is not None else 0
    return Operation(graph.tensors[operator.outputs[0]].name.decode(), int(weights))
