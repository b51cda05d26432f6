from onnx_ops.cli import main

main()
