"""The layers that agents build their networks from."""
