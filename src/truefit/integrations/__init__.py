"""All that knows another library. Each is recognised by its objects, so none is imported."""
