"""A stream as an ONNX file. This needs the extra `export`.

The stream's own step is run on tensors that record what is done to them. torch's exporter cannot do that job: it has no
factorizations, and ONNX Runtime is slow at what it makes of transforms and of stacks of small matrices.
"""

from torchiva.exporting.stream import export_stream

__all__ = ["export_stream"]
