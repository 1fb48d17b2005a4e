"""TensorFlow Federated's name for choosing the local backend."""

from fedlane._src.runtime.current import set_sync_local_cpp_execution_context

__all__ = ["set_sync_local_cpp_execution_context"]
