"""`Task.of`: modules that carry their own recipe. They are recognised by their methods, so Lightning is not needed."""
