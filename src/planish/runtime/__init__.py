"""Running, saving and opening engines. Nothing here generates code, or imports a model format."""
