"""Jobs on a model that one party brings: a Hugging Face model or an ONNX file."""
