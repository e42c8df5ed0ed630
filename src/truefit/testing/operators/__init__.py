"""`op_harness`: one operator, run plainly and another way, compared tensor by tensor."""
