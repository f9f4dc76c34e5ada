"""The rules, a file for each way that a run can break. They see records and events, and no format."""
