"""The engine that runs on vLLM, and the parts that it puts inside vLLM's workers."""
