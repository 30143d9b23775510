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

from framework import naming_a_full_disk

from ..runtimes import FACTS, LiteRt, lite_rt
from .formats import Format, Operation

KERNELS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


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
        schema = lite_rt("schema_py_generated")
        model = schema.ModelT.InitFromPackedBuf(self._debugger.calibrated_model)
        graph, kernels = model.subgraphs[0], {getattr(schema.BuiltinOperator, name) for name in KERNELS}
        # It finds no convolution by the name that it has given it, so the tensors get plain ones.
        for number in set(range(len(graph.tensors))) - {*graph.inputs, *graph.outputs}:
            graph.tensors[number].name = f"t{number}_".encode()
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        self._debugger.calibrated_model = bytes(builder.Output())

        def described(operator: Any) -> Operation:
            kernel = (
                graph.tensors[operator.inputs[1]]
                if model.operatorCodes[operator.opcodeIndex].builtinCode in kernels
                else None
            )
            weights = np.prod(kernel.shape) if kernel and model.buffers[kernel.buffer].data is not None else 0
            return Operation(graph.tensors[operator.outputs[0]].name.decode(), int(weights))

        return list(map(described, graph.operators))

    def in_int8(self, but: Collection[str]) -> bytes:
        self._debugger.options.denylisted_nodes = list(but)
        return self._debugger.get_nondebug_quantized_model()

    def with_facts(self, data: bytes, facts: dict[str, Any]) -> bytes:
        """LiteRT's convention for files that go with a model is a zip at its end."""
        file = io.BytesIO(data)
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(zipfile.ZipInfo(f"{FACTS}.json"), json.dumps(facts))
        return file.getvalue()
