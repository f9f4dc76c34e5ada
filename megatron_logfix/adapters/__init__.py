"""The only code that knows a framework. Each adapter turns its steps into `record.Step`."""
